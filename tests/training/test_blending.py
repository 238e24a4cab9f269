"""The checks of a branch with a linear head, and the evidence that marks a domain unreliable."""

import copy

import pytest
import torch

from polydomain.config.schema import Adapt
from polydomain.methods.auto import Auto
from polydomain.models.manifest import BranchStatus
from polydomain.models.stored_state import load_stored_state
from polydomain.training.adaptation import run_adaptation
from polydomain.training.blending import blend_branches, select_blend_weight
from tests.features import (
    compute_accuracy,
    create_feature_problem,
    create_offset,
    create_probe,
    sample_features,
)
from tests.problems import make_worker
from tests.training.test_validation import CollapsingMethod


def adapt(target, class_count, method_type=Auto, *, checks=True, learning_rate=0.02, **options):
    """Return the result, and the branch that would serve the domain."""
    worker = make_worker()
    problem = create_feature_problem(worker, target, class_count, **options)
    settings = Adapt(checks=checks, learning_rate=learning_rate)
    result = run_adaptation(
        "adapt/0", method_type, problem, None, settings, worker, pretrained=True
    )
    branch = copy.deepcopy(problem.source_model)
    if result.branch_state:
        load_stored_state(branch, result.branch_state)
    return result, branch


def test_adapted_branch_is_accurate_and_calibrated_on_new_images():
    offset = create_offset(0, 6)
    result, branch = adapt(sample_features([60] * 5)[0] + offset, 5)
    features, labels = sample_features([60] * 5, seed=1)
    probabilities = branch.to_probabilities(branch(features + offset))
    accuracy = compute_accuracy(probabilities, labels)
    assert (result.status, result.label_free_failure) == (BranchStatus.ADAPTED, None)
    assert accuracy > 0.9
    assert float(probabilities.amax(1).mean()) == pytest.approx(accuracy, abs=0.1)


def test_harmful_method_is_undone_unless_the_checks_are_off():
    target, labels = sample_features([60] * 3)
    result, branch = adapt(target, 3, CollapsingMethod)
    assert "blended with" in result.status_message
    assert compute_accuracy(branch(target), labels) > 0.99
    assert adapt(target, 3, CollapsingMethod, learning_rate=1)[0].status == BranchStatus.FELL_BACK

    result, branch = adapt(target, 3, CollapsingMethod, checks=False)
    assert compute_accuracy(branch(target), labels) < 0.4
    assert result.label_free_failure


def test_blend_interpolates_the_parameters():
    source_model, branch = create_probe(2), create_probe(2)
    branch.classifier.bias += 4
    assert blend_branches(source_model, branch, 0.25).classifier.bias.tolist() == [1, 1]
    assert not source_model.classifier.bias.any()


def test_largest_weight_among_the_best_blends_is_selected():
    agreements = {1.0: 0.7, 0.5: 0.899, 0.25: 0.9, 0.0: 0.8}
    assert select_blend_weight(agreements, dict.fromkeys(agreements, 0)) == 0.5


def test_blend_that_contradicts_the_train_labels_is_not_selected():
    assert select_blend_weight({1.0: 0.9, 0.5: 0.8, 0.0: 0.7}, {1.0: 0.6, 0.5: 1, 0.0: 1}) == 0.5


def test_collapse_under_a_large_shift_is_unreliable_unless_the_prior_expects_it():
    target = sample_features([200, 0, 0])[0] + create_offset(20, 12)
    assert "100% of its images one class" in adapt(target, 3)[0].label_free_failure
    prior = torch.tensor([0.9, 0.05, 0.05])
    assert adapt(target, 3, class_prior=prior)[0].label_free_failure is None


@pytest.mark.parametrize(("class_sizes", "shift"), [([200, 0, 0], 2), ([194, 6], 12)])
def test_dominant_class_is_trusted_under_a_small_shift_or_beside_a_distinct_minority(
    class_sizes, shift
):
    target = sample_features(class_sizes)[0] + create_offset(20, shift)
    assert adapt(target, len(class_sizes))[0].label_free_failure is None


def test_domain_without_class_structure_is_unreliable():
    noise = torch.randn(400, 32, generator=torch.Generator().manual_seed(0))
    assert "do not cluster by class" in adapt(noise, 12)[0].label_free_failure
