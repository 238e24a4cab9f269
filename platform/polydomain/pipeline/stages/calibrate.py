"""Assemble the model, and derive its thresholds, scores and statuses from held-out labels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from polydomain.data.sample_table import Purpose, SampleTable
from polydomain.inference.predictor import Predictor
from polydomain.metrics.thresholds import threshold_for_bpcer
from polydomain.models.manifest import GENERAL, Domain, DomainThreshold, Manifest
from polydomain.models.model import Model
from polydomain.models.novelty import NoveltyDetector
from polydomain.models.router import NOVEL
from polydomain.models.unknown_classes import UnknownClassDetector
from polydomain.pipeline.comparison import Comparisons
from polydomain.pipeline.domain_status import (
    HoldoutOutcomes,
    apply_audit_labels,
    assign_statuses,
    describe_holdout_gap,
)
from polydomain.pipeline.domain_thresholds import ThresholdEvidence, fit_domain_threshold
from polydomain.pipeline.job import Job
from polydomain.pipeline.sample_prediction import (
    SamplePredictions,
    classify_samples,
    predict_samples,
)
from polydomain.pipeline.stages.discover import DiscoveryResult
from polydomain.pipeline.stages.embed import EmbeddedSamples
from polydomain.pipeline.stages.plan_branches import BranchPlan
from polydomain.pipeline.summary import HoldoutSummary, compute_domain_accuracies
from polydomain.pipeline.target_accuracy import TargetSummary, summarize_target
from polydomain.training.array_store import select_indices
from polydomain.training.worker import Worker

_MAX_FEATURE_SAMPLES, _MAX_PIXEL_SAMPLES = 20_000, 3000


@dataclass(frozen=True)
class TrainingResult:
    model: Model
    predictor: Predictor
    plan: BranchPlan
    holdout: HoldoutSummary | None
    target: TargetSummary | None
    holdout_predictions: SamplePredictions
    label_predictions: SamplePredictions
    """For the target labels that measure accuracy."""
    out_of_fold: SamplePredictions | None = None
    """For the train labels that were cross-validated."""
    baseline: Predictor | None = None
    comparison: Comparisons | None = None
    """Both are set by an update that trains a branch."""


def assemble_model(
    job: Job,
    embedded: EmbeddedSamples,
    discovery: DiscoveryResult,
    domains: list[Domain],
    novelty_detector: NoveltyDetector | None = None,
    unknown_class_detector: UnknownClassDetector | None = None,
) -> Model:
    manifest = Manifest(
        architecture=embedded.network.architecture,
        preprocessor=job.preprocessor,
        classes=job.classes,
        domains=domains,
        domains_given=job.config.discovery.mode == "given" and not job.architecture.has_patch_head,
        positive_class=job.config.data.positive_class,
        min_confidence=job.config.decision.min_confidence,
        holdout_failure=embedded.base_model.holdout_failure,
    )
    return Model(
        manifest,
        embedded.network,
        embedded.projection,
        discovery.router,
        novelty_detector,
        unknown_class_detector,
    )


def calibrate_model(
    job: Job,
    embedded: EmbeddedSamples,
    discovery: DiscoveryResult,
    plan: BranchPlan,
    model: Model,
    out_of_fold: SamplePredictions,
    worker: Worker,
) -> TrainingResult:
    """Samples are routed as serving routes them, including novelty detection. `out_of_fold` has
    the train labels that measure accuracy in place of audit labels."""
    samples, predictor = job.samples, Predictor(model, worker.hardware)
    predict = partial(predict_samples, predictor, embedded, discovery)
    holdout = predict(select_indices(samples.is_holdout & embedded.is_available), samples.labels)
    is_target = ~samples.is_labelled & embedded.is_available
    target = predict(_select_target_indices(job, embedded, is_target), samples.target_labels)
    audit = target.select_rows(samples.has_audit_label[target.indices])

    def classify_with_general(rows: SamplePredictions) -> np.ndarray:
        if all(model.manifest.get_branch_name(i) == GENERAL for i in set(rows.domain_ids)):
            return rows.probabilities
        indices = torch.from_numpy(rows.indices)
        return classify_samples(predictor, embedded, indices, torch.full_like(indices, NOVEL))

    manifest = _fit_thresholds(
        job, discovery, plan, model.manifest, holdout, target, classify_with_general
    )
    is_correct = (
        manifest.select_classes(holdout.probabilities, holdout.domain_ids) == holdout.labels
    )
    is_complete = len(holdout) == int(samples.is_holdout.sum())
    outcomes = HoldoutOutcomes(holdout.labels, is_correct, holdout.domain_ids, is_complete)
    manifest = assign_statuses(manifest, plan, samples, discovery.domain_ids.numpy(), outcomes)
    manifest = apply_audit_labels(manifest, audit)

    holdout_summary = target_summary = None
    if len(holdout):
        general_ids = np.full(len(holdout), NOVEL)
        general_classes = manifest.select_classes(classify_with_general(holdout), general_ids)
        per_domain = compute_domain_accuracies(
            manifest, holdout.domain_ids, is_correct, general_classes == holdout.labels
        )
        holdout_summary = HoldoutSummary(
            images=len(holdout), accuracy=float(np.mean(is_correct)), per_domain=per_domain
        )
    scored = _select_scored_rows(samples, plan, target, out_of_fold)
    if samples.purposes[target.indices].any():
        masks = samples.has_train_label, samples.has_audit_label
        width = job.config.report.interval_width
        target_summary = summarize_target(
            manifest, target, scored, *masks, int(is_target.sum()), width
        )
    return TrainingResult(
        replace(model, manifest=manifest),
        predictor.with_manifest(manifest),
        plan,
        holdout_summary,
        target_summary,
        holdout,
        scored,
    )


def _select_target_indices(job: Job, embedded: EmbeddedSamples, is_target: np.ndarray) -> Tensor:
    """Return those with a label and a uniform sample of the rest, or none if nothing needs them."""
    mask = is_target & (job.samples.purposes != Purpose.NONE)
    if mask.any() or job.config.decision.bpcer:
        count = _MAX_FEATURE_SAMPLES if embedded.network.is_head_only else _MAX_PIXEL_SAMPLES
        mask[select_indices(is_target, count).numpy()] = True
    return select_indices(mask)


def _select_scored_rows(
    samples: SampleTable,
    plan: BranchPlan,
    target: SamplePredictions,
    out_of_fold: SamplePredictions,
) -> SamplePredictions:
    """A branch that this job did not train has seen no new label, and needs no folds."""
    is_audit = samples.has_audit_label[target.indices]
    scored = target.select_rows(is_audit | np.isin(target.indices, out_of_fold.indices))
    rows = np.searchsorted(scored.indices, out_of_fold.indices)
    is_trained = np.isin(scored.domain_ids[rows], list(plan.trained_ids))
    scored.probabilities[rows[is_trained]] = out_of_fold.probabilities[is_trained]
    return scored


def _fit_thresholds(
    job: Job,
    discovery: DiscoveryResult,
    plan: BranchPlan,
    manifest: Manifest,
    holdout: SamplePredictions,
    target: SamplePredictions,
    classify_with_general: Callable[[SamplePredictions], np.ndarray],
) -> Manifest:
    decision, samples = job.config.decision, job.samples
    if not decision.bpcer or manifest.positive_class is None:
        return manifest.with_threshold(None)
    positive = job.classes.index(manifest.positive_class)
    bona_fide = holdout.select_rows(holdout.labels != positive)
    model_threshold = threshold_for_bpcer(bona_fide.probabilities[:, positive], decision.bpcer)

    def fit_threshold(domain_id: int, domain: Domain) -> DomainThreshold:
        assert decision.bpcer is not None
        mask = discovery.get_mask(domain_id)
        rows, stored = target.select_rows(target.domain_ids == domain_id), domain.threshold
        lacks_images = not len(rows) and (mask & ~samples.is_labelled).any()
        is_unchanged = domain_id not in plan.trained_ids
        if lacks_images and is_unchanged and stored and stored.bpcer == decision.bpcer:
            return stored
        is_audit, scores = samples.has_audit_label[rows.indices], rows.probabilities[:, positive]
        evidence = ThresholdEvidence(
            audit_scores=scores[is_audit & (rows.labels == 1 - positive)],
            audit_count=int(is_audit.sum()),
            is_holdout_representative=not describe_holdout_gap(domain, samples, mask, plan),
            target_scores=scores,
            get_general_scores=lambda: classify_with_general(rows)[:, positive],
        )
        return fit_domain_threshold(
            evidence, model_threshold, decision.bpcer, decision.bpcer_confidence
        )

    domains = [
        domain.model_copy(update={"threshold": fit_threshold(domain_id, domain)})
        for domain_id, domain in enumerate(manifest.domains)
    ]
    return manifest.model_copy(update={"threshold": model_threshold, "domains": domains})
