"""Compare an update with its base model, and keep the earlier branch where that is better."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from polydomain.inference.predictor import Predictor
from polydomain.metrics.paired import PairedTest
from polydomain.models.branch import Branch
from polydomain.models.manifest import GENERAL, BranchStatus, Domain
from polydomain.pipeline.comparison import Comparison, Comparisons, compare_outcomes
from polydomain.pipeline.job import Job
from polydomain.pipeline.sample_prediction import SamplePredictions, predict_samples
from polydomain.pipeline.stages.calibrate import TrainingResult, assemble_model
from polydomain.pipeline.stages.discover import DiscoveryResult
from polydomain.pipeline.stages.embed import EmbeddedSamples
from polydomain.pipeline.stages.plan_branches import BranchPlan
from polydomain.training.array_store import select_indices
from polydomain.training.worker import Worker


@dataclass(frozen=True)
class Baseline:
    """The base model, as it was before the update trained anything."""

    predictor: Predictor
    branches: list[Branch]
    domains: list[Domain]
    """Both are by domain id. A new domain has the general branch."""


def capture_baseline(
    job: Job,
    embedded: EmbeddedSamples,
    discovery: DiscoveryResult,
    plan: BranchPlan,
    worker: Worker,
) -> Baseline | None:
    """Return None unless the job is an update that trains a branch."""
    base = embedded.base_model
    if base.router is None or not (plan.finetune_ids or plan.adapt_ids):
        return None
    model = assemble_model(job, embedded, discovery, base.domains, base.novelty_detector)
    predictor = Predictor(replace(model, router=base.router), worker.hardware)
    branches = [embedded.network.get_branch(domain.branch) for domain in plan.domains]
    return Baseline(predictor, branches, plan.domains)


def restore_better_branches(
    job: Job,
    embedded: EmbeddedSamples,
    discovery: DiscoveryResult,
    plan: BranchPlan,
    baseline: Baseline,
    out_of_fold: SamplePredictions,
) -> BranchPlan:
    """The evidence is a domain's labels that neither branch has trained on."""
    samples, network, loader = job.samples, embedded.network, embedded.loader
    labels = np.where(samples.is_labelled, samples.labels, samples.target_labels)
    is_held_out = (samples.is_holdout | samples.has_audit_label) & embedded.is_available

    def check_predictions(branch: Branch, indices: np.ndarray) -> np.ndarray:
        if not len(indices):
            return np.zeros(0, bool)
        logits = loader.infer(branch, torch.from_numpy(indices))
        is_correct = logits.argmax(1).cpu().numpy() == labels[indices]
        return loader.worker.group.broadcast_from_rank_zero(lambda: is_correct)

    for domain_id in sorted(plan.trained_ids):
        name, previous_branch = plan.domains[domain_id].branch, baseline.branches[domain_id]
        indices = select_indices(is_held_out & discovery.get_mask(domain_id)).numpy()
        folds = out_of_fold.select_rows(out_of_fold.domain_ids == domain_id)
        was_correct = check_predictions(previous_branch, np.append(indices, folds.indices))
        is_correct = check_predictions(network.get_branch(name), indices)
        test = PairedTest.from_outcomes(
            was_correct, np.append(is_correct, folds.is_top_class_correct)
        )
        if not test.is_clearly_worse:
            continue
        domain = baseline.domains[domain_id].with_fallback(
            BranchStatus.FELL_BACK,
            f"kept the previous branch: on {len(was_correct):,} labelled images, the new one "
            f"corrected {test.gained_count:,} errors and made {test.lost_count:,}",
        )
        if domain.branch == GENERAL:
            del network.branches[name]
        else:
            network.branches[name] = previous_branch
        plan = plan.with_domain(domain_id, domain, is_trained=False)
        plan = replace(plan, trained_ids=plan.trained_ids - {domain_id})
    return plan


def compare_with_baseline(
    job: Job,
    embedded: EmbeddedSamples,
    discovery: DiscoveryResult,
    result: TrainingResult,
    baseline: Baseline,
) -> TrainingResult:
    """Each model routes the images as it would serve them."""

    def compare(current: SamplePredictions, labels: np.ndarray) -> Comparison | None:
        indices = torch.from_numpy(current.indices)
        previous = predict_samples(baseline.predictor, embedded, discovery, indices, labels)
        names = result.model.manifest.get_domain_names(current.domain_ids)
        return compare_outcomes(previous.is_top_class_correct, current.is_top_class_correct, names)

    comparisons = Comparisons(
        holdout=compare(result.holdout_predictions, job.samples.labels),
        labels=compare(result.label_predictions, job.samples.target_labels),
    )
    return replace(result, baseline=baseline.predictor, comparison=comparisons)
