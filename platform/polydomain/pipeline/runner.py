"""The whole job, in order. `train`, `update`, `tune` and `discover` all run these stages; an update
differs only in its base model, whose parts each stage reuses instead of fitting them."""

from dataclasses import replace

import numpy as np

from polydomain.pipeline.job import Job
from polydomain.pipeline.stages.adapt import adapt_branches
from polydomain.pipeline.stages.audit import predict_audit
from polydomain.pipeline.stages.calibrate import TrainingResult, assemble_model, calibrate_model
from polydomain.pipeline.stages.compare import (
    capture_baseline,
    compare_with_baseline,
    restore_better_branches,
)
from polydomain.pipeline.stages.cross_validate import (
    cross_validate_labels,
    select_substitute_labels,
)
from polydomain.pipeline.stages.describe import summarize_discovery
from polydomain.pipeline.stages.discover import DiscoveryResult, discover_domains
from polydomain.pipeline.stages.embed import EmbeddedSamples, embed_samples
from polydomain.pipeline.stages.finetune import finetune_branches
from polydomain.pipeline.stages.fit_novelty import fit_novelty_detector
from polydomain.pipeline.stages.open_set import find_unknown_images, fit_unknown_class_detector
from polydomain.pipeline.stages.plan_branches import plan_branches
from polydomain.pipeline.stages.pretrain import pretrain_network
from polydomain.pipeline.stages.write import JobResult, write_model
from polydomain.pipeline.state import BaseModelState, load_base_model
from polydomain.pipeline.summary import DiscoverySummary
from polydomain.training.worker import Worker


def run_job(job: Job, worker: Worker) -> JobResult:
    return finish_job(job, prepare_samples(job, worker), worker)


def run_discovery(job: Job, worker: Worker) -> tuple[DiscoverySummary, np.ndarray]:
    embedded = prepare_samples(job, worker)
    discovery = discover_domains(job, embedded, worker)
    return summarize_discovery(job, embedded, discovery), discovery.domain_ids.numpy()


def prepare_samples(job: Job, worker: Worker) -> EmbeddedSamples:
    """The stages that do not depend on D and M. A search runs them once."""
    return embed_with_base(job, load_base_model(job.base_model_directory, worker.hardware), worker)


def embed_with_base(
    job: Job, base_model: BaseModelState, worker: Worker, *, finds_types: bool = True
) -> EmbeddedSamples:
    """Without `finds_types`, a patch head only aligns to the base model's templates."""
    if job.architecture.has_patch_head:
        from polydomain.pipeline.patches.prepare import prepare_documents  # It needs OpenCV.

        return prepare_documents(job, base_model, worker, finds_types=finds_types)
    source_model = pretrain_network(job, base_model, worker)
    if job.added_class_count:
        for name in source_model.network.branches:
            source_model.network.get_branch(name).extend_classes(len(job.classes))
    return embed_samples(job, base_model, source_model, worker)


def finish_job(job: Job, embedded: EmbeddedSamples, worker: Worker) -> JobResult:
    discovery = discover_domains(job, embedded, worker)
    result = train_model(job, embedded, discovery, worker)
    summary = write_model(job, embedded, discovery, result, worker)
    return JobResult(summary, predict_audit(job, result, worker))


def train_model(
    job: Job, embedded: EmbeddedSamples, discovery: DiscoveryResult, worker: Worker
) -> TrainingResult:
    """Add the domains' branches to `embedded.network`. A search runs this for each trial."""
    plan = plan_branches(job, embedded, discovery)
    baseline = capture_baseline(job, embedded, discovery, plan, worker)
    plan = finetune_branches(job, embedded, discovery, plan, worker)
    is_unknown = find_unknown_images(job, embedded, discovery, plan)
    is_substitute = select_substitute_labels(job.samples, discovery, plan)
    is_validated = job.samples.has_train_label if job.cross_validates_labels else is_substitute
    out_of_fold = cross_validate_labels(
        job, embedded, discovery, plan, is_unknown, is_validated, worker
    )
    substitutes = out_of_fold.select_rows(is_substitute[out_of_fold.indices])
    plan = adapt_branches(job, embedded, discovery, plan, is_unknown, worker)
    if baseline:
        plan = restore_better_branches(job, embedded, discovery, plan, baseline, substitutes)
    class_detector = fit_unknown_class_detector(job, embedded, discovery, plan, is_unknown)
    novelty_detector = fit_novelty_detector(job, embedded, discovery)
    model = assemble_model(job, embedded, discovery, plan.domains, novelty_detector, class_detector)
    result = calibrate_model(job, embedded, discovery, plan, model, substitutes, worker)
    if baseline:
        result = compare_with_baseline(job, embedded, discovery, result, baseline)
    return replace(result, out_of_fold=out_of_fold)
