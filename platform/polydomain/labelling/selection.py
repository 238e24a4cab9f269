"""Select the images to label: a random audit sample, and the most informative of the rest."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polydomain.methods.propagation import build_adjacency, whiten_features
from polydomain.methods.pseudo_labels import reduce_dimensions

_MAX_CANDIDATES, _MAX_GREEDY_STEPS = 3000, 400
_NEIGHBOR_WEIGHT = 2
_NOISE_VARIANCE = 0.3
_MIN_UNCERTAINTY = 0.02
"""A model can be confident and wrong on a whole domain, which still needs labels."""


@dataclass(frozen=True)
class Pool:
    """A model's outputs for a uniform sample of the images, in random order."""

    probabilities: np.ndarray
    domain_ids: np.ndarray
    features: Tensor
    has_train_label: np.ndarray
    """Such an image is not selected again, and makes its neighbors less informative."""


def select_images(
    pool: Pool, count: int, audit_fraction: float, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `count` indices into `pool`, and the mask of the audit images among them.

    Any leading rows are a smaller selection with the same properties, so labelling can stop early.
    """
    count = min(count, int((~pool.has_train_label).sum()))
    audit_indices = draw_audit_sample(pool, round(audit_fraction * count), generator)
    train_indices = select_train_images(pool, count - len(audit_indices), audit_indices)
    is_audit = np.diff(np.arange(count + 1) * len(audit_indices) // count) > 0
    indices = np.empty(count, int)
    indices[is_audit], indices[~is_audit] = audit_indices, train_indices
    return indices, is_audit


def draw_audit_sample(pool: Pool, count: int, generator: np.random.Generator) -> np.ndarray:
    """Draw a systematic sample in the order of domain and confidence, which stratifies it by both.

    Every image has the same inclusion probability, so the labels need no weights.
    """
    order = np.lexsort((pool.probabilities.max(1), pool.domain_ids))
    order = order[~pool.has_train_label[order]]
    ranks = (np.arange(count) * len(order) + generator.integers(len(order))) // max(count, 1)
    return generator.permutation(order[ranks])


def select_train_images(pool: Pool, count: int, excluded_indices: np.ndarray) -> list[int]:
    """Greedily select the uncertain images that most reduce a Gaussian process's variance on other
    uncertain images. So a domain gets labels by its size, its variety and its uncertainty."""
    if not count:
        return []
    is_remaining = ~pool.has_train_label
    is_remaining[excluded_indices] = False
    indices = np.arange(min(_MAX_CANDIDATES, len(is_remaining)))
    kernel = _compute_kernel(pool.features[indices])
    uncertainty = torch.tensor(1 - pool.probabilities.max(1)).float().clamp_min(_MIN_UNCERTAINTY)
    weights = uncertainty[indices]

    def observe(index: int) -> None:
        column = kernel[index].clone()
        kernel.addr_(column, column, alpha=-1 / float(column[index] + _NOISE_VARIANCE))

    for index in np.flatnonzero(pool.has_train_label[indices]).tolist():
        observe(index)
    selected = []
    for _ in range(min(count, _MAX_GREEDY_STEPS, is_remaining[indices].sum())):
        gains = weights * (kernel.square() @ weights.sqrt()) / (kernel.diagonal() + _NOISE_VARIANCE)
        index = int(gains.masked_fill(torch.from_numpy(~is_remaining[indices]), -1).argmax())
        selected.append(index)
        is_remaining[index] = False
        observe(index)
    # By now the clusters are covered, and uncertainty alone is a cheaper guide.
    order = uncertainty.argsort(descending=True, stable=True).numpy()
    return selected + order[is_remaining[order]][: count - len(selected)].tolist()


def _compute_kernel(features: Tensor) -> Tensor:
    """Return the squared positive cosine similarities of features smoothed over their neighbors."""
    features = whiten_features(reduce_dimensions(features, features)[1])
    neighbor_means = torch.sparse.mm(build_adjacency(features), features)
    features = functional.normalize(features + _NEIGHBOR_WEIGHT * neighbor_means)
    return (features @ features.T).clamp_min(0).square()
