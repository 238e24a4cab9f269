"""Summarize the discovered domains and their branches."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from polydomain.discovery.grouping import MAX_CLASS_DEPENDENCE, compute_class_dependence
from polydomain.models.manifest import GENERAL
from polydomain.models.router import NOVEL
from polydomain.pipeline.job import Job
from polydomain.pipeline.stages.calibrate import TrainingResult
from polydomain.pipeline.stages.discover import DiscoveryResult, estimate_class_probabilities
from polydomain.pipeline.stages.embed import EmbeddedSamples
from polydomain.pipeline.summary import (
    DiscoverySummary,
    DomainStatistics,
    DomainSummary,
    TrainingSummary,
)
from polydomain.training.array_store import select_indices

_EXAMPLE_COUNT = 5
_CLASS_SAMPLE_SIZE = 500
_MAX_NOVEL_LABEL_FRACTION = 0.25


def summarize_discovery(
    job: Job, embedded: EmbeddedSamples, discovery: DiscoveryResult
) -> DiscoverySummary:
    samples, points = job.samples, embedded.points
    source_center = points[select_indices(samples.is_labelled)].mean(0)
    domains, class_counts = [], []
    # Document types have no distances, and cannot follow the classes.
    is_clustered = not job.architecture.has_patch_head
    for domain_id, name in enumerate(discovery.names):
        mask = discovery.get_mask(domain_id)
        indices, labelled_count = select_indices(mask), int(samples.is_labelled[mask].sum())
        center = points[indices].mean(0).nan_to_num()
        distances = (points[indices] - center).norm(dim=1)
        by_distance = indices[distances.argsort()].numpy()
        source_distance = float((center - source_center).norm())
        examples = by_distance[samples.is_ingested[by_distance]][:_EXAMPLE_COUNT]
        domains.append(
            DomainStatistics(
                name=name,
                images=len(indices),
                labelled=labelled_count,
                unlabelled=len(indices) - labelled_count,
                spread=float(distances.square().mean().sqrt().nan_to_num()),
                distance_from_source=source_distance
                if is_clustered and samples.is_labelled.any()
                else None,
                examples=samples.get_image_ids(examples),
            )
        )
        class_indices = select_indices(mask & embedded.is_available, _CLASS_SAMPLE_SIZE)
        if is_clustered and len(class_indices):
            class_fractions = estimate_class_probabilities(job, embedded, class_indices).mean(0)
            class_counts.append(class_fractions * len(indices))
    dependence = compute_class_dependence(torch.stack(class_counts).numpy()) if class_counts else 0
    warnings = []
    if dependence >= MAX_CLASS_DEPENDENCE:
        # An update cannot change discovery.mode.
        action = "set" if embedded.base_model.is_empty else "train a new model with"
        warnings.append(
            "The domains follow the classes, given or predicted: class dependence is "
            f"{dependence:.2f}, and the limit is {MAX_CLASS_DEPENDENCE:.2f}. If the domains' "
            f"examples differ only in class, {action} discovery.mode=off."
        )
    return DiscoverySummary(
        domains=domains,
        clusters=discovery.cluster_count,
        novel_images=int(np.sum(discovery.get_mask(NOVEL))),
        class_dependence=dependence,
        warnings=warnings,
    )


def summarize_training(
    job: Job, embedded: EmbeddedSamples, discovery: DiscoveryResult, result: TrainingResult
) -> TrainingSummary:
    summary, domains = summarize_discovery(job, embedded, discovery), []
    for domain_id, domain in enumerate(result.model.manifest.domains):
        is_new = domain_id >= len(embedded.base_model.domains)
        is_trained = domain_id in result.plan.trained_ids
        domains.append(
            DomainSummary(
                **dict(summary.domains[domain_id]),
                status=domain.status,
                status_reason=domain.status_reason,
                branch=domain.branch,
                branch_status=domain.branch_status,
                verdict=domain.status_message,
                class_shares=domain.class_fractions,
                change="new" if is_new else "retrained" if is_trained else "unchanged",
                threshold=domain.threshold,
            )
        )
    warnings = [*_format_training_warnings(job, embedded, result), *summary.warnings]
    fields: dict[str, Any] = {**dict(summary), "domains": domains, "warnings": warnings}
    return TrainingSummary(
        **fields,
        parameters=sum(parameter.numel() for parameter in result.model.network.parameters()),
        text_prior=embedded.text_prior,
        holdout=result.holdout,
        target=result.target,
        comparison=result.comparison,
    )


def _format_training_warnings(
    job: Job, embedded: EmbeddedSamples, result: TrainingResult
) -> Iterator[str]:
    if failure := result.model.manifest.holdout_failure:
        yield f"Every domain is unreliable and every image is under review, since {failure}."
    plan, is_update = result.plan, not embedded.base_model.is_empty
    if is_update and plan.is_pending.any() and not (plan.finetune_ids or plan.adapt_ids):
        yield (
            "This update trained no branch: no domain has enough untrained images. It takes "
            f"discovery.min_support ({job.config.discovery.min_support:,}) labelled or unlabelled "
            "ones, and more in a large domain. Untrained images, which count towards the next "
            f"update: {plan.is_pending.sum():,}. Train labels in data.labels have no minimum."
        )
    samples = job.samples
    if count := int((samples.has_new_train_label & ~embedded.is_available).sum()):
        yield (
            f"Train labels that are stored but unused, as their images are missing: {count:,}. "
            "Give the images as data.target."
        )
    novel = result.target and result.target.per_domain.get(GENERAL)
    if novel and novel.train_labels > _MAX_NOVEL_LABEL_FRACTION * samples.has_train_label.sum():
        yield (
            f"Train labels of novel images: {novel.train_labels:,}. They train the nearest domain, "
            "but the general branch serves novel images. For a domain of their own, add more "
            f"like them, or lower discovery.min_support ({job.config.discovery.min_support:,})."
        )
