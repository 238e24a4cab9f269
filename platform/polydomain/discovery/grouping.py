"""Agglomerative merging of clusters into domains, until all groups are well separated."""

from dataclasses import dataclass

import numpy as np

UNASSIGNED = -1

_MIN_SEPARATION = 3.8
"""Minimum Mahalanobis distance between two groups' means, under their within-group covariance. The
two halves of a Gaussian are 2.7 apart, and those of a uniform distribution 3.5."""
_MIN_NEW_GROUP_SEPARATION = 3.0
"""The lower minimum for a group added by an update, on which the projection was not fitted."""
_SMALL_GROUP_FRACTION, _MIN_SMALL_GROUP_SEPARATION = 0.25, 6
"""A group below this fraction of the pair's samples may be the other group's tail or one of its
classes, so it needs a larger separation."""
_MIN_CLASS_DIVERSITY = 0.6
_FULL_TOLERANCE_CLASS_COUNT = 7
_SEPARATION_PER_DEPENDENCE = 25
_UNCONDITIONAL_SEPARATION = 20
"""From this separation, predicted classes are ignored: on a strongly shifted domain, the source
model may predict one class for every image."""
MAX_CLASS_DEPENDENCE = 0.3
"""Maximum fraction of the group entropy that the class may explain."""


@dataclass
class ClusterStatistics:
    """Additive sufficient statistics of each cluster, so that a merge is a sum."""

    counts: np.ndarray
    sums: np.ndarray
    outer_product_sums: np.ndarray
    class_counts: np.ndarray
    """Counts of labels, or of the source model's predictions for unlabelled samples."""
    labelled_counts: np.ndarray
    new_counts: np.ndarray
    """Number of members that the current update added."""

    def merge(self, destination: int, other: int) -> None:
        for totals in vars(self).values():
            totals[destination] += totals[other]
            totals[other] = 0

    def compute_separation(self, first: int, second: int) -> float:
        """Return the regularised Mahalanobis distance between two clusters' means."""
        means = [self.sums[i] / self.counts[i] for i in (first, second)]
        covariance = sum(
            self.outer_product_sums[i] / self.counts[i] - np.outer(mean, mean)
            for i, mean in zip((first, second), means, strict=True)
        ) / 2  # fmt: skip
        mean_difference = means[0] - means[1]
        ridge = 0.05 * np.trace(covariance) / len(mean_difference) + 1e-9
        regularized = covariance + ridge * np.eye(len(mean_difference))
        return float(mean_difference @ np.linalg.solve(regularized, mean_difference)) ** 0.5

    def are_distinct(self, larger: int, smaller: int) -> bool:
        """Return whether the clusters at indices `larger` and `smaller` are different domains."""
        separation, pair = self.compute_separation(larger, smaller), [larger, smaller]
        labelled_fractions = self.labelled_counts[pair] / self.counts[pair]
        contingency_table = self.class_counts[pair]
        class_count = contingency_table.shape[1]
        # The tolerance is lower with few classes, where a split by class leaves each branch almost
        # single-class.
        tolerance_scale = min(1, np.log(class_count) / np.log(_FULL_TOLERANCE_CLASS_COUNT))
        max_dependence = MAX_CLASS_DEPENDENCE * tolerance_scale
        excess_dependence = compute_class_dependence(contingency_table) - max_dependence
        new_fractions = self.new_counts[pair] / self.counts[pair]
        is_new_group = new_fractions.max() > 0.9 and new_fractions.min() < 0.5
        min_separation = (
            _MIN_NEW_GROUP_SEPARATION
            if is_new_group and excess_dependence <= 0
            else _MIN_SEPARATION
        )
        # Labelled groups that differ mainly by class are one domain at any separation.
        if separation < min_separation or (
            labelled_fractions.min() > 0.8 and excess_dependence > 0.4
        ):
            return False
        if separation >= _UNCONDITIONAL_SEPARATION:
            return True
        is_small = self.counts[smaller] < _SMALL_GROUP_FRACTION * self.counts[pair].sum()
        # A target is a separate domain from the source even if their class distributions differ.
        if labelled_fractions[0] - labelled_fractions[1] > 0.8 or (
            labelled_fractions[1] - labelled_fractions[0] > 0.8 and not is_small
        ):
            return True
        # A class of an existing domain would have appeared in the samples before the update.
        if is_new_group:
            return True
        class_diversity = np.exp(_compute_entropy(contingency_table[1])) / class_count
        if is_small and (
            separation < _MIN_SMALL_GROUP_SEPARATION or class_diversity < _MIN_CLASS_DIVERSITY
        ):
            return False
        return separation >= _MIN_SEPARATION + _SEPARATION_PER_DEPENDENCE * excess_dependence


