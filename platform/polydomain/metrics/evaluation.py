"""The metrics that `polydomain evaluate` reports, as one JSON-serializable dictionary."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from polydomain.errors import PolydomainError
from polydomain.metrics.binary import compute_binary_metrics
from polydomain.metrics.calibration import compute_calibration_error
from polydomain.metrics.confusion import compute_class_recalls, compute_confusion_matrix
from polydomain.metrics.intervals import compute_mean_rate_interval, compute_wilson_interval


def compute_metrics(
    labels: Sequence[str],
    predicted: Sequence[str],
    probabilities: np.ndarray,
    classes: Sequence[str],
    domains: Sequence[str] | None = None,
    positive_class: str | None = None,
) -> dict[str, Any]:
    """Score predictions against true labels. Undefined metrics are None, never NaN.

    `probabilities` has a row per image and a column per class. `predicted` is a separate argument
    because a decision threshold can select a class that is not the most probable.
    """
    classes = [str(name) for name in classes]
    probabilities = np.asarray(probabilities, dtype=np.float64)
    _validate_inputs(labels, predicted, probabilities, classes, domains, positive_class)

    true_labels, predicted_labels = np.asarray(labels, dtype=str), np.asarray(predicted, dtype=str)
    correct_mask = true_labels == predicted_labels
    index_by_class = {name: index for index, name in enumerate(classes)}
    confidence = probabilities[
        np.arange(len(true_labels)), [index_by_class[name] for name in predicted_labels]
    ]
    indices_by_class = _group_indices_by_name(true_labels)
    unknown_classes = [name for name in indices_by_class if name not in index_by_class]
    per_domain = {
        name: _compute_accuracy(correct_mask[indices])
        | _compute_balanced_accuracy(true_labels[indices], correct_mask[indices])
        for name, indices in _group_indices_by_name([] if domains is None else domains).items()
    }

    report = {
        **_compute_accuracy(correct_mask),
        **_compute_balanced_accuracy(true_labels, correct_mask),
        "calibration_error": compute_calibration_error(confidence, correct_mask),
        "per_class": {
            name: _compute_accuracy(correct_mask[indices])
            for name, indices in indices_by_class.items()
        },
        "per_domain": per_domain,
        "worst_domain": _find_worst_domain(per_domain),
        "confusion": compute_confusion_matrix(
            true_labels, predicted_labels, classes + unknown_classes
        ),
        "unknown_classes": unknown_classes,
    }
    if len(classes) == 2:
        report["binary"] = compute_binary_metrics(
            true_labels, predicted_labels, probabilities, classes, positive_class
        )
    return report


def _compute_accuracy(correct_mask: np.ndarray) -> dict[str, Any]:
    accuracy = float(correct_mask.mean())
    return {
        "images": len(correct_mask),
        "accuracy": accuracy,
        "accuracy_interval": compute_wilson_interval(accuracy, len(correct_mask)),
    }


def _compute_balanced_accuracy(true_labels: np.ndarray, correct_mask: np.ndarray) -> dict[str, Any]:
    recalls, class_counts = compute_class_recalls(true_labels, correct_mask)
    return {
        "balanced_accuracy": float(recalls.mean()),
        "balanced_accuracy_interval": compute_mean_rate_interval(recalls, class_counts),
    }


def _find_worst_domain(per_domain: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    if not per_domain:
        return None
    name = min(per_domain, key=lambda domain: per_domain[domain]["accuracy"])
    return {"name": name, **per_domain[name]}


def _group_indices_by_name(names: Iterable[str]) -> dict[str, list[int]]:
    indices = defaultdict(list)
    for index, name in enumerate(names):
        indices[str(name)].append(index)
    return dict(sorted(indices.items()))


def _validate_inputs(
    labels: Sequence[str],
    predicted: Sequence[str],
    probabilities: np.ndarray,
    classes: Sequence[str],
    domains: Sequence[str] | None,
    positive_class: str | None,
) -> None:
    sample_count = len(labels)
    if sample_count == 0:
        raise PolydomainError("There are no labelled images to evaluate.")
    for argument_name, values in (("predictions", predicted), ("domains", domains)):
        if values is not None and len(values) != sample_count:
            raise PolydomainError(f"Got {sample_count} labels but {len(values)} {argument_name}.")
    if probabilities.shape != (sample_count, len(classes)):
        raise PolydomainError(
            f"Expected probabilities of shape {(sample_count, len(classes))}; "
            f"got {probabilities.shape}."
        )
    if not np.isfinite(probabilities).all():
        raise PolydomainError("Cannot evaluate: some probabilities are not finite.")
    if unknown_predictions := {str(name) for name in predicted} - set(classes):
        raise PolydomainError(
            f"The prediction {min(unknown_predictions)!r} is not one of the model's classes."
        )
    if positive_class is not None and positive_class not in classes:
        raise PolydomainError(
            f"The positive class {positive_class!r} is not one of the model's classes."
        )
