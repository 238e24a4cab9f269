import pytest
import torch
from sklearn.metrics import silhouette_score

from polydomain.tuning.coordinator import TrialCoordinator
from polydomain.tuning.objectives import (
    compute_reverse_validation,
    compute_silhouette,
    compute_style_leak,
)
from polydomain.tuning.partitions import encode_signature
from polydomain.tuning.trial_store import Trial, TrialStore


def create_blobs(labels, seed):
    noise = torch.randn(len(labels), 8, generator=torch.Generator().manual_seed(seed))
    return 4 * torch.eye(8)[labels] + noise


def create_trained_trial(number, score, branches):
    metrics = {"score": score, "branches": branches}
    return Trial(number=number, values={}, state="trained", metrics=metrics, partition=str(number))


def test_reverse_validation_decreases_with_prediction_errors():
    labels = torch.arange(400) % 4
    source, target = create_blobs(labels, 0), create_blobs(labels, 1) + 3
    merged, swapped = labels.clamp_min(1), (labels + 1) % 4
    scores = [
        compute_reverse_validation(source, labels, target, predictions, 4)
        for predictions in (labels, merged, swapped)
    ]
    assert scores[0] > 0.85 > scores[1] > 0 > scores[2]


def test_style_leak_detects_predictions_correlated_with_the_domain():
    labels, domains = torch.arange(400) % 2, torch.arange(400) // 200
    points = create_blobs(domains, 0)
    assert (
        compute_style_leak(points, labels, 2) < 0.1 and compute_style_leak(points, domains, 2) > 0.8
    )
    assert compute_style_leak(points, torch.zeros_like(labels), 2) == 1


def test_silhouette_matches_scikit_learn():
    domain_ids = torch.arange(90) % 3
    domain_ids[0] = 5
    points = create_blobs(domain_ids, 0)
    assert compute_silhouette(points, domain_ids) == pytest.approx(
        silhouette_score(points, domain_ids), abs=1e-4
    )


def test_coordinator_prunes_only_trials_a_margin_below_the_median():
    coordinator = TrialCoordinator({"seen": 1}, {n: {"halfway_accuracy": 0.9} for n in (1, 2, 3)})
    assert [
        coordinator.claim_partition(4, "seen", "a 0"),
        coordinator.claim_partition(4, "new", "b 0"),
        coordinator.claim_partition(5, "new", "b 0"),
    ] == [1, 4, 4]
    assert coordinator.get_pruning_reason(0, "halfway_accuracy", 0.1) is None
    assert coordinator.get_pruning_reason(4, "halfway_accuracy", 0.88) is None
    reason = coordinator.get_pruning_reason(5, "halfway_accuracy", 0.5)
    assert "is 0.50, below the minimum" in reason and "median is 0.90" in reason


def test_repeat_trial_completes_with_its_original_and_both_persist(tmp_path):
    store = TrialStore(str(tmp_path), 4)
    assert store.complete_trial(Trial(number=0, values={}, state="repeat", same_as=2)) == []
    assert [(t.number, t.score) for t in store.complete_trial(create_trained_trial(2, 0.7, 1))] == [
        (2, 0.7),
        (0, 0.7),
    ]
    resumed = TrialStore(str(tmp_path), 4)
    assert (resumed.pending_numbers, resumed.get_best_trial().number) == ([1, 3], 2)
    assert resumed.create_coordinator().claim_partition(3, "2", "a 0") == 2


def test_store_computes_the_pareto_front_and_keeps_only_the_best_weights(tmp_path):
    store = TrialStore(str(tmp_path), 5)
    for number, metrics in enumerate([(0.5, 1), (0.8, 4), (0.4, 2), (0.8, 3), (0.6, 2)]):
        trial = create_trained_trial(number, *metrics)
        (tmp_path / trial.get_directory(str(tmp_path))).mkdir(parents=True)
        store.complete_trial(trial)
    assert (store.get_pareto_front(), store.get_best_trial().number) == ([0, 4, 3], 3)
    assert [directory.name[:2] for directory in (tmp_path / "trials").iterdir()] == ["3-"]


def test_nearly_identical_partition_is_trained_once_for_the_same_settings():
    coordinator, domain_ids = TrialCoordinator({}, {}), [0] * 50 + [1] * 50
    claims = [
        ("settings", domain_ids),
        ("settings", [1] * 47 + [0] * 53),
        ("settings", [0] * 40 + [1] * 60),
        ("other", domain_ids),
    ]
    owners = [
        coordinator.claim_partition(number, str(number), encode_signature(*claim))
        for number, claim in enumerate(claims)
    ]
    assert owners == [0, 0, 2, 3]
