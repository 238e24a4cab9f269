"""The `comparison` of `summary.json`: an update and its base model on the same labelled images."""

from typing import Self

import numpy as np

from polydomain.metrics.paired import PairedTest
from polydomain.settings import Settings


class PairedAccuracy(Settings):
    images: int
    previous_accuracy: float
    accuracy: float
    gained: int
    """How many images only the update predicts correctly."""
    lost: int

    @classmethod
    def from_outcomes(
        cls, was_correct: np.ndarray, is_correct: np.ndarray, **fields: object
    ) -> Self:
        test = PairedTest.from_outcomes(was_correct, is_correct)
        return cls(
            images=len(is_correct),
            previous_accuracy=float(was_correct.mean()),
            accuracy=float(is_correct.mean()),
            gained=test.gained_count,
            lost=test.lost_count,
            **fields,
        )


class Comparison(PairedAccuracy):
    per_domain: dict[str, PairedAccuracy]


class Comparisons(Settings):
    """By the source of the labels."""

    labels: Comparison | None = None
    audit: Comparison | None = None
    holdout: Comparison | None = None

    def describe_regression(self) -> str | None:
        """Any net loss on target labels counts. On the holdout, which no update is for, only a
        significant one does."""
        results = {"data.labels": self.labels, "data.audit": self.audit}
        if self.holdout and PairedTest(self.holdout.gained, self.holdout.lost).is_clearly_worse:
            results["the holdout"] = self.holdout
        for name, result in results.items():
            if result and result.lost > result.gained:
                return (
                    f"on {result.images:,} images of {name}, accuracy fell from "
                    f"{result.previous_accuracy:.1%} to {result.accuracy:.1%}"
                )
        return None


def compare_outcomes(
    was_correct: np.ndarray, is_correct: np.ndarray, domain_names: np.ndarray
) -> Comparison | None:
    if not len(is_correct):
        return None
    masks = {name: domain_names == name for name in sorted(set(domain_names))}
    per_domain = {
        name: PairedAccuracy.from_outcomes(was_correct[mask], is_correct[mask])
        for name, mask in masks.items()
    }
    return Comparison.from_outcomes(was_correct, is_correct, per_domain=per_domain)
