"""A one-sided test of whether predictions are more accurate than chance."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import betainc

from polydomain.metrics.confusion import compute_class_recalls
from polydomain.metrics.intervals import compute_effective_size

_SIGNIFICANCE, _STRICT_SIGNIFICANCE = 0.05, 0.001
_MIN_IMAGES = 20
"""For `is_clearly_above_chance`. With many classes, a few images are already significant."""


@dataclass(frozen=True)
class ChanceTest:
    """A binomial test of balanced accuracy, at its effective sample size. Predictions that ignore
    the image have an expected balanced accuracy of at most `chance`, at any class proportions."""

    image_count: int
    balanced_accuracy: float = 0.0
    chance: float = 1.0
    effective_size: float = 0.0

    @classmethod
    def from_outcomes(cls, labels: np.ndarray, is_correct: np.ndarray) -> Self:
        if not len(labels):
            return cls(image_count=0)
        recalls, counts = compute_class_recalls(labels, is_correct)
        return cls(
            len(labels), float(recalls.mean()), 1 / len(recalls), compute_effective_size(counts)
        )

    @property
    def is_above_chance(self) -> bool:
        return self._compute_p_value(self.balanced_accuracy) < _SIGNIFICANCE

    @property
    def is_clearly_above_chance(self) -> bool:
        p_value = self._compute_p_value(self.balanced_accuracy)
        return self.image_count >= _MIN_IMAGES and p_value < _STRICT_SIGNIFICANCE

    @property
    def is_at_chance(self) -> bool:
        """The test fails, although an accuracy halfway from chance to 1 would pass it."""
        has_power = self._compute_p_value((1 + self.chance) / 2) < _SIGNIFICANCE
        return has_power and not self.is_above_chance

    @property
    def is_conclusive(self) -> bool:
        return self.is_above_chance or self.is_at_chance

    def _compute_p_value(self, accuracy: float) -> float:
        """The binomial upper tail, in the form that accepts fractional counts."""
        if not (success_count := accuracy * self.effective_size):
            return 1.0
        return float(betainc(success_count, self.effective_size - success_count + 1, self.chance))
