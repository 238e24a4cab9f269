"""Estimate a population's accuracy from a random sample of labelled images."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Self

import numpy as np

from polydomain.metrics.intervals import compute_wilson_interval

_CONTROL_COEFFICIENT = 0.5
"""It would be 1 for calibrated confidences. Fitting it to a small sample costs coverage."""
_MIN_VARIANCE_RATIO = 0.9
_MIN_STRATUM_SIZE = 5
_MAX_ALLOCATION_DEVIATION = 2
"""In standard deviations of a simple random sample's counts."""
_MAX_LABEL_COUNT = 10**7


@dataclass(frozen=True)
class AccuracySample:
    """The labelled images of a population, and the model's confidence on all of it."""

    is_correct: np.ndarray
    confidences: np.ndarray
    """Of the labelled images."""
    population_size: float
    mean_confidence: float
    """Of the population."""

    def __len__(self) -> int:
        return len(self.is_correct)

    @classmethod
    def pool(cls, strata: list[Self]) -> Self:
        sizes = [stratum.population_size for stratum in strata]
        return cls(
            np.concatenate([stratum.is_correct for stratum in strata]),
            np.concatenate([stratum.confidences for stratum in strata]),
            sum(sizes),
            float(np.average([stratum.mean_confidence for stratum in strata], weights=sizes)),
        )


@dataclass(frozen=True)
class Estimate:
    rate: float
    effective_size: float
    """The size of a simple random sample with the same variance."""
    measured_fraction: float = 1.0
    """Of the population. The interval allows any accuracy on the rest."""

    @property
    def interval(self) -> list[float]:
        low, high = compute_wilson_interval(self.rate, self.effective_size)
        return [low * self.measured_fraction, 1 - (1 - high) * self.measured_fraction]


def estimate_accuracy(sample: AccuracySample) -> Estimate:
    """The difference estimator of prediction-powered inference: the confidence is known for every
    image, and corrects for a sample that is easier or harder than its population."""
    outcomes = sample.is_correct.astype(float)
    if not outcomes.var():
        return Estimate(float(outcomes[0]), len(sample))
    residuals = outcomes - _CONTROL_COEFFICIENT * (sample.confidences - sample.mean_confidence)
    variance_ratio = max(float(residuals.var() / outcomes.var()), _MIN_VARIANCE_RATIO)
    return Estimate(float(residuals.mean().clip(0, 1)), len(sample) / variance_ratio)


def estimate_stratified_accuracy(strata: list[AccuracySample]) -> Estimate:
    """Strata that were sampled at one rate are pooled. Otherwise, as after two selections from
    different images, each is weighted by its size, and one with few labels is unmeasured."""
    pooled = AccuracySample.pool(strata)
    if is_proportional(strata):
        return estimate_accuracy(pooled)
    min_size = min(_MIN_STRATUM_SIZE, max(map(len, strata)))
    measured = [stratum for stratum in strata if len(stratum) >= min_size]
    sizes = np.array([stratum.population_size for stratum in measured])
    weights, estimates = sizes / sizes.sum(), list(map(estimate_accuracy, measured))
    return Estimate(
        float(np.clip(weights @ [estimate.rate for estimate in estimates], 0, 1)),
        float(1 / (weights**2 / [estimate.effective_size for estimate in estimates]).sum()),
        float(sizes.sum() / pooled.population_size),
    )


def is_proportional(strata: list[AccuracySample]) -> bool:
    """Whether one random sample of all strata could have given these label counts."""
    counts = np.array([len(stratum) for stratum in strata])
    sizes = np.array([stratum.population_size for stratum in strata])
    expected = counts.sum() * sizes / sizes.sum()
    deviations = np.sqrt(expected * (1 - sizes / sizes.sum()))
    return bool((abs(counts - expected) <= 1 + _MAX_ALLOCATION_DEVIATION * deviations).all())


def count_labels_needed(estimate: Estimate | None, width: float) -> int:
    """Return how many more random labels give an interval of at most `width`."""
    rate, size = (estimate.rate, estimate.effective_size) if estimate else (0.5, 0)
    if estimate and np.ptp(estimate.interval) <= width:
        return 0
    rate = (rate * size + 2) / (size + 4)  # More labels would probably find some errors.
    required_count = bisect_left(
        range(_MAX_LABEL_COUNT),
        True,
        lo=1,
        key=lambda count: bool(np.ptp(compute_wilson_interval(rate, count)) <= width),
    )
    return max(1, required_count - int(size))
