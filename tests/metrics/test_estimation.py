import numpy as np
import pytest

from polydomain.metrics.estimation import (
    AccuracySample,
    Estimate,
    count_labels_needed,
    estimate_accuracy,
    estimate_stratified_accuracy,
)
from polydomain.metrics.intervals import compute_wilson_interval
from polydomain.metrics.paired import PairedTest


def create_stratum(correct_count, label_count, size):
    return AccuracySample(np.arange(label_count) < correct_count, np.zeros(label_count), size, 0)


@pytest.mark.parametrize("overconfidence", [0, 0.3])
def test_interval_covers_the_accuracy_of_a_simple_random_sample(overconfidence):
    generator = np.random.default_rng(0)
    confidences = generator.uniform(0.4, 1, 20_000)
    is_correct = generator.random(20_000) < confidences - overconfidence
    samples = (
        AccuracySample(is_correct[rows], confidences[rows], 20_000, confidences.mean())
        for rows in generator.integers(20_000, size=(2000, 30))
    )
    low, high = np.transpose([estimate_accuracy(sample).interval for sample in samples])
    assert np.mean((low <= is_correct.mean()) & (is_correct.mean() <= high)) >= 0.93


def test_strata_sampled_at_one_rate_are_pooled():
    strata = [create_stratum(20, 20, 600), create_stratum(4, 10, 300), create_stratum(0, 0, 10)]
    assert estimate_stratified_accuracy(strata).interval == pytest.approx(
        compute_wilson_interval(0.8, 30)
    )


def test_strata_sampled_at_other_rates_are_weighted_or_unmeasured():
    strata = [create_stratum(10, 10, 900), create_stratum(0, 90, 100)]
    assert estimate_stratified_accuracy(strata).rate == pytest.approx(0.9)
    estimate = estimate_stratified_accuracy([create_stratum(1, 1, 900), strata[1]])
    assert (estimate.rate, estimate.measured_fraction) == (0, 0.1) and estimate.interval[1] > 0.9


def test_needed_labels_give_the_requested_width():
    assert count_labels_needed(None, 0.1) == 381
    assert count_labels_needed(Estimate(0.5, 100), 0.1) == 281
    assert count_labels_needed(Estimate(0.5, 100), 0.2) == 0


def test_only_a_significant_loss_is_clearly_worse():
    counts = [(0, 0), (0, 3), (0, 4), (10, 12), (10, 20), (9, 0)]
    assert [PairedTest(*pair).is_clearly_worse for pair in counts] == [
        False,
        False,
        True,
        False,
        True,
        False,
    ]
