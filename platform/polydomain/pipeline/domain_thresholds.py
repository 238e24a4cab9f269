"""Fit each domain's decision threshold to `decision.bpcer`, from the best evidence that it has."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from polydomain.metrics.thresholds import (
    count_required_labels,
    fit_confident_threshold,
    fit_unlabelled_threshold,
)
from polydomain.models.manifest import DomainThreshold, ThresholdBasis

_MIN_UNLABELLED_SCORES = 30


@dataclass(frozen=True)
class ThresholdEvidence:
    """A domain's probabilities of the positive class."""

    audit_scores: np.ndarray
    """Of the bona fide images among its audit labels."""
    audit_count: int
    is_holdout_representative: bool
    target_scores: np.ndarray
    get_general_scores: Callable[[], np.ndarray]
    """Returns the general branch's, for the same images as `target_scores`."""


def fit_domain_threshold(
    evidence: ThresholdEvidence, model_threshold: float, bpcer: float, confidence: float
) -> DomainThreshold:
    """`model_threshold` is that of the whole holdout."""
    required_count = count_required_labels(bpcer, confidence)
    if (audit_count := len(evidence.audit_scores)) >= required_count:
        return DomainThreshold(
            value=fit_confident_threshold(evidence.audit_scores, bpcer, confidence),
            bpcer=bpcer,
            basis="audit",
            message=(
                f"BPCER is at most {bpcer:g} at {100 * confidence:g}% confidence, by "
                f"{audit_count:,} bona fide audit images"
            ),
        )

    basis: ThresholdBasis = "holdout"
    value, is_established = model_threshold, evidence.is_holdout_representative
    needed_count, origin = required_count - audit_count, "the whole holdout"
    if not is_established and audit_count + 1 >= 1 / bpcer:
        # The largest score then holds `bpcer` on average.
        basis, origin = "audit", f"{audit_count:,} bona fide audit images"
        value = fit_confident_threshold(evidence.audit_scores, bpcer, confidence)
    elif not is_established and len(evidence.target_scores) >= _MIN_UNLABELLED_SCORES:
        basis, origin = "scores", "the lower mode of its scores"
        value, is_established = fit_unlabelled_threshold(
            evidence.target_scores, evidence.get_general_scores(), bpcer
        )
        is_established &= int((evidence.audit_scores > value).sum()) <= 1
    message = (
        f"fitted to {origin}{'' if is_established else ', and its rejections are under review'}. "
        f"Holding BPCER at {100 * confidence:g}% confidence needs {needed_count:,} more bona fide "
        "audit labels"
    )
    if audit_count:
        image_count = math.ceil(needed_count * evidence.audit_count / audit_count)
        message += f", or about {image_count:,} audit images"
    return DomainThreshold(
        value=value,
        bpcer=bpcer,
        basis=basis,
        reviews_rejections=not is_established,
        labels_needed=needed_count,
        message=message,
    )
