"""Pseudo-labelling a target domain by fitting a mixture with one component per class.

The components are initialised at the source class means and converge to the target's clusters. They
share one covariance, so they cannot memorise single samples, whereas a self-trained network
reinforces its own errors.
"""

import torch
from torch import Tensor
from torch.nn import functional

_MAX_FEATURE_DIM = 256
_NEIGHBOR_COUNT = 5
_NEIGHBOR_WEIGHT = 0.4
_TEMPERATURE = 0.12
_LOGIT_WEIGHT = 0.6
"""Weight of the network's logits in the class scores."""
_SOURCE_PSEUDO_COUNT = 4
"""Weight of the source mean in each component's mean, in target samples."""
_TARGET_COVARIANCE_WEIGHT = 0.65
_RIDGE = 0.35
_MAX_BIAS = 5


def find_nearest_neighbors(features: Tensor, neighbor_count: int = _NEIGHBOR_COUNT) -> Tensor:
    """Return each sample's nearest other samples, by cosine similarity after centring."""
    normalized = functional.normalize(features - features.mean(0))
    neighbor_count = min(neighbor_count + 1, len(normalized))
    neighbor_indices = torch.cat(
        [(chunk @ normalized.T).topk(neighbor_count).indices for chunk in normalized.split(1024)]
    )
    return neighbor_indices[:, 1:] if neighbor_count > 1 else neighbor_indices


def reduce_dimensions(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Centre on the source mean, and keep at most `_MAX_FEATURE_DIM` principal components."""
    center = source.mean(0)
    source, target = source - center, target - center
    if source.shape[1] <= _MAX_FEATURE_DIM:
        return source, target
    combined = torch.cat([source / len(source) ** 0.5, target / len(target) ** 0.5])
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(
        combined.shape[1], min(_MAX_FEATURE_DIM, len(combined)), generator=generator
    ).to(combined.device)
    for _ in range(3):
        basis = torch.linalg.qr(combined.T @ (combined @ basis)).Q
    return source @ basis, target @ basis


def compute_class_means(features: Tensor, weights: Tensor) -> Tensor:
    return weights.T @ features / (weights.sum(0)[:, None] + 1e-6)


def pin_labels(probabilities: Tensor, labels: Tensor | None) -> Tensor:
    """Make each row one-hot whose entry in `labels` is a class index, and not negative."""
    if labels is None:
        return probabilities
    one_hot = functional.one_hot(labels.clamp_min(0), probabilities.shape[1])
    return torch.where(labels[:, None] >= 0, one_hot, probabilities)


def compute_pseudo_labels(
    source: Tensor,
    source_labels: Tensor,
    target: Tensor,
    logits: Tensor,
    *,
    prior: Tensor,
    prior_strength: float,
    iteration_count: int,
    pinned_labels: Tensor | None = None,
) -> Tensor:
    """Return class probabilities for each row of `target`. Their mean estimates its class prior.

    Args:
        source: Source features.
        source_labels: Class index of each row of `source`.
        target: Target features.
        logits: The network's logits for `target`.
        prior: Expected class proportions. Classes with proportion 0 are never predicted.
        prior_strength: From 0 to 1, how strongly the result is biased towards `prior`.
        iteration_count: Number of expectation-maximisation iterations.
        pinned_labels: As for `pin_labels`.
    """
    source, target = reduce_dimensions(source, target)
    one_hot_labels = functional.one_hot(source_labels, logits.shape[1]).float()
    source_means = compute_class_means(source, one_hot_labels)
    source_covariance = _compute_within_class_covariance(source, one_hot_labels)
    neighbor_indices = find_nearest_neighbors(target)
    class_probabilities, bias = (
        pin_labels(logits.softmax(1), pinned_labels),
        torch.zeros_like(prior),
    )
    for iteration in range(iteration_count):
        confidences = class_probabilities.amax(1, keepdim=True)
        weights = functional.normalize(class_probabilities**3, p=1) * confidences
        counts, target_means = weights.sum(0)[:, None], compute_class_means(target, weights)
        # Computed per class, so that label shift is not mistaken for feature shift.
        shift = (counts * (target_means - source_means)).sum(0) / counts.sum()
        means = source_means + shift
        if iteration:
            weighted_sums = counts * target_means + _SOURCE_PSEUDO_COUNT * means
            means = weighted_sums / (counts + _SOURCE_PSEUDO_COUNT)
        target_covariance = _compute_within_class_covariance(target, weights)
        covariance = source_covariance.lerp(target_covariance, _TARGET_COVARIANCE_WEIGHT)
        similarities = _compute_class_similarities(target, means, covariance)
        scores = similarities / _TEMPERATURE + _LOGIT_WEIGHT * logits
        scores = scores.masked_fill(prior == 0, -1e4)
        bias = update_prior_bias(bias, scores, prior, prior_strength)
        class_probabilities = unsmoothed = pin_labels((scores + bias).softmax(1), pinned_labels)
        for _ in range(2):
            neighbor_mean = class_probabilities[neighbor_indices].mean(1)
            class_probabilities = pin_labels(
                unsmoothed.lerp(neighbor_mean, _NEIGHBOR_WEIGHT), pinned_labels
            )
    return class_probabilities


def update_prior_bias(bias: Tensor, scores: Tensor, prior: Tensor, strength: float) -> Tensor:
    """Return a bias of each class that moves the mean of `softmax(scores)` towards `prior`."""
    for _ in range(5):
        log_prior_ratio = ((scores + bias).softmax(1).mean(0) / (prior + 1e-9) + 1e-6).log()
        bias = bias.lerp(strength * (bias - log_prior_ratio), 0.5).clamp(-_MAX_BIAS, _MAX_BIAS)
    return bias


def _compute_within_class_covariance(features: Tensor, weights: Tensor) -> Tensor:
    means = compute_class_means(features, weights)
    scatter = (features * weights.sum(1, keepdim=True)).T @ features
    return (scatter - (means * weights.sum(0)[:, None]).T @ means) / weights.sum()


def _compute_class_similarities(features: Tensor, means: Tensor, covariance: Tensor) -> Tensor:
    """Return a smoothed cosine similarity between each row of `features` and each class mean.

    It is computed after whitening by `covariance`, in the subspace spanned by the centred means.
    """
    center = means.mean(0)
    ridge = _RIDGE * covariance.diagonal().mean().clamp_min(0) + 1e-4
    whitened = torch.linalg.solve(
        covariance + torch.diag(ridge.expand(len(covariance))), (means - center).T
    )
    products, gram = (features - center) @ whitened, (means - center) @ whitened
    inverse_gram = torch.linalg.pinv(gram, rtol=1e-4, hermitian=True)
    squared_norms = (products @ inverse_gram * products).sum(1)
    class_squared_norms = gram.diagonal().clamp_min(1e-8)
    # Smooth the norms: with two classes, the exact cosine is always 1 or -1.
    squared_norms = (squared_norms + 0.8 * class_squared_norms.mean()) / 1.8
    return products / (squared_norms[:, None] * class_squared_norms).sqrt()
