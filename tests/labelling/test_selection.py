import numpy as np
import pytest
import torch

from polydomain.labelling.selection import Pool, draw_audit_sample, select_images
from tests.features import sample_features


def create_pool(confidences=(0.6, 0.99), has_train_label=None):
    """Return a domain of six clusters for each confidence, and each image's cluster."""
    parts = [sample_features([25] * 6, seed) for seed in range(len(confidences))]
    parts = [(features.roll(6 * i, 1), labels) for i, (features, labels) in enumerate(parts)]
    features, clusters = (torch.cat(columns) for columns in zip(*parts, strict=True))
    scores, domain_ids = np.repeat(confidences, 150), np.arange(len(features)) // 150
    has_label = np.zeros(len(scores), bool) if has_train_label is None else has_train_label
    return Pool(
        np.stack([scores, 1 - scores], 1), domain_ids, features, has_label
    ), clusters.numpy()


def test_train_labels_follow_uncertainty_and_audit_labels_follow_size():
    pool, clusters = create_pool()
    indices, is_audit = select_images(pool, 20, 0.5, np.random.default_rng(0))
    assert len(set(indices)) == 20 and is_audit[:10].sum() == 5
    assert np.bincount(pool.domain_ids[indices[is_audit]]).tolist() == [5, 5]
    assert (pool.domain_ids[indices[~is_audit]] == 0).sum() >= 6
    assert set(clusters[indices[~is_audit][:6]]) == set(range(6))


def test_every_image_is_equally_likely_to_be_audited():
    pool, generator = create_pool()[0], np.random.default_rng(0)
    draws = np.concatenate([draw_audit_sample(pool, 70, generator) for _ in range(2000)])
    assert np.bincount(draws) / 2000 == pytest.approx(np.full(300, 70 / 300), abs=0.04)


def test_labelled_images_and_their_clusters_are_avoided():
    clusters = create_pool([0.6])[1]
    pool = create_pool([0.6], has_train_label=(clusters < 4) & (np.arange(150) < 40))[0]
    assert set(clusters[select_images(pool, 2, 0, np.random.default_rng(0))[0]]) == {4, 5}
    indices = select_images(pool, 1000, 0.3, np.random.default_rng(0))[0]
    assert sorted(indices) == np.flatnonzero(~pool.has_train_label).tolist()
