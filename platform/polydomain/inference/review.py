"""Decide which predictions a person must review, and why."""

from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from polydomain.models.manifest import DomainStatus, Manifest
from polydomain.models.router import NOVEL

NO_REVIEW = -1


class ReviewReason(IntEnum):
    """In order of precedence."""

    UNKNOWN_CLASS = 0
    NOVEL_DOMAIN = 1
    UNRELIABLE_DOMAIN = 2
    LOW_CONFIDENCE = 3


REASON_NAMES = [reason.name.lower() for reason in ReviewReason]
"""The values of the `review_reason` column."""


def compute_review_reasons(
    manifest: Manifest, probabilities: Tensor, domain_ids: Tensor, is_unknown_class: Tensor
) -> Tensor:
    """Return each row's first `ReviewReason`, or NO_REVIEW. It can be exported."""
    is_unreliable = [domain.status == DomainStatus.UNRELIABLE for domain in manifest.domains]
    masks = {
        ReviewReason.UNKNOWN_CLASS: is_unknown_class,
        ReviewReason.NOVEL_DOMAIN: domain_ids == NOVEL,
        ReviewReason.UNRELIABLE_DOMAIN: domain_ids.new_tensor(is_unreliable)[domain_ids] == 1,
        ReviewReason.LOW_CONFIDENCE: ~_is_confident(manifest, probabilities, domain_ids),
    }
    reasons = torch.full_like(domain_ids, NO_REVIEW)
    for reason in reversed(ReviewReason):
        reasons = reasons.masked_fill(masks[reason], reason.value)
    return reasons


def get_reason_names(reasons: np.ndarray) -> np.ndarray:
    """NO_REVIEW is -1, which selects the last value, None."""
    return np.array([*REASON_NAMES, None], object)[reasons]


def _is_confident(manifest: Manifest, probabilities: Tensor, domain_ids: Tensor) -> Tensor:
    """A decision threshold can select the less probable class by design. So a prediction is also
    confident if it reaches `min_confidence` once the odds are divided by the threshold's. No
    rejection is confident in a domain whose threshold is not established."""
    class_indices = manifest.select_classes(probabilities, domain_ids)
    confidence = probabilities.gather(1, class_indices[:, None])[:, 0]
    if manifest.threshold is None or manifest.positive_class is None:
        return confidence >= manifest.min_confidence
    positive = manifest.classes.index(manifest.positive_class)
    thresholds = manifest.get_thresholds(probabilities, domain_ids)
    attack = probabilities[:, positive] * (1 - thresholds)
    bona_fide = probabilities[:, 1 - positive] * thresholds
    is_rejected = class_indices == positive
    relative_confidence = torch.where(is_rejected, attack, bona_fide) / (attack + bona_fide)
    confidence = torch.where(relative_confidence > confidence, relative_confidence, confidence)
    flags = [bool(d.threshold and d.threshold.reviews_rejections) for d in manifest.domains]
    is_reviewed = is_rejected & (domain_ids.new_tensor(flags)[domain_ids] == 1)
    return (confidence >= manifest.min_confidence) & ~is_reviewed
