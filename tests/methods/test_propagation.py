"""Label propagation corrects a probe's bias, and leaves true class proportions alone."""

import pytest
import torch

from tests.features import compute_accuracy, create_feature_problem, create_offset, sample_features
from tests.problems import make_worker


def propagate(target, class_count, **options):
    problem = create_feature_problem(make_worker(), target, class_count, **options)
    return problem.propagate_labels(torch.arange(len(target)))


@pytest.mark.parametrize("seed", range(3))
def test_bias_towards_one_class_is_removed(seed):
    target, labels = sample_features([60] * 5, seed)
    target += create_offset(0, 6)
    assert compute_accuracy(target[:, :5], labels) < 0.7
    assert compute_accuracy(propagate(target, 5), labels) > 0.9


@pytest.mark.parametrize("class_sizes", [[294, 6], [300, 0], [200, 90, 10, 0, 0], [5, 5, 290]])
def test_skewed_target_keeps_its_proportions(class_sizes):
    target, labels = sample_features(class_sizes)
    probabilities = propagate(target + create_offset(20, 4), len(class_sizes))
    assert compute_accuracy(probabilities, labels) > 0.99
    assert probabilities.argmax(1).unique().tolist() == labels.unique().tolist()


def test_class_with_a_prior_of_zero_is_never_predicted():
    target, labels = sample_features([100, 100, 0])
    target += create_offset(2, 8)
    probabilities = propagate(target, 3, class_prior=torch.tensor([0.5, 0.5, 0]))
    assert compute_accuracy(probabilities, labels) > 0.99


def test_result_does_not_depend_on_the_sample_order():
    target = sample_features([50, 30, 20])[0] + create_offset(1, 4)
    torch.testing.assert_close(
        propagate(target.flip(0), 3).flip(0), propagate(target, 3), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("target", [torch.ones(30, 32), sample_features([1, 1])[0]])
def test_identical_or_very_few_samples_get_valid_probabilities(target):
    torch.testing.assert_close(propagate(target, 2).sum(1), torch.ones(len(target)))
