"""Out-of-distribution detection on pixel statistics, in addition to the router's.

Pretrained layers are invariant to much of an image's style: they embed a pencil sketch near the
cartoons.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from polydomain.models.layers import to_float_images
from polydomain.models.stored_state import StoredFields
from polydomain.models.style import compute_pixel_style

PIXEL_STATISTIC_COUNT = 18
_SUBSAMPLED_SIZE = 56
_NEIGHBOR_RANK = 3


def compute_pixel_statistics(pixels: Tensor) -> Tensor:
    """`pixels` is uint8 (n, height, width, 3)."""
    stride = max(1, min(pixels.shape[1:3]) // _SUBSAMPLED_SIZE)
    return compute_pixel_style(to_float_images(pixels[:, ::stride, ::stride].contiguous()))


def compute_novelty_scores(
    statistics: Tensor, references: Tensor, scale: Tensor, is_candidate: Tensor | None = None
) -> Tensor:
    """Return the distance to the third nearest reference, so that one outlier matches nothing.

    `is_candidate` limits each row to some references. With none, its score is 0.
    """
    distances = torch.cdist(statistics / scale, references / scale)
    if is_candidate is not None:
        distances = distances.masked_fill(~is_candidate, torch.inf)
    nearest = distances.topk(min(_NEIGHBOR_RANK, len(references)), largest=False).values
    return nearest.nan_to_num(posinf=0).amax(1)


@dataclass(frozen=True)
class NoveltyDetector(StoredFields):
    """A k-NN reference set for each domain. A domain without one accepts every image."""

    STORED_NAMES = {
        "reference_statistics": "samples",
        "domain_ids": "domains",
        "scale": "scale",
        "novelty_radius": "reach",
    }

    reference_statistics: Tensor
    domain_ids: Tensor
    scale: Tensor
    novelty_radius: Tensor
    """For each reference, the radius of its domain."""

    def detect_novel(self, statistics: Tensor, domain_ids: Tensor) -> Tensor:
        """A row of NaN statistics is not novel."""
        is_candidate = domain_ids[:, None] == self.domain_ids
        scores = compute_novelty_scores(
            statistics, self.reference_statistics, self.scale, is_candidate
        )
        return scores > torch.where(is_candidate, self.novelty_radius, torch.inf).amin(1)
