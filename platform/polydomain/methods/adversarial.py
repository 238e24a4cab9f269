"""The framework of Tzeng et al. (2017): a base model, weight sharing, and an adversarial loss.

A discriminator outputs the logit of the probability that its input is from the source domain.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from polydomain.methods.base import Batch, Method, Problem
from polydomain.models.branch import Branch

type EncoderLoss = Callable[[Tensor, Tensor], Tensor]

_MIN_GRADIENT_MAGNITUDE = 1e-15


def discriminator_loss(source_logits: Tensor, target_logits: Tensor) -> Tensor:
    """-log d(source) - log(1 - d(target))"""
    return softplus(-source_logits).mean() + softplus(target_logits).mean()


def minimax_loss(source_logits: Tensor, target_logits: Tensor) -> Tensor:
    return -discriminator_loss(source_logits, target_logits)


def confusion_loss(source_logits: Tensor, target_logits: Tensor) -> Tensor:
    """Cross-entropy against the uniform distribution, on both domains."""
    return (
        discriminator_loss(source_logits, target_logits)
        + discriminator_loss(target_logits, source_logits)
    ) / 2


def gan_loss(source_logits: Tensor, target_logits: Tensor) -> Tensor:
    """-log d(target)"""
    return softplus(-target_logits).mean()


def compute_adversarial_weight(progress: float | Tensor) -> Tensor:
    """Increase from 0 to 1 with `progress`, to suppress an untrained discriminator's gradient."""
    return torch.as_tensor(5 * progress).tanh()


def build_discriminator(input_dim: int, hidden_dim: int = 500) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_dim, hidden_dim),
        nn.ReLU(),
        nn.Linear(hidden_dim, hidden_dim),
        nn.ReLU(),
        nn.Linear(hidden_dim, 1),
    )


def compute_adversarial_losses(
    discriminator: nn.Module, source: Tensor, target: Tensor, encoder_loss: EncoderLoss
) -> tuple[Tensor, Tensor]:
    """Return (discriminator loss, encoder loss), each with gradients for its own network only.

    `discriminator` must output one logit per sample, independently of the other samples. A sample's
    two gradients then differ by a scalar, so one forward and one backward pass serve both losses.
    """
    gradient_ratios: list[Tensor] = []
    features = _RescaleGradient.apply(torch.cat([source, target]), gradient_ratios)
    logits = discriminator(features).float()
    discriminator_logits, encoder_logits = (
        output.split([len(source), len(target)])
        for output in _SplitGradients.apply(logits, gradient_ratios)
    )
    return discriminator_loss(*discriminator_logits), encoder_loss(*encoder_logits)


class _SplitGradients(torch.autograd.Function):
    """Backpropagate the discriminator's gradient, and record the encoder's ratio to it."""

    @staticmethod
    def forward(
        context: Any, logits: Tensor, gradient_ratios: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        context.gradient_ratios = gradient_ratios
        return logits.clone(), logits.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        discriminator_gradient, encoder_gradient = gradients
        discriminator_gradient = torch.where(
            discriminator_gradient.abs() < _MIN_GRADIENT_MAGNITUDE,
            _MIN_GRADIENT_MAGNITUDE,
            discriminator_gradient,
        )
        context.gradient_ratios.append(encoder_gradient / discriminator_gradient)
        return discriminator_gradient, None


class _RescaleGradient(torch.autograd.Function):
    """Identity whose backward pass applies the ratio recorded by `_SplitGradients`."""

    @staticmethod
    def forward(context: Any, features: Tensor, gradient_ratios: list[Tensor]) -> Tensor:
        context.gradient_ratios = gradient_ratios
        return features.view_as(features)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] * context.gradient_ratios.pop(), None


class Adversarial(Method):
    """The discriminative base model. A subclass sets `tied` and `encoder_loss`."""

    encoder_loss: EncoderLoss

    def __init__(self, problem: Problem, branch: Branch) -> None:
        super().__init__(problem, branch)
        self.discriminator = build_discriminator(self.get_discriminator_input_dim())

    def get_discriminator_input_dim(self) -> int:
        return (
            self.problem.class_count
            if self.problem.discriminate_logits
            else self.problem.feature_dim
        )

    def compute_discriminator_input(self, features: Tensor) -> Tensor:
        """Return the logits if `problem.discriminate_logits` is set, else `features`."""
        return self.branch.classify(features) if self.problem.discriminate_logits else features

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        source, target = self.source_features(batch), self.target_features(batch)
        domain_loss, adversarial_loss = compute_adversarial_losses(
            self.discriminator,
            self.compute_discriminator_input(source),
            self.compute_discriminator_input(target),
            self.encoder_loss,
        )
        if not self.tied:
            return {"discriminator": domain_loss, "adversarial": adversarial_loss}
        return {
            "discriminator": domain_loss,
            "adversarial": compute_adversarial_weight(batch.progress) * adversarial_loss,
            "source": self.source_loss(source, batch),
        }
