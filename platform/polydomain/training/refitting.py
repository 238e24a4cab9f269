"""Refit a branch's classifier to a few labels of its domain.

It is a logistic regression with the current classifier as its prior, so labels that the branch
already predicts with confidence change little.
"""

import copy

import torch
from torch import Tensor
from torch.nn import functional

from polydomain.methods.base import TrainLabels
from polydomain.models.branch import Branch
from polydomain.training.batch_loader import BatchLoader

_WEIGHT_STD, _LOG_SCALE_STD = 3.2, 0.6
_SHARED_BIAS_STD, _DOMAIN_BIAS_STD = 1.4, 1.0
"""Of the Gaussian priors on the changes, in logits."""
_WHITENING_RIDGE = 0.02
"""Relative to the total variance of the features."""
_REMOVED_MEAN_FRACTION = 0.9
"""Of the domain's mean logits, which are mostly bias. The labels restore its class proportions."""
_ITERATION_COUNT = 30


def refit_classifier(
    branch: Branch,
    domain: BatchLoader,
    target: BatchLoader,
    train: TrainLabels,
    is_new_class: Tensor,
) -> Branch:
    """Return a copy of `branch` with a refitted classifier.

    Args:
        branch: The prior.
        domain: A sample of the domain's images.
        target: A sample of the images of every domain in `train`.
        train: The labels.
        is_new_class: A mask of the classes whose prior is the mean of the others.
    """
    domain_features, target_features, features = (
        images.infer(branch.encode, torch.arange(len(images)))
        for images in (domain, target, train.images)
    )
    refitted = copy.deepcopy(branch)
    classifier = refitted.classifier

    def solve() -> dict[str, Tensor]:
        weight, bias = classifier.weight.clone(), classifier.bias.clone()
        for parameter in (weight, bias):
            parameter[is_new_class] = parameter[~is_new_class].mean(0)
        mean, projection = domain_features.mean(0), _WEIGHT_STD * _fit_whitening(target_features)
        weight, bias = _fit_correction(weight, bias, mean, projection, features, train)
        return {"weight": weight.cpu(), "bias": bias.cpu()}

    classifier.load_state_dict(domain.worker.group.broadcast_from_rank_zero(solve))
    return refitted


def _fit_correction(
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    projection: Tensor,
    features: Tensor,
    train: TrainLabels,
) -> tuple[Tensor, Tensor]:
    """The change is linear in `(features - mean) @ projection`. It has a bias for all labels, one
    for the domain's, and one for the others', which is discarded."""
    bias = bias - _REMOVED_MEAN_FRACTION * train.weight * (weight @ mean + bias)
    bias_inputs = mean.new_tensor(
        [[_SHARED_BIAS_STD, 0, _DOMAIN_BIAS_STD], [_SHARED_BIAS_STD, _DOMAIN_BIAS_STD, 0]]
    )
    inputs = torch.cat([(features - mean) @ projection, bias_inputs[train.is_in_domain.long()]], 1)
    prior_logits = functional.linear(features, weight, bias)

    coefficients = inputs.new_zeros(inputs.shape[1], len(bias), requires_grad=True)
    log_scale = inputs.new_zeros((), requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [coefficients, log_scale],
        max_iter=_ITERATION_COUNT,
        history_size=8,
        line_search_fn="strong_wolfe",
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = (_LOG_SCALE_STD * log_scale).exp() * prior_logits + inputs @ coefficients
        losses = functional.cross_entropy(logits, train.labels, reduction="none")
        loss = losses @ train.sample_weights + (coefficients.square().sum() + log_scale**2) / 2
        loss.backward()
        return loss.detach()

    optimizer.step(compute_loss)
    with torch.no_grad():
        scale, weight_change = (_LOG_SCALE_STD * log_scale).exp(), projection @ coefficients[:-3]
        bias_change = bias_inputs[1] @ coefficients[-3:] - mean @ weight_change
        return scale * weight + weight_change.T, scale * bias + bias_change


def _fit_whitening(features: Tensor) -> Tensor:
    """Return a matrix that partly whitens `features`, and gives them a total variance of 1."""
    centered = features - features.mean(0)
    covariance = centered.T @ centered / len(centered)
    identity = torch.eye(len(covariance), device=centered.device)
    if not covariance.trace():
        return 0 * identity
    factor = torch.linalg.cholesky(covariance / covariance.trace() + _WHITENING_RIDGE * identity)
    projection = torch.linalg.solve_triangular(factor, identity, upper=False).T
    return projection / ((covariance @ projection) * projection).sum().sqrt()
