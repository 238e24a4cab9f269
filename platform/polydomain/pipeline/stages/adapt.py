"""Adapt a branch to each target domain, with its train labels if it has any."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Self

import numpy as np
import torch

from polydomain.data.sample_table import UNLABELLED
from polydomain.methods.base import Problem, TrainLabels
from polydomain.methods.propagation import MAX_TRANSDUCTIVE_SAMPLES
from polydomain.methods.registry import resolve_method
from polydomain.models.branch import Branch
from polydomain.models.manifest import GENERAL, Architecture, BranchStatus
from polydomain.models.network import Network
from polydomain.models.router import NOVEL
from polydomain.models.stored_state import get_stored_state, load_stored_state
from polydomain.pipeline.job import Job
from polydomain.pipeline.stages.discover import DiscoveryResult
from polydomain.pipeline.stages.embed import EmbeddedSamples
from polydomain.pipeline.stages.plan_branches import BranchPlan, describe_small_target
from polydomain.stored_names import Stage
from polydomain.training.adaptation import AdaptationResult, run_adaptation
from polydomain.training.array_store import select_indices, select_stratified_indices
from polydomain.training.batch_loader import BatchLoader
from polydomain.training.refitting import refit_classifier
from polydomain.training.worker import Worker

_SOURCE_SAMPLE_SIZE = 12_000
_REFIT_SAMPLE_SIZE = 2000
_REFERENCE_BATCH_SIZE = 128


@dataclass(frozen=True)
class DomainSpec:
    domain_id: int
    mask: np.ndarray
    """The domain's samples."""
    initial_branch: Branch
    is_unknown: np.ndarray
    """The samples of unknown classes."""
    has_domain_label: np.ndarray
    """The samples whose train labels this domain learns."""
    has_other_label: np.ndarray
    """The samples of other domains whose train labels it may also learn from."""


@dataclass(frozen=True)
class AdaptationContext:
    job: Job
    loader: BatchLoader
    network: Network
    worker: Worker
    """Its process group runs the adaptation."""
    get_source_labels: Callable[[Branch], np.ndarray]
    """Returns each sample's class, or UNLABELLED, for adapting the given branch."""

    @classmethod
    def create(cls, job: Job, embedded: EmbeddedSamples, worker: Worker) -> Self:
        get_source_labels = cache(partial(_select_source_labels, job, embedded.loader))
        return cls(job, embedded.loader, embedded.network, worker, get_source_labels)


def build_domain_spec(
    job: Job,
    embedded: EmbeddedSamples,
    discovery: DiscoveryResult,
    plan: BranchPlan,
    is_unknown: np.ndarray,
    domain_id: int,
) -> DomainSpec:
    samples, has_domain_label = job.samples, plan.label_domain_ids == domain_id
    has_other_label = (plan.label_domain_ids != NOVEL) & ~has_domain_label
    mask, name = discovery.get_mask(domain_id), plan.domains[domain_id].branch
    if (mask & samples.is_trainable).sum() >= job.config.discovery.min_support:
        # Its own source labels teach the source's classes better than another domain's can.
        has_other_label &= ~np.isin(samples.target_labels, samples.labels[samples.is_trainable])
    elif has_domain_label.any() and job.architecture.has_linear_head:
        name = GENERAL  # An adapted head is sure of its own errors, and of labels since corrected.
    branch = embedded.network.get_branch(name)
    return DomainSpec(domain_id, mask, branch, is_unknown, has_domain_label, has_other_label)


def adapt_branches(
    job: Job,
    embedded: EmbeddedSamples,
    discovery: DiscoveryResult,
    plan: BranchPlan,
    is_unknown: np.ndarray,
    worker: Worker,
) -> BranchPlan:
    network, context = embedded.network, AdaptationContext.create(job, embedded, worker)
    for domain_id in plan.adapt_ids:
        domain = plan.domains[domain_id]
        spec = build_domain_spec(job, embedded, discovery, plan, is_unknown, domain_id)
        result = adapt_domain(spec, context)
        if result.branch_state:
            name = str(domain_id)
            load_stored_state(network.add_branch(name, domain.branch), result.branch_state)
            fractions = result.class_fractions and dict(
                zip(job.classes, result.class_fractions, strict=True)
            )
            domain = domain.with_status(
                result.status, result.status_message, branch=name, class_fractions=fractions
            )
        else:
            domain = domain.with_fallback(result.status, result.status_message)
        if result.status != BranchStatus.DISABLED:
            domain = domain.with_evidence(result.label_free_failure)
        plan = plan.with_domain(domain_id, domain, is_trained=bool(result.branch_state))
    return plan


