"""Temperature scaling and expected calibration error."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import softmax

from polydomain.errors import PolydomainError

_MIN_TEMPERATURE = 0.05
_MAX_TEMPERATURE = 20.0


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> float:
    """The T for which `softmax(logits / T)` best fits held-out labels, given as class indices.

    With hard targets, a hold-out without errors would drive T to zero. Platt's label smoothing
    prevents this: the true class's target is (n + 1) / (n + 2) for n samples.
    """
    logit_matrix, class_indices = (
        np.asarray(logits, dtype=np.float64),
        np.asarray(labels, dtype=np.intp),
    )
    if class_indices.size == 0:
        return 1.0
    if logit_matrix.ndim != 2 or class_indices.shape != logit_matrix.shape[:1]:
        raise PolydomainError(
            "Expected one row of logits per label; "
            f"got shapes {logit_matrix.shape} and {class_indices.shape}."
        )
    sample_count, class_count = logit_matrix.shape
    if class_indices.min() < 0 or class_indices.max() >= class_count:
        raise PolydomainError(
            f"labels must be class indices from 0 to {class_count - 1}; "
            f"got values from {class_indices.min()} to {class_indices.max()}."
        )
    if not np.isfinite(logit_matrix).all():
        raise PolydomainError("Cannot calibrate: some logits are not finite.")
    if not np.ptp(logit_matrix, axis=1).any():  # every temperature gives the same probabilities
        return 1.0

    targets = np.full_like(logit_matrix, 1 / (sample_count + 2) / (class_count - 1))
    targets[np.arange(sample_count), class_indices] = (sample_count + 1) / (sample_count + 2)

    def compute_gradient(temperature: float) -> float:
        """Cross-entropy's derivative in 1/T. The loss is convex there, so it has one root."""
        return float(np.sum((softmax(logit_matrix / temperature, axis=1) - targets) * logit_matrix))

    return _solve_temperature(compute_gradient)


def fit_temperature_to_accuracy(logits: np.ndarray, accuracy: float) -> float:
    """The T for which the mean of the largest `softmax(logits / T)` is `accuracy`."""

    def compute_excess(temperature: float) -> float:
        return float(softmax(logits / temperature, axis=1).max(1).mean()) - accuracy

    return _solve_temperature(compute_excess)


def _solve_temperature(function: Callable[[float], float]) -> float:
    """Return the root of a decreasing `function`, or the nearest allowed temperature."""
    if function(_MIN_TEMPERATURE) <= 0:
        return _MIN_TEMPERATURE
    if function(_MAX_TEMPERATURE) >= 0:
        return _MAX_TEMPERATURE
    return float(brentq(function, _MIN_TEMPERATURE, _MAX_TEMPERATURE, xtol=1e-8))


def compute_calibration_error(
    confidence: ArrayLike, correct: ArrayLike, bin_count: int = 15
) -> float:
    """Expected calibration error: |accuracy - confidence| in equal-width bins, weighted by size."""
    confidences, outcomes = np.asarray(confidence, np.float64), np.asarray(correct, np.float64)
    if confidences.ndim != 1 or confidences.size == 0 or confidences.shape != outcomes.shape:
        raise PolydomainError(
            "confidence and correct must each have one value per image; "
            f"got shapes {confidences.shape} and {outcomes.shape}."
        )
    bin_indices = np.digitize(confidences, np.linspace(0, 1, bin_count + 1)[1:-1], right=True)
    residual_sums = np.bincount(bin_indices, weights=outcomes - confidences)
    return float(np.abs(residual_sums).sum() / len(confidences))
