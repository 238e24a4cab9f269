import numpy as np
import pytest
from scipy.stats import binomtest

from polydomain.metrics.chance import ChanceTest


def run_test(*classes):
    """Each class is a (correct count, image count) pair."""
    labels = np.repeat(range(len(classes)), [count for _, count in classes])
    is_correct = [index < correct for correct, count in classes for index in range(count)]
    return ChanceTest.from_outcomes(labels, np.array(is_correct))


@pytest.mark.parametrize("correct_count", range(11))
def test_balanced_classes_match_the_exact_binomial_test(correct_count):
    expected = binomtest(3 * correct_count, 30, 1 / 3, alternative="greater").pvalue
    test = run_test(*[(correct_count, 10)] * 3)
    assert test.is_at_chance == (expected >= 0.05)
    assert test.is_clearly_above_chance == (expected < 0.001)


def test_always_predicting_the_majority_class_is_chance():
    assert run_test((190, 190), (0, 10)).is_at_chance
    assert run_test((170, 190), (9, 10)).is_clearly_above_chance


@pytest.mark.parametrize(
    "classes",
    [[], [(1, 1), (1, 1)], [(2, 2), (2, 2)], [(1, 3), (2, 3)], [(50, 50)], [(200, 200), (0, 1)]],
)
def test_too_few_images_or_classes_are_no_evidence(classes):
    test = run_test(*classes)
    assert not (test.is_conclusive or test.is_at_chance or test.is_clearly_above_chance)


def test_a_few_images_of_many_classes_are_not_clearly_above_chance():
    test = run_test(*[(1, 1)] * 8)
    assert test.is_above_chance and not test.is_clearly_above_chance


@pytest.mark.parametrize("counts", [[20, 20], [190, 10], [100, 30, 5, 5]])
def test_random_predictions_rarely_pass(counts):
    rng, labels = np.random.default_rng(0), np.repeat(range(len(counts)), counts)
    tests = [
        ChanceTest.from_outcomes(labels, rng.integers(len(counts), size=len(labels)) == labels)
        for _ in range(500)
    ]
    assert np.mean([test.is_at_chance for test in tests]) >= 0.95