def adapt_domain(spec: DomainSpec, context: AdaptationContext) -> AdaptationResult:
    """Adapt a copy of `spec.initial_branch`. It changes nothing that other domains use, and has
    its own checkpoint directory, so domains can be adapted in any order."""
    stage, worker = Stage.ADAPT.format(domain_id=spec.domain_id), context.worker
    domain_checkpoints = worker.checkpoints.get_subdirectory(stage)
    domain_context = replace(context, worker=replace(worker, checkpoints=domain_checkpoints))
    result = worker.run_or_restore(
        stage,
        partial(_run_method, stage, spec, domain_context),
        AdaptationResult.to_checkpoint,
        AdaptationResult.from_checkpoint,
    )
    domain_checkpoints.remove_all()
    return result


def _run_method(stage: str, spec: DomainSpec, context: AdaptationContext) -> AdaptationResult:
    if context.job.architecture.has_patch_head:
        from polydomain.pipeline.patches.adapt import train_type_branch  # It needs OpenCV.

        return train_type_branch(stage, spec, context)
    labels = context.get_source_labels(spec.initial_branch)
    if (train := _select_train_labels(spec, context, labels)) is None:
        return _adapt_branch(stage, spec, context, labels, None)
    is_new_class = torch.zeros(len(context.job.classes), dtype=torch.bool)
    is_new_class[np.setdiff1d(train.labels.cpu(), labels)] = True
    loader, is_member = context.loader, spec.mask | spec.has_domain_label
    is_related = is_member | (spec.has_other_label.any() & ~context.job.samples.is_labelled)
    domain, target = (
        loader.subset(select_indices(mask & loader.store.is_available, _REFIT_SAMPLE_SIZE))
        for mask in (is_member, is_related)
    )
    branch = refit_classifier(spec.initial_branch, domain, target, train, is_new_class)
    result = _adapt_branch(stage, replace(spec, initial_branch=branch), context, labels, train)
    summary = f"train labels: {spec.has_domain_label.sum():,}"
    if result.branch_state:
        return replace(result, status_message=f"{result.status_message}; {summary}")
    message = f"refitted its classifier ({summary}); {result.status_message}"
    state = get_stored_state(branch)
    return replace(result, status=BranchStatus.REFITTED, status_message=message, branch_state=state)


def _select_train_labels(
    spec: DomainSpec, context: AdaptationContext, source_labels: np.ndarray
) -> TrainLabels | None:
    """A domain without labels uses the others' only if they have a class that the source lacks."""
    indices = select_indices(spec.has_domain_label | spec.has_other_label)
    labels = context.job.samples.target_labels[indices.numpy()]
    if not spec.has_domain_label.any() and np.isin(labels, source_labels).all():
        return None
    device = context.worker.hardware.device
    return TrainLabels(
        context.loader.without_restyling().subset(indices),
        torch.tensor(labels, device=device),
        torch.tensor(spec.has_domain_label[indices.numpy()], device=device),
    )


def _adapt_branch(
    stage: str,
    spec: DomainSpec,
    context: AdaptationContext,
    labels: np.ndarray,
    train: TrainLabels | None,
) -> AdaptationResult:
    job, loader, settings = context.job, context.loader, context.job.config.adapt
    method_type = resolve_method(settings.method)
    if method_type is None or settings.steps == 0:
        return AdaptationResult(BranchStatus.DISABLED, "not adapted: adaptation is turned off")
    is_target = spec.mask & ~job.samples.is_labelled & loader.store.is_available
    if reason := describe_small_target(int(is_target.sum()), job.config.discovery.min_support):
        return AdaptationResult(BranchStatus.TOO_FEW_IMAGES, reason)
    problem = _build_problem(spec, context, labels, is_target, train)

    # The shift is measured against the domain's own labelled samples, if they are a distinct
    # subset.
    is_source, reference_features = job.samples.is_trainable & loader.store.is_available, None
    if is_source.any() and train is None:
        reference_features = problem.source_backbone_features
        indices = select_indices(spec.mask & is_source, _SOURCE_SAMPLE_SIZE)
        max_count = min(_SOURCE_SAMPLE_SIZE, 0.9 * is_source.sum())
        if job.config.discovery.min_support <= len(indices) < max_count:
            reference_features = loader.infer(spec.initial_branch.stages, indices)
    return run_adaptation(
        stage,
        method_type,
        problem,
        reference_features,
        settings,
        context.worker,
        pretrained=job.architecture.pretrained,
    )


