"""Compare two models on the same labelled images."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import bdtr

_SIGNIFICANCE = 0.1
"""Keeping the previous of two equally good models costs nothing, so it is lenient."""


@dataclass(frozen=True)
class PairedTest:
    """McNemar's exact test, one-sided. Only the images that the models disagree on count."""

    gained_count: int
    lost_count: int

    @classmethod
    def from_outcomes(cls, was_correct: np.ndarray, is_correct: np.ndarray) -> Self:
        return cls(int((is_correct & ~was_correct).sum()), int((was_correct & ~is_correct).sum()))

    @property
    def is_clearly_worse(self) -> bool:
        changed_count = self.gained_count + self.lost_count
        return bool(bdtr(self.gained_count, changed_count, 0.5) < _SIGNIFICANCE)
