"""How well `review` separates wrong predictions and unknown classes from the rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polydomain.metrics.confusion import compute_class_recalls

_UNKNOWN_CLASS = "unknown_class"


def compute_review_metrics(
    labels: np.ndarray,
    predicted: np.ndarray,
    reasons: np.ndarray,
    domains: np.ndarray,
    classes: Sequence[str],
    reason_names: Sequence[str],
) -> dict[str, Any]:
    """`reasons` holds one of `reason_names`, or None, per image. Undefined metrics are None."""
    is_correct, is_known = labels == predicted, np.isin(labels, classes)
    is_reviewed, is_flagged_unknown = reasons.astype(bool), reasons == _UNKNOWN_CLASS

    def compute_subset_metrics(mask: np.ndarray) -> dict[str, Any]:
        known_mask = mask & is_known
        unknown_recall = _compute_rate(is_flagged_unknown[mask & ~is_known])
        is_hit = is_correct & ~is_flagged_unknown
        return {
            "fraction": _compute_rate(is_reviewed[mask]),
            "by_reason": {name: _compute_rate(reasons[mask] == name) for name in reason_names},
            "error_recall": _compute_rate(is_reviewed[mask & ~is_correct]),
            "unreviewed_accuracy": _compute_rate(is_correct[mask & ~is_reviewed]),
            "unknown_class_recall": unknown_recall,
            "unknown_class_false_positive_rate": _compute_rate(is_flagged_unknown[known_mask]),
            "h_score": _compute_h_score(labels[known_mask], is_hit[known_mask], unknown_recall),
        }

    per_domain = {str(name): compute_subset_metrics(domains == name) for name in np.unique(domains)}
    return compute_subset_metrics(np.ones(len(labels), bool)) | {"per_domain": per_domain}


def _compute_h_score(
    known_labels: np.ndarray, is_correct: np.ndarray, unknown_recall: float | None
) -> float | None:
    """The harmonic mean of the known classes' balanced accuracy and `unknown_recall`."""
    if unknown_recall is None or not len(known_labels):
        return None
    accuracy = float(compute_class_recalls(known_labels, is_correct)[0].mean())
    total = accuracy + unknown_recall
    return 2 * accuracy * unknown_recall / total if total else 0.0


def _compute_rate(outcomes: np.ndarray) -> float | None:
    return float(outcomes.mean()) if len(outcomes) else None