def _build_problem(
    spec: DomainSpec,
    context: AdaptationContext,
    labels: np.ndarray,
    is_target: np.ndarray,
    train: TrainLabels | None,
) -> Problem:
    """The samples with a label in `labels` are the source."""
    job, settings, device = context.job, context.job.config.adapt, context.worker.hardware.device
    is_source = labels != UNLABELLED
    class_counts = torch.tensor(np.bincount(labels[is_source], minlength=len(job.classes)))
    source_indices = select_stratified_indices(is_source, labels, _SOURCE_SAMPLE_SIZE)
    target_indices = select_indices(is_target)
    if spec.is_unknown[target_indices.numpy()].any():
        searched_indices = target_indices[:MAX_TRANSDUCTIVE_SAMPLES]
        target_indices = searched_indices[~spec.is_unknown[searched_indices.numpy()]]
    pinned_labels = None
    if train:
        domain_labels = np.where(spec.has_domain_label, job.samples.target_labels, UNLABELLED)
        pinned_labels = torch.tensor(domain_labels)[target_indices].to(device)
        # A class with a prior of 0 is never predicted.
        classes = train.labels.unique().cpu()
        class_counts[classes[class_counts[classes] == 0]] = class_counts.median().clamp_min(1)
    source_prior = (class_counts / class_counts.sum()).to(device)
    class_prior = source_prior if settings.class_prior == "source" else None
    if isinstance(settings.class_prior, dict):
        weights = torch.tensor([settings.class_prior.get(name, 0.0) for name in job.classes])
        class_prior = (weights / weights.sum()).to(device)
    default_steps = _compute_default_steps(job.architecture, len(target_indices))
    loader = context.loader.without_restyling()
    return Problem(
        source_model=spec.initial_branch,
        source=loader.subset(source_indices),
        source_labels=torch.tensor(labels)[source_indices].to(device),
        source_prior=source_prior,
        target=loader.subset(target_indices),
        steps=default_steps if settings.steps == "auto" else settings.steps,
        batch_size=settings.batch_size,
        class_prior=class_prior,
        branch_reads_images=not len(context.network.trunk),
        discriminate_logits=job.architecture.backbone == "lenet",
        train_labels=train,
        pinned_labels=pinned_labels,
    )


def _select_source_labels(job: Job, loader: BatchLoader, branch: Branch) -> np.ndarray:
    """Without a source, these are the more confident half of each class's zero-shot predictions
    among all samples."""
    is_source = job.samples.is_trainable & loader.store.is_available
    if is_source.any():
        return np.where(is_source, job.samples.labels, UNLABELLED)
    indices = select_indices(loader.store.is_available, _SOURCE_SAMPLE_SIZE)
    top = loader.infer(branch, indices).cpu().topk(2)
    margins, predictions = -top.values.diff()[:, 0], top.indices[:, 0]
    labels = np.full(len(job.samples), UNLABELLED)
    for label in predictions.unique().tolist():
        mask = predictions == label
        labels[indices[mask & (margins >= margins[mask].median())].numpy()] = label
    return labels


def _compute_default_steps(architecture: Architecture, image_count: int) -> int:
    if architecture.frozen:
        return max(200, 3 * image_count // _REFERENCE_BATCH_SIZE)
    # The middle term applies where there are enough images for self-training to keep gaining.
    return max(
        round(25 * image_count ** (1 / 3)),
        min(950, image_count // 8),
        2 * image_count // _REFERENCE_BATCH_SIZE,
    )
