"""Each label-free check rejects its failure mode, on features with known structure."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from polydomain.models.branch import Branch
from polydomain.training.validation import Probe, ProbeOutputs, get_failure_reason


def create_probe(features):
    """The source model's logits are the features themselves."""
    class_count = features.shape[1]
    branch = Branch([], nn.Identity(), class_count, class_count).requires_grad_(False)
    branch.classifier.weight.copy_(torch.eye(class_count))
    branch.classifier.bias.zero_()

    class Target:
        def __len__(self):
            return len(features)

        def infer(self, layers, indices):
            return layers(features[indices])

    return Probe(
        SimpleNamespace(source_model=branch, target=Target(), class_count=class_count)
    ), branch


def create_clusters(sizes, distance=8.0):
    labels = torch.repeat_interleave(torch.tensor(sizes))
    noise = torch.randn(len(labels), len(sizes), generator=torch.Generator().manual_seed(0))
    return distance * nn.functional.one_hot(labels) + noise, labels


def run_checks(probe, predictions, previous_predictions=None):
    logits = nn.functional.one_hot(predictions, probe.source_outputs.logits.shape[1]).float()
    previous = predictions if previous_predictions is None else previous_predictions
    metrics = probe.compute_metrics(
        ProbeOutputs(logits, probe.source_outputs.neighbor_indices), previous
    )
    return metrics, get_failure_reason(metrics, probe.source_outputs.consistency)


def test_branch_that_reproduces_clean_clusters_passes_every_check():
    features, labels = create_clusters([100, 100, 100])
    metrics, reason = run_checks(create_probe(features)[0], labels)
    assert reason is None
    assert metrics == pytest.approx(dict.fromkeys(metrics, 1.0), abs=0.01)


def test_agreement_check_rejects_permuted_classes():
    features, labels = create_clusters([100, 100, 100])
    metrics, reason = run_checks(create_probe(features)[0], (labels + 1) % 3)
    assert metrics["agreement"] == 0
    assert "agreement with the source model's confident predictions is 0.000" in reason


@pytest.mark.parametrize(("changed_count", "is_rejected"), [(45, False), (75, True)])
def test_stability_check_rejects_more_than_a_fifth_of_changed_predictions(
    changed_count, is_rejected
):
    features, labels = create_clusters([100, 100, 100])
    previous = torch.where(torch.arange(300) < changed_count, 1, labels)
    metrics, reason = run_checks(create_probe(features)[0], labels, previous)
    assert metrics["stability"] == pytest.approx(1 - changed_count / 300)
    assert ("prediction stability between checkpoints" in reason) if is_rejected else reason is None


def test_consistency_check_rejects_predictions_that_differ_between_neighbors():
    features, labels = create_clusters([100, 100, 100])
    noisy = torch.where(torch.arange(300) % 10 == 0, (labels + 1) % 3, labels)
    metrics, reason = run_checks(create_probe(features)[0], noisy)
    assert metrics["consistency"] < 0.8
    assert "neighbor consistency is" in reason


def test_separation_check_rejects_a_threshold_moved_through_one_cluster():
    features, _ = create_clusters([400, 1], distance=2.0)
    probe, source_model = create_probe(features)
    shifted = copy.deepcopy(source_model)
    shifted.classifier.bias[1] = 1.0
    metrics, reason = run_checks(probe, probe.compute_outputs(shifted).predictions)
    assert metrics["separation"] < 3
    assert "class separation" in reason


def test_separation_check_accepts_a_distinct_minority_class():
    features, labels = create_clusters([380, 20])
    metrics, reason = run_checks(create_probe(features)[0], labels)
    assert metrics["separation"] > 6
    assert reason is None


def test_train_labels_outrank_every_check_but_variety():
    metrics = {"variety": 1, "stability": 0.1, "label_accuracy": 0.9}
    assert get_failure_reason(metrics, 0, best_label_accuracy=0.8) is None
    assert "stability" in get_failure_reason(metrics, 0, best_label_accuracy=0.9)
    assert "train labels" in get_failure_reason(metrics, 0, best_label_accuracy=1)
    assert "variety" in get_failure_reason(metrics | {"variety": 0.1}, 0, best_label_accuracy=0.8)
