"""Map an image's embedding to its domain."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from polydomain.models.stored_state import StoredFields

NOVEL = -1


@dataclass(frozen=True)
class Projection(StoredFields):
    """Maps embeddings to the space where D is measured. It is fitted once and never changes."""

    STORED_NAMES = {
        "mean": "mean",
        "scale": "scale",
        "components": "components",
        "offset": "offset",
        "mixing": "mixing",
    }

    mean: Tensor
    scale: Tensor
    components: Tensor
    offset: Tensor
    mixing: Tensor

    @classmethod
    def create_identity(cls, dim: int) -> Self:
        zeros = torch.zeros(dim + 1)
        return cls(zeros[1:], zeros[1:] + 1, torch.eye(dim), zeros, torch.eye(dim + 1, dim))

    @property
    def output_dim(self) -> int:
        return self.mixing.shape[1]

    def reduce(self, embeddings: Tensor) -> Tensor:
        standardized = (embeddings.float() - self.mean) / self.scale
        # The norm also reveals deviations outside the fitted components.
        log_norm = (standardized.square().mean(1, keepdim=True) + 0.1).log() / 4
        return torch.cat([standardized @ self.components, log_norm], dim=1)

    def __call__(self, embeddings: Tensor) -> Tensor:
        return (self.reduce(embeddings) - self.offset) @ self.mixing


@dataclass(frozen=True)
class Router(StoredFields):
    """Assigns a point to its nearest center's domain, or NOVEL past that center's radius."""

    STORED_NAMES = {"centers": "centers", "domain_ids": "domains", "novelty_radius": "reach"}

    centers: Tensor
    domain_ids: Tensor
    novelty_radius: Tensor

    def __call__(self, points: Tensor) -> Tensor:
        distances, indices = find_nearest(points, self.centers)
        return torch.where(
            distances > self.novelty_radius[indices], NOVEL, self.domain_ids[indices]
        )


def find_nearest(points: Tensor, centers: Tensor) -> tuple[Tensor, Tensor]:
    """Return each point's distance to its nearest center, and that center's index."""
    minima = [torch.cdist(chunk, centers).min(1) for chunk in points.split(8192)]
    return torch.cat([chunk.values for chunk in minima]), torch.cat(
        [chunk.indices for chunk in minima]
    )
