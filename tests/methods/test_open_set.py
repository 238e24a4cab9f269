"""Unknown classes are found where the evidence is clear, and only there."""

import pytest
import torch

from polydomain.methods.open_set import find_unknown_samples
from tests.features import create_offset, sample_features

KNOWN_CLASS_COUNT = 5
SOURCE_LOGITS = sample_features([40] * KNOWN_CLASS_COUNT, seed=99)[0][:, :KNOWN_CLASS_COUNT]


def find_unknown(features):
    return find_unknown_samples(features, features[:, :KNOWN_CLASS_COUNT], SOURCE_LOGITS)


@pytest.mark.parametrize("unknown_sizes", [[30], [60, 60, 60], [150, 150, 150]])
def test_clusters_of_unknown_classes_are_found(unknown_sizes):
    features, labels = sample_features([60, 60, 60, 0, 0, *unknown_sizes])
    assert torch.equal(find_unknown(features), labels >= KNOWN_CLASS_COUNT)


@pytest.mark.parametrize("signal_scale", [1, 0.5, 0.2])
def test_known_classes_are_not_flagged_at_any_strength(signal_scale):
    features, _ = sample_features([60] * KNOWN_CLASS_COUNT)
    features[:, :KNOWN_CLASS_COUNT] *= signal_scale
    assert not find_unknown(features).any()


def test_one_known_class_with_low_logits_is_not_flagged():
    features, labels = sample_features([80] * KNOWN_CLASS_COUNT)
    features[labels == 0] += create_offset(0, -3.7) + create_offset(20, 6)
    features[labels == 0, :KNOWN_CLASS_COUNT] *= 0.8
    features[labels == 0, 1:KNOWN_CLASS_COUNT] *= 0.3
    assert not find_unknown(features).any()


def test_samples_between_two_classes_are_not_flagged():
    features = sample_features([80, 80, 80])[0]
    assert not find_unknown_samples(features, features[:, :2], SOURCE_LOGITS[:, :2]).any()


def test_identical_samples_are_not_flagged():
    assert not find_unknown(torch.ones(80, 32)).any()