def compute_class_dependence(contingency_table: np.ndarray) -> float:
    """Return I(group; class) / H(group) for a (groups, classes) table of counts.

    The result is 0 if group and class are independent, and 1 if the class determines the group.
    """
    group_entropy = _compute_entropy(contingency_table.sum(1))
    class_entropy = _compute_entropy(contingency_table.sum(0))
    mutual_information = group_entropy + class_entropy - _compute_entropy(contingency_table)
    return mutual_information / group_entropy if group_entropy > 0 else 0.0


def group_clusters(
    statistics: ClusterStatistics,
    existing_ids: np.ndarray,
    *,
    min_support: int,
    max_domains: int,
    merge: bool,
) -> np.ndarray:
    """Return each cluster's domain id, or UNASSIGNED if its group has under `min_support` samples.

    `existing_ids` holds previously assigned ids, which are preserved. New ids follow them in
    descending order of group size. `statistics` is modified in place.
    """
    groups = _ClusterGroups(statistics, existing_ids, min_support)
    while merge and groups.merge_nearest(np.flatnonzero(statistics.counts), skip_distinct=True):
        pass

    def get_supported_groups() -> np.ndarray:
        return np.flatnonzero(
            (statistics.counts >= min_support) | (groups.domain_ids != UNASSIGNED)
        )

    while len(get_supported_groups()) > max_domains and groups.merge_nearest(
        get_supported_groups(), skip_distinct=False
    ):
        pass
    next_id = existing_ids.max(initial=UNASSIGNED) + 1
    for group in sorted(get_supported_groups(), key=lambda group: -statistics.counts[group]):
        if groups.domain_ids[group] == UNASSIGNED:
            groups.domain_ids[group], next_id = next_id, next_id + 1
    return groups.domain_ids[groups.representatives]


class _ClusterGroups:
    """Disjoint sets of clusters. Each set's statistics are stored at its representative cluster."""

    def __init__(
        self, statistics: ClusterStatistics, existing_ids: np.ndarray, min_support: int
    ) -> None:
        self.statistics, self._min_support = statistics, min_support
        self.representatives = np.arange(len(existing_ids))
        self.domain_ids = existing_ids.copy()
        self._distinct_pairs: set[tuple[int, ...]] = set()
        for domain in np.unique(existing_ids[existing_ids != UNASSIGNED]):
            first, *others = np.flatnonzero(existing_ids == domain).tolist()
            for other in others:
                self._merge(first, other)

    def merge_nearest(self, representatives: np.ndarray, *, skip_distinct: bool) -> bool:
        """Merge the eligible pair with the lowest Ward cost, and return whether there was one.

        The candidate pairs are each group and its nearest larger group.
        """
        representatives = representatives[
            np.argsort(-self.statistics.counts[representatives], kind="stable")
        ]
        counts = np.maximum(self.statistics.counts[representatives], 1)
        means = self.statistics.sums[representatives] / counts[:, None]
        squared_norms = np.square(means).sum(1)
        distances = squared_norms[:, None] + squared_norms - 2 * means @ means.T
        has_domain_id = self.domain_ids[representatives] != UNASSIGNED
        not_larger_mask = np.triu(np.ones_like(distances, bool))
        distances[not_larger_mask | np.outer(has_domain_id, has_domain_id)] = np.inf
        nearest_indices = distances.argmin(1)
        costs = distances.min(1) / (1 / counts + 1 / counts[nearest_indices])
        for index in np.argsort(costs, kind="stable")[: np.isfinite(costs).sum()]:
            destination, other = representatives[nearest_indices[index]], representatives[index]
            if not (skip_distinct and self._are_distinct(destination, other)):
                self._merge(destination, other)
                return True
        return False

    def _are_distinct(self, first: int, second: int) -> bool:
        # Too few samples to estimate a covariance. Merged small groups may still form a domain.
        if self.statistics.counts[first] < self._min_support:
            return False
        key = (first, second, *self.statistics.counts[[first, second]])
        if key not in self._distinct_pairs and self.statistics.are_distinct(first, second):
            self._distinct_pairs.add(key)
        return key in self._distinct_pairs

    def _merge(self, destination: int, other: int) -> None:
        self.statistics.merge(destination, other)
        self.representatives[self.representatives == other] = destination
        self.domain_ids[destination] = max(self.domain_ids[destination], self.domain_ids[other])
        self.domain_ids[other] = UNASSIGNED


def _compute_entropy(counts: np.ndarray) -> float:
    probabilities = counts[counts > 0] / counts.sum()
    return float(-(probabilities * np.log(probabilities)).sum())
