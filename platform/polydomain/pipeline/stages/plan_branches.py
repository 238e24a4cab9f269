"""Decide which domains are fine-tuned on source labels, and which are adapted to the target."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from polydomain.models.manifest import BranchStatus, Domain
from polydomain.models.router import NOVEL, find_nearest
from polydomain.pipeline.job import Job
from polydomain.pipeline.stages.discover import DiscoveryResult
from polydomain.pipeline.stages.embed import EmbeddedSamples

_MIN_LABELLED_FRACTION, _SUFFICIENT_LABELS_PER_CLASS = 0.2, 50
"""A domain counts as labelled if it reaches either."""
_MIN_PENDING_FRACTION = 0.2
"""A domain is trained once no branch has trained on this fraction of its samples."""


@dataclass(frozen=True)
class BranchPlan:
    domains: list[Domain]
    finetune_ids: list[int]
    adapt_ids: list[int]
    is_pending: np.ndarray
    """The samples that no branch has trained on once the plan has run."""
    label_domain_ids: np.ndarray
    """For each sample, the domain that learns its train label, or NOVEL if it has none."""
    trained_ids: frozenset[int] = frozenset()
    """The domains that have got a new branch so far."""

    def with_domain(self, domain_id: int, domain: Domain, *, is_trained: bool) -> Self:
        domains = [*self.domains[:domain_id], domain, *self.domains[domain_id + 1 :]]
        trained_ids = self.trained_ids | {domain_id} if is_trained else self.trained_ids
        return replace(self, domains=domains, trained_ids=trained_ids)


def plan_branches(job: Job, embedded: EmbeddedSamples, discovery: DiscoveryResult) -> BranchPlan:
    samples, min_support = job.samples, job.config.discovery.min_support
    domains, is_pending = list(embedded.base_model.domains), samples.is_pending.copy()
    is_source = samples.is_trainable & embedded.is_available
    is_target = ~samples.is_labelled & embedded.is_available
    labelled_count, finetune_ids, adapt_ids = 0, [], []
    label_domain_ids = _assign_train_labels(job, embedded, discovery)

    def needs_training(mask: np.ndarray) -> bool:
        pending_count = (mask & samples.is_pending).sum()
        return bool(pending_count >= max(min_support, _MIN_PENDING_FRACTION * mask.sum()))

    for domain_id, name in enumerate(discovery.names):
        mask = discovery.get_mask(domain_id)
        # A few source samples that were routed to a target domain would mislead its branch.
        min_label_count = min(
            _MIN_LABELLED_FRACTION * mask.sum(), _SUFFICIENT_LABELS_PER_CLASS * len(job.classes)
        )
        is_labelled = bool((mask & is_source).sum() >= max(min_support, min_label_count))
        labelled_count += is_labelled
        if has_new_labels := is_labelled and needs_training(mask & is_source):
            finetune_ids.append(domain_id)
            is_pending[mask & samples.is_labelled] = False
        size_message = describe_small_target(int((mask & is_target).sum()), min_support)
        has_new_train_labels = domain_id in label_domain_ids[samples.has_new_train_label]
        is_due = has_new_labels or needs_training(mask & is_target)
        if has_new_train_labels or (is_due and not size_message):
            adapt_ids.append(domain_id)
            is_pending[mask & is_target] &= bool(size_message)
        if domain_id == len(domains):
            domains.append(_create_domain(name, is_labelled, size_message))

    if job.architecture.has_patch_head:  # One stage trains a type on all of its images.
        new_ids = range(len(embedded.base_model.domains), len(domains))
        finetune_ids, adapt_ids = [], sorted({*finetune_ids, *adapt_ids, *new_ids})
        is_pending[np.isin(discovery.domain_ids.numpy(), adapt_ids)] = False
    # Pretraining has just fitted the general branch to a single labelled domain.
    if labelled_count == 1 and embedded.base_model.is_empty:
        finetune_ids = []
    return BranchPlan(domains, finetune_ids, adapt_ids, is_pending, label_domain_ids)


def _assign_train_labels(
    job: Job, embedded: EmbeddedSamples, discovery: DiscoveryResult
) -> np.ndarray:
    """The label of a novel sample goes to the nearest domain."""
    is_usable, router = job.samples.has_train_label & embedded.is_available, discovery.router
    domain_ids = np.where(is_usable, discovery.domain_ids.numpy(), NOVEL)
    indices = np.flatnonzero(is_usable & (domain_ids == NOVEL))
    nearest_indices = find_nearest(embedded.points[indices], router.centers)[1]
    domain_ids[indices] = router.domain_ids[nearest_indices].numpy()
    return domain_ids


def describe_small_target(image_count: int, min_support: int) -> str:
    """Say so if a domain has too few target images to adapt to."""
    if image_count >= (minimum := max(min_support, 2)):
        return ""
    return f"not adapted: unlabelled image count is {image_count}, below the minimum {minimum}"


def _create_domain(name: str, is_labelled: bool, size_message: str) -> Domain:
    """Return a domain that the general branch serves."""
    domain = Domain(name=name)
    if is_labelled:
        return domain.with_status(BranchStatus.PRETRAINED, "the general branch learned its labels")
    return domain.with_status(BranchStatus.TOO_FEW_IMAGES, size_message)
