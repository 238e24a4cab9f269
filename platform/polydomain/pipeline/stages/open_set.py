"""Find the target's images of unknown classes, and fit the detector that serving uses for them."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polydomain.methods.open_set import find_unknown_samples
from polydomain.methods.propagation import MAX_TRANSDUCTIVE_SAMPLES
from polydomain.methods.pseudo_labels import compute_class_means
from polydomain.models.branch import Branch
from polydomain.models.unknown_classes import UnknownClassDetector
from polydomain.pipeline.job import Job
from polydomain.pipeline.stages.discover import DiscoveryResult
from polydomain.pipeline.stages.embed import EmbeddedSamples
from polydomain.pipeline.stages.plan_branches import BranchPlan
from polydomain.training.array_store import select_indices

_SOURCE_SAMPLE_SIZE = 2000
_MAX_PIXEL_SAMPLES, _MIN_SAMPLES = 1024, 64
_PROTOTYPE_COUNT, _MIN_SAMPLES_PER_PROTOTYPE = 96, 12
_KMEANS_ITERATION_COUNT = 8
_FALSE_POSITIVE_RATE = 0.02
_MAX_STRAY_FRACTION = 0.2
_MIN_LABEL_RATE = 0.5
"""Relative to its domain's. A group with more train labels than this is of known classes."""
_UNKNOWN = -1


def find_unknown_images(
    job: Job, embedded: EmbeddedSamples, discovery: DiscoveryResult, plan: BranchPlan
) -> np.ndarray:
    """Return a mask over the samples. Only pretrained features tell classes from styles."""
    samples, loader = job.samples, embedded.loader
    is_unknown = np.zeros(len(samples), bool)
    source_indices = select_indices(
        samples.is_trainable & embedded.is_available, _SOURCE_SAMPLE_SIZE
    )
    if not (job.architecture.has_linear_head and len(source_indices)):
        return is_unknown

    # A class that only target labels have is no evidence about the source's probe.
    classes = np.unique(samples.labels[samples.is_trainable])

    @cache
    def compute_source_logits(branch: Branch) -> Tensor:
        return loader.infer(branch, source_indices)[:, classes]

    for domain_id in plan.adapt_ids:
        mask = discovery.get_mask(domain_id) & ~samples.is_labelled & embedded.is_available
        if len(indices := select_indices(mask, MAX_TRANSDUCTIVE_SAMPLES)) < _MIN_SAMPLES:
            continue
        branch = embedded.network.get_branch(plan.domains[domain_id].branch)
        features = loader.infer(branch.stages, indices)
        logits = branch.classify(branch.neck(features))[:, classes]
        source_logits = compute_source_logits(branch)
        is_low = find_unknown_samples(features, logits, source_logits).cpu().numpy()
        has_label = samples.has_train_label[indices.numpy()]
        if (is_low & has_label).sum() <= _MIN_LABEL_RATE * is_low.sum() * has_label.mean():
            is_unknown[indices.numpy()] = is_low & ~has_label
    return loader.worker.group.broadcast_from_rank_zero(lambda: is_unknown)


def fit_unknown_class_detector(
    job: Job,
    embedded: EmbeddedSamples,
    discovery: DiscoveryResult,
    plan: BranchPlan,
    is_unknown: np.ndarray,
) -> UnknownClassDetector | None:
    """A base model's domain keeps its prototypes unless the plan trained it."""
    if job.architecture.has_patch_head:  # Its features are scores, which describe no class.
        return None
    base, loader = embedded.base_model.unknown_class_detector, embedded.loader
    max_count = MAX_TRANSDUCTIVE_SAMPLES if embedded.network.is_head_only else _MAX_PIXEL_SAMPLES
    center, parts = base.center if base else None, []
    for domain_id, domain in enumerate(plan.domains):
        mask = discovery.get_mask(domain_id) & embedded.is_available
        # A few source samples in a target domain are outliers, which would lower its threshold.
        if job.samples.is_labelled[mask].sum() < _MAX_STRAY_FRACTION * mask.sum():
            mask &= ~job.samples.is_labelled
        indices = select_indices(mask, max_count)
        is_new = domain_id >= len(embedded.base_model.domains)
        is_stale = is_new or domain_id in (*plan.adapt_ids, *plan.finetune_ids)
        if is_stale and (~is_unknown[indices.numpy()]).sum() >= _MIN_SAMPLES:
            branch = embedded.network.get_branch(domain.branch)
            features = loader.infer(branch.stages, indices)
            groups = branch.classify(branch.neck(features)).argmax(1).cpu()
            groups[is_unknown[indices.numpy()]] = _UNKNOWN
            center = features.mean(0).cpu() if center is None else center
            prototypes, min_similarity = _fit_domain(features.cpu() - center, groups)
            parts.append((prototypes, torch.full((len(prototypes),), domain_id), min_similarity))
        elif base and domain_id not in plan.trained_ids:
            rows = base.domain_ids == domain_id
            parts.append((base.prototypes[rows], base.domain_ids[rows], base.min_similarity[rows]))
    if center is None or not sum(len(part[0]) for part in parts):
        return None
    return UnknownClassDetector(center, *map(torch.cat, zip(*parts, strict=True)))


def _fit_domain(features: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return the prototypes and their minimum similarities. The minimum comes from prototypes of
    half of the known samples and similarities of the other half, so it holds for new images."""
    features, is_known = functional.normalize(features), groups != _UNKNOWN
    known, known_groups = features[is_known], groups[is_known]
    similarities = known[1::2] @ _fit_prototypes(known[::2], known_groups[::2])[0].T
    minimum = similarities.amax(1).quantile(_FALSE_POSITIVE_RATE, interpolation="lower")
    prototypes, prototype_groups = _fit_prototypes(features, groups)
    return prototypes, torch.where(prototype_groups == _UNKNOWN, torch.inf, minimum)


def _fit_prototypes(features: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Run spherical k-means in each group. Return the centroids, and the group of each."""
    cluster_size = max(_MIN_SAMPLES_PER_PROTOTYPE, len(features) // _PROTOTYPE_COUNT)
    parts = []
    for group in groups.unique().tolist():
        members = features[groups == group]
        centroids = members[: max(1, len(members) // cluster_size)]  # Samples are in hash order.
        for _ in range(_KMEANS_ITERATION_COUNT):
            assignments = (members @ centroids.T).argmax(1).unique(return_inverse=True)[1]
            means = compute_class_means(members, functional.one_hot(assignments).float())
            centroids = functional.normalize(means)
        parts.append((centroids, torch.full((len(centroids),), group)))
    centroids, centroid_groups = map(torch.cat, zip(*parts, strict=True))
    return centroids, centroid_groups
