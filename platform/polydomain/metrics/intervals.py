"""95% confidence intervals, in closed form so that reports are deterministic."""

import math

import numpy as np

_Z_SCORE = 1.959963984540054  # the normal distribution's 97.5th percentile


def compute_wilson_interval(rate: float, trial_count: float) -> list[float]:
    """Wilson's score interval for a rate observed over `trial_count` samples."""
    prior_weight = _Z_SCORE**2 / trial_count
    center = (rate + prior_weight / 2) / (1 + prior_weight)
    half_width = math.sqrt(prior_weight * rate * (1 - rate) + prior_weight**2 / 4) / (
        1 + prior_weight
    )
    return _clamp_interval(rate, center - half_width, center + half_width)


def compute_mean_rate_interval(rates: np.ndarray, trial_counts: np.ndarray) -> list[float]:
    """An interval for the mean of independent rates, such as balanced accuracy.

    The union of two intervals, because each undercovers in a different case. Combining the
    classes' Wilson intervals (MOVER) fails with many classes of a few images each. Wilson's at
    the effective sample size fails when a rare class is much harder than the rest.
    """
    mean, class_count = float(rates.mean()), len(rates)
    lower_bounds, upper_bounds = np.array(
        [compute_wilson_interval(*pair) for pair in zip(rates, trial_counts, strict=True)]
    ).T
    combined_low = mean - math.hypot(*(rates - lower_bounds)) / class_count
    combined_high = mean + math.hypot(*(upper_bounds - rates)) / class_count
    pooled_low, pooled_high = compute_wilson_interval(mean, compute_effective_size(trial_counts))
    return _clamp_interval(mean, min(combined_low, pooled_low), max(combined_high, pooled_high))


def compute_effective_size(trial_counts: np.ndarray) -> float:
    """The size of one sample whose rate has the variance of the mean of these samples' rates."""
    return float(len(trial_counts) ** 2 / np.sum(1 / trial_counts))


def _clamp_interval(rate: float, low: float, high: float) -> list[float]:
    """Correct rounding errors so that 0 <= low <= rate <= high <= 1."""
    return [float(max(0, min(low, rate))), float(min(1, max(high, rate)))]
