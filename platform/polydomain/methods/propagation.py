"""Pseudo-labelling on pretrained features, by propagating a linear probe's logits over the target.

A probe's mean logits on a target mix its bias under the domain shift with the target's true class
proportions. Removing them gains the most on balanced targets and ruins skewed ones, so only a part
is removed, and the target's cluster structure decides the rest.

The coefficients were fitted on generated tasks, for mean gain with a penalty on every loss.
"""

import math
from dataclasses import astuple, dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from polydomain.methods.pseudo_labels import (
    find_nearest_neighbors,
    pin_labels,
    reduce_dimensions,
    update_prior_bias,
)

MAX_TRANSDUCTIVE_SAMPLES = 8192
"""How many of a domain's samples are processed together. The k-NN search is quadratic in it."""

_ITERATION_COUNT = 6
_NEIGHBOR_COUNT = 7
_WHITENING_RIDGE = 3
_INITIAL_MEAN_WEIGHT = 0.5
_VOTE_WEIGHT, _LOG_VOTE_WEIGHT = 2.0, 0.43
_PROTOTYPE_RIDGE = 4
"""It shrinks the prototype of a class with few images."""
_KNOWN_PRIOR_STRENGTH = 0.8


@dataclass(frozen=True)
class _Weights:
    """Of the terms of a class's score."""

    logits: float
    mean_logits: float
    """The fraction of the mean logits that is kept."""
    prototypes: float
    log_proportions: float
    source_prediction: float
    temperature: float = 1.4
    """At 1, the mean confidence exceeds the accuracy."""

    @classmethod
    def from_logits(cls, logits: Tensor, source_logits: Tensor) -> Self:
        """The probe weighs more where its margins on the target are near those on the source, and
        where its predictions are skewed. Each statistic is limited to its range in the fit, and is
        0 on a typical task."""
        class_count = logits.shape[1]
        spread_ratio = _compute_rms(logits - logits.mean(0)) / _compute_rms(source_logits)
        margin_ratio = _compute_mean_margin(logits) / _compute_mean_margin(source_logits)
        fractions = logits.argmax(1).bincount(minlength=class_count) / len(logits)
        entropy = float(torch.special.entr(fractions).sum()) / math.log(class_count)

        size = math.log(min(class_count, 31) / 7)
        spread = math.log(min(max(spread_ratio, 0.15), 1.5) / 0.5)
        margin = 3 * (min(margin_ratio, 1) - 0.4)
        skew = 3 * (0.8 - entropy)
        return cls(
            logits=max(0.1, 0.71 + 0.76 * margin + 0.05 * skew),
            mean_logits=0.56 - 0.07 * size + 0.04 * margin - 0.11 * skew,
            prototypes=max(0, 3.16 + 0.56 * size - 1.68 * margin - 0.56 * skew),
            log_proportions=0.03 - 0.22 * size - 0.13 * spread + 0.05 * margin + 0.14 * skew,
            source_prediction=max(0, 0.36 + 0.7 * margin + 0.48 * skew),
        )

    def interpolate(self, other: Self, weight: float) -> Self:
        pairs = zip(astuple(self), astuple(other), strict=True)
        return type(self)(*(start + weight * (end - start) for start, end in pairs))


_LABELLED_WEIGHTS = _Weights(
    logits=2,
    mean_logits=0.9,
    prototypes=4,
    log_proportions=0,
    source_prediction=0,
    temperature=2,
)
"""For a probe that was refitted to many of the target's labels."""


def propagate_labels(
    source: Tensor,
    source_logits: Tensor,
    target: Tensor,
    logits: Tensor,
    prior: Tensor | None,
    pinned_labels: Tensor | None = None,
    label_weight: float = 0,
) -> Tensor:
    """Return class probabilities for each row of `target`.

    Args:
        source: Source features.
        source_logits: The probe's logits for `source`.
        target: Target features.
        logits: The probe's logits for `target`.
        prior: The target's class proportions, if known. Classes at 0 are never predicted.
        pinned_labels: As for `pin_labels`.
        label_weight: From 0 to 1, how far the probe has been refitted to target labels.
    """
    logits, source_logits = center_logits(logits), center_logits(source_logits)
    weights, class_count = _Weights.from_logits(logits, source_logits), logits.shape[1]
    weights = weights.interpolate(_LABELLED_WEIGHTS, label_weight)
    features = whiten_features(reduce_dimensions(source, target)[1])
    adjacency = build_adjacency(features)
    standardized = logits / _compute_rms(logits - logits.mean(0))
    mean = standardized.mean(0)
    probe_scores = weights.logits * (standardized - (1 - weights.mean_logits) * mean)

    scores = standardized - (1 - _INITIAL_MEAN_WEIGHT) * mean
    bias = torch.zeros_like(mean)
    for _ in range(_ITERATION_COUNT):
        probabilities = pin_labels(scores.softmax(1), pinned_labels)
        proportions = probabilities.mean(0)
        prototypes = features.T @ (probabilities - proportions)
        # Without its own contribution to the prototypes, no image confirms its own label.
        similarities = features @ prototypes - (probabilities - proportions)
        similarities /= (prototypes.square().sum(0) + _PROTOTYPE_RIDGE).sqrt()
        votes = torch.sparse.mm(adjacency, probabilities)
        scores = (
            probe_scores
            + weights.prototypes * similarities
            + _VOTE_WEIGHT * votes
            + _LOG_VOTE_WEIGHT * (votes + 0.05).log()
            + weights.log_proportions * (proportions + 0.1 / class_count).log()
        )
        if prior is not None:
            scores = scores.masked_fill(prior == 0, -1e4)
            bias = update_prior_bias(bias, scores, prior, _KNOWN_PRIOR_STRENGTH)
            scores = scores + bias
    if prior is None:
        scores += weights.source_prediction * functional.one_hot(logits.argmax(1), class_count)
    return pin_labels((scores / weights.temperature).softmax(1), pinned_labels)


def center_logits(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)


def _compute_mean_margin(logits: Tensor) -> float:
    return max(float(-logits.topk(2).values.diff().mean()), 1e-6)


def _compute_rms(values: Tensor) -> float:
    return max(float(values.square().mean().sqrt()), 1e-6)


def whiten_features(features: Tensor) -> Tensor:
    """Return unit vectors, after a partial whitening that weakens the dominant directions."""
    centered = features - features.mean(0)
    variances, axes = torch.linalg.eigh((centered.T @ centered).double())
    scales = (variances.clamp_min(0) + _WHITENING_RIDGE * variances.mean() + 1e-9).rsqrt()
    return functional.normalize(centered @ (axes * scales).float())


def build_adjacency(features: Tensor) -> Tensor:
    """Return the symmetrized k-NN graph as a sparse matrix whose rows sum to 1."""
    neighbor_indices = find_nearest_neighbors(features, _NEIGHBOR_COUNT)
    rows = torch.arange(len(features), device=features.device)
    edges = torch.stack(
        [rows.repeat_interleave(neighbor_indices.shape[1]), neighbor_indices.flatten()]
    )
    edges = torch.cat([edges, edges.flip(0)], dim=1)
    values = 1 / edges[0].bincount()[edges[0]]
    return torch.sparse_coo_tensor(edges, values, check_invariants=True).coalesce()
