"""Conditional adversarial adaptation (Long, Cao, Wang and Jordan, 2018)."""

import torch
from torch import Tensor

from polydomain.methods.adversarial import Adversarial, minimax_loss
from polydomain.methods.base import Problem
from polydomain.models.branch import Branch

_MAX_OUTER_PRODUCT_DIM = 4096
_RANDOM_PROJECTION_DIM = 1024


class Cdan(Adversarial):
    """Condition the discriminator on the outer product of features and class probabilities.

    Above `_MAX_OUTER_PRODUCT_DIM` values, a random projection replaces the outer product.
    """

    tied = True
    replayable = True
    encoder_loss = staticmethod(minimax_loss)
    feature_map: Tensor
    class_map: Tensor

    def __init__(self, problem: Problem, branch: Branch) -> None:
        super().__init__(problem, branch)
        self.register_buffer(
            "feature_map", torch.randn(problem.feature_dim, _RANDOM_PROJECTION_DIM)
        )
        self.register_buffer("class_map", torch.randn(problem.class_count, _RANDOM_PROJECTION_DIM))

    def get_discriminator_input_dim(self) -> int:
        return (
            self.problem.feature_dim * self.problem.class_count
            if self._uses_outer_product()
            else _RANDOM_PROJECTION_DIM
        )

    def compute_discriminator_input(self, features: Tensor) -> Tensor:
        probabilities = self.branch.classify(features).softmax(1).detach()
        if self._uses_outer_product():
            return (probabilities[:, :, None] * features[:, None, :]).flatten(1)
        return (
            (features @ self.feature_map)
            * (probabilities @ self.class_map)
            / _RANDOM_PROJECTION_DIM**0.5
        )

    def _uses_outer_product(self) -> bool:
        return self.problem.feature_dim * self.problem.class_count <= _MAX_OUTER_PRODUCT_DIM
