"""Decide each domain's status, from held-out labels and from adaptation's label-free evidence."""

from dataclasses import dataclass

import numpy as np

from polydomain.data.sample_table import SampleTable
from polydomain.metrics.chance import ChanceTest
from polydomain.models.manifest import BranchStatus, Domain, DomainStatus, Manifest
from polydomain.pipeline.sample_prediction import SamplePredictions
from polydomain.pipeline.stages.plan_branches import BranchPlan

_MAX_UNTESTED_FRACTION = 0.05
"""Of a verified domain's images: the unlabelled ones that have passed no shift check."""


@dataclass(frozen=True)
class HoldoutOutcomes:
    """One row per holdout image that the job can read."""

    labels: np.ndarray
    is_correct: np.ndarray
    domain_ids: np.ndarray
    """As serving routes them."""
    is_complete: bool
    """False in an update that lacks holdout images of its base model."""


def assign_statuses(
    manifest: Manifest,
    plan: BranchPlan,
    samples: SampleTable,
    sample_domain_ids: np.ndarray,
    holdout: HoldoutOutcomes,
) -> Manifest:
    """`manifest` has the base model's holdout results, if any. Each is replaced unless the holdout
    is both incomplete and inconclusive."""
    failure = manifest.holdout_failure
    test = ChanceTest.from_outcomes(holdout.labels, holdout.is_correct)
    if holdout.is_complete or test.is_conclusive:
        message = f"the model is no better than chance: {_format_test(test, 'held-out')}"
        failure = message if test.is_at_chance else None

    domains = []
    for domain_id, domain in enumerate(manifest.domains):
        # Training on labels replaces the branch that earlier label-free evidence was about.
        if domain_id in plan.finetune_ids and domain_id not in plan.adapt_ids:
            domain = domain.with_evidence(None)
        mask = holdout.domain_ids == domain_id
        test = ChanceTest.from_outcomes(holdout.labels[mask], holdout.is_correct[mask])
        if holdout.is_complete or test.is_conclusive or domain_id in plan.trained_ids:
            domain = _record_test(domain, test)
        if reason := failure or domain.label_free_failure:
            status = DomainStatus.UNRELIABLE
        else:
            status, reason = _select_status(domain, samples, sample_domain_ids == domain_id, plan)
        domains.append(domain.model_copy(update={"status": status, "status_reason": reason}))
    return manifest.model_copy(update={"domains": domains, "holdout_failure": failure})


def _record_test(domain: Domain, test: ChanceTest) -> Domain:
    status, message = _interpret_test(test, "held-out")
    return domain.model_copy(update={"holdout_status": status, "holdout_message": message})


def _interpret_test(test: ChanceTest, image_kind: str) -> tuple[DomainStatus, str]:
    if test.is_clearly_above_chance:
        return DomainStatus.VERIFIED, _format_test(test, image_kind)
    if test.is_at_chance:
        return DomainStatus.UNRELIABLE, f"no better than chance: {_format_test(test, image_kind)}"
    return (
        DomainStatus.UNVERIFIED,
        f"its {test.image_count:,} {image_kind} images are not conclusive",
    )


def _select_status(
    domain: Domain, samples: SampleTable, mask: np.ndarray, plan: BranchPlan
) -> tuple[DomainStatus, str]:
    """Good holdout accuracy verifies a domain only if the holdout represents the whole of it."""
    if domain.holdout_status == DomainStatus.UNRELIABLE:
        return domain.holdout_status, domain.holdout_message
    if reason := describe_holdout_gap(domain, samples, mask, plan):
        return DomainStatus.UNVERIFIED, reason
    return domain.holdout_status, domain.holdout_message


def describe_holdout_gap(
    domain: Domain, samples: SampleTable, mask: np.ndarray, plan: BranchPlan
) -> str | None:
    """Say why the holdout does not represent the domain's samples, `mask`, if it does not."""
    has_trained_labels = (mask & samples.is_trainable & ~plan.is_pending).any()
    if domain.branch_status == BranchStatus.ADAPTED or not has_trained_labels:
        return "no labels confirm the predictions"
    is_untested = mask & ~samples.is_labelled
    if (domain.fallback_status or domain.branch_status) == BranchStatus.NO_SHIFT:
        is_untested &= plan.is_pending
    if is_untested.sum() > _MAX_UNTESTED_FRACTION * mask.sum():
        return f"{is_untested.sum():,} unlabelled images may differ from its labelled ones"
    return None


def apply_audit_labels(manifest: Manifest, audit: SamplePredictions) -> Manifest:
    """A domain's own audit labels outrank all other evidence, where they are conclusive."""
    domains = []
    for domain_id, domain in enumerate(manifest.domains):
        rows = audit.select_rows(audit.domain_ids == domain_id)
        test = ChanceTest.from_outcomes(rows.labels, rows.is_top_class_correct)
        status, reason = _interpret_test(test, "audit")
        if status != DomainStatus.UNVERIFIED or (len(rows) and domain.status == status):
            domain = domain.model_copy(update={"status": status, "status_reason": reason})
        domains.append(domain)
    return manifest.model_copy(update={"domains": domains})


def _format_test(test: ChanceTest, image_kind: str) -> str:
    return (
        f"balanced accuracy is {test.balanced_accuracy:.1%} on {test.image_count:,} {image_kind} "
        f"images, and chance is {test.chance:.1%}"
    )
