"""Turn a document's score into a probability, with few labels or none."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

from polydomain.documents.crops import FORGED, IGNORED

_MAX_FORGED_FRACTION = 0.6
_GENERATED_WEIGHT = 8
"""The generated forgeries together count as this many documents."""
_INVISIBLE_FRACTION = 0.125
"""Of the generated edits, about this many change too little to count as forgeries."""
_ITERATION_COUNT = 50
_MIN_STD = 0.3
_SLOPE_PENALTY = 0.002


class ScoreCalibration(NamedTuple):
    slope: float
    intercept: float
    """The log-odds of a forgery are `slope * score + intercept`, if both classes are as likely."""
    forged_fraction: float
    """Estimated, in the pool."""
    generated_auc: float
    """Between the generated forgeries and the documents that are probably genuine."""


def fit_calibration(
    scores: np.ndarray, labels: np.ndarray, generated_scores: np.ndarray
) -> ScoreCalibration:
    """`labels` is GENUINE, FORGED or IGNORED for each of the pool's `scores`."""
    visible_scores = np.sort(generated_scores)[int(_INVISIBLE_FRACTION * len(generated_scores)) :]
    is_forged = _estimate_forged(scores, labels, visible_scores)
    values = np.concatenate([scores, visible_scores])
    forged_weights = _append_generated_weights(is_forged, len(visible_scores))
    genuine_weights = np.pad(1 - is_forged, (0, len(visible_scores))) + 1e-9
    forged_weights, genuine_weights = (w / w.sum() for w in (forged_weights, genuine_weights))

    def compute_loss(parameters: np.ndarray) -> float:
        log_odds = parameters[0] * values + parameters[1]
        log_likelihood = forged_weights @ special.log_expit(log_odds)
        log_likelihood += genuine_weights @ special.log_expit(-log_odds)
        return _SLOPE_PENALTY * parameters[0] ** 2 - log_likelihood

    slope, intercept = optimize.minimize(compute_loss, [1, 0], bounds=[(0, None), (None, None)]).x
    auc = genuine_weights @ (values[:, None] < generated_scores).mean(1)
    return ScoreCalibration(float(slope), float(intercept), float(is_forged.mean()), float(auc))


def _estimate_forged(
    scores: np.ndarray, labels: np.ndarray, generated_scores: np.ndarray
) -> np.ndarray:
    """Return each document's probability of being forged, by expectation maximization. A genuine
    document's score is a maximum over patches, so it has a Gumbel distribution."""
    values = np.concatenate([scores, generated_scores])
    # The lowest third of the pool is genuine, and gives the first estimate of their spread.
    low, middle, high = np.quantile(scores, [0.05, 0.2, 0.35])
    threshold = min(
        middle + 4 * max(high - low, _MIN_STD), (middle + np.median(generated_scores)) / 2
    )
    is_forged = (scores > threshold) * 0.99
    for _ in range(_ITERATION_COUNT):
        is_forged = np.where(labels == IGNORED, is_forged, labels == FORGED)
        mean, std = _compute_moments(scores, 1 - is_forged + 1e-9)
        scale = std * 6**0.5 / np.pi
        genuine_density = stats.gumbel_r.logpdf(scores, mean - np.euler_gamma * scale, scale)
        weights = _append_generated_weights(is_forged, len(generated_scores))
        forged_density = stats.norm.logpdf(scores, *_compute_moments(values, weights))
        fraction = np.clip(is_forged.mean(), 1e-3, _MAX_FORGED_FRACTION)
        is_forged = special.expit(forged_density - genuine_density + special.logit(fraction))
        is_forged[scores < mean] = 0
    return np.where(labels == IGNORED, is_forged, labels == FORGED)


def _append_generated_weights(weights: np.ndarray, count: int) -> np.ndarray:
    return np.pad(weights, (0, count), constant_values=_GENERATED_WEIGHT / count)


def _compute_moments(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    mean = float(np.average(values, weights=weights))
    return mean, max(_MIN_STD, float(np.average((values - mean) ** 2, weights=weights)) ** 0.5)
