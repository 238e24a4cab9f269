"""Detect images of classes that the source does not have."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from polydomain.models.stored_state import StoredFields


@dataclass(frozen=True)
class UnknownClassDetector(StoredFields):
    """Each domain has prototypes of known and of unknown classes. One without any flags nothing."""

    STORED_NAMES = {
        "center": "center",
        "prototypes": "prototypes",
        "domain_ids": "domains",
        "min_similarity": "min_similarity",
    }

    center: Tensor
    """The origin of the cosine similarities."""
    prototypes: Tensor
    domain_ids: Tensor
    min_similarity: Tensor
    """For each prototype, the lowest similarity that it accepts. Infinite for an unknown class."""

    def detect_unknown(self, features: Tensor, domain_id: int) -> Tensor:
        """`features` enter the neck of the domain's branch. `domain_id` may be NOVEL."""
        is_candidate = self.domain_ids == domain_id
        similarities = functional.normalize(features.float() - self.center) @ self.prototypes.T
        nearest = similarities.masked_fill(~is_candidate, -torch.inf).max(1)
        return is_candidate.any() & (nearest.values < self.min_similarity[nearest.indices])
