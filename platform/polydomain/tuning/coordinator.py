"""Deduplicate and prune trials. This module imports little, since it also runs in an actor."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Protocol

from polydomain.tuning.partitions import are_signatures_similar

_MIN_TRIALS_TO_COMPARE = 3
MARGINS = {"silhouette": 0.1, "halfway_accuracy": 0.03}
"""How far each intermediate metric may be below the median of the other trials."""


class Coordinator(Protocol):
    def claim_partition(self, number: int, partition: str, signature: str) -> int: ...
    def get_pruning_reason(self, number: int, metric: str, value: float) -> str | None: ...


class TrialCoordinator:
    """Every call is idempotent, since a restarted trial repeats its calls."""

    def __init__(
        self,
        owners: Mapping[str, int],
        metrics: Mapping[int, Mapping[str, float]],
        signatures: Mapping[int, str] | None = None,
    ) -> None:
        self._owners, self._signatures = dict(owners), dict(signatures or {})
        self._metrics = defaultdict(
            dict, {number: dict(values) for number, values in metrics.items()}
        )

    def claim_partition(self, number: int, partition: str, signature: str) -> int:
        """Return the number of the trial that trains `partition`: the first that claimed it, or one
        with a similar signature."""
        if partition not in self._owners:
            similar = (
                n for n, s in self._signatures.items() if are_signatures_similar(s, signature)
            )
            self._owners[partition] = next(similar, number)
        if self._owners[partition] == number:
            self._signatures[number] = signature
        return self._owners[partition]

    def get_pruning_reason(self, number: int, metric: str, value: float) -> str | None:
        """Return why the trial should stop, or None. Trial 0 is the baseline and never stops."""
        other_values = [
            values[metric]
            for n, values in self._metrics.items()
            if n != number and metric in values
        ]
        self._metrics[number][metric] = value
        if number == 0 or len(other_values) < _MIN_TRIALS_TO_COMPARE:
            return None
        median = statistics.median(other_values)
        if value >= median - MARGINS[metric]:
            return None
        return (
            f"{metric.replace('_', ' ')} is {value:.2f}, below the minimum "
            f"{median - MARGINS[metric]:.2f} (the other trials' median is {median:.2f})"
        )
