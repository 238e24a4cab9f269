"""Find the images of a target domain whose classes the source lacks."""

import torch
from torch import Tensor
from torch.nn import functional

from polydomain.methods.propagation import center_logits
from polydomain.methods.pseudo_labels import find_nearest_neighbors

_MIN_CLASS_COUNT = 4
"""With fewer, a low largest logit mostly means that a sample is near a decision boundary."""
_NEIGHBOR_COUNT, _DENSITY_NEIGHBOR_COUNT = 8, 3
_MAX_UNKNOWN_SCORE, _MIN_KNOWN_SCORE = 0.48, 0.7
"""Each group's mean largest logit, relative to the source's."""
_MAX_UNKNOWN_FRACTION = 0.85
"""Beyond it, the probe has more likely failed on the whole domain."""
_MAX_CLASS_OVERLAP = 0.6
"""Jaccard index. A group that coincides with one predicted class is that class, shifted."""
_MIN_SEPARATION = 3.1
"""In within-group standard deviations. The two halves of a Gaussian are 2.7 apart."""


def find_unknown_samples(features: Tensor, logits: Tensor, source_logits: Tensor) -> Tensor:
    """Return a mask of the samples of unknown classes. It is empty without clear evidence.

    Such samples have a low largest logit, as do hard samples of known classes. But they form a
    second mode of that score, and clusters as dense as those of the known classes.
    """
    if logits.shape[1] < _MIN_CLASS_COUNT:
        return logits.new_zeros(len(logits), dtype=torch.bool)
    neighbor_indices = find_nearest_neighbors(features, _NEIGHBOR_COUNT)
    scores = center_logits(logits).amax(1) / center_logits(source_logits).amax(1).mean()
    scores = torch.cat([scores[:, None], scores[neighbor_indices]], dim=1).mean(1)
    is_low = scores <= _find_otsu_threshold(scores)
    low, high = scores[is_low].mean(), scores[~is_low].mean()
    separation = (high - low) / (scores - torch.where(is_low, low, high)).std()

    normalized = functional.normalize(features - features.mean(0))
    nearest_indices = neighbor_indices[:, :_DENSITY_NEIGHBOR_COUNT].T
    density = torch.stack([(normalized * normalized[i]).sum(1) for i in nearest_indices]).mean(0)
    density_ratio = (density[is_low].mean() / density[~is_low].mean()).clamp(0, 1)
    predictions = logits.argmax(1)
    is_modal_class = predictions == predictions[is_low].mode().values
    class_overlap = (is_low & is_modal_class).sum() / (is_low | is_modal_class).sum()
    return is_low & (
        (low <= _MAX_UNKNOWN_SCORE)
        & (high >= _MIN_KNOWN_SCORE)
        & (is_low.float().mean() <= _MAX_UNKNOWN_FRACTION)
        & (class_overlap <= _MAX_CLASS_OVERLAP)
        & (separation * density_ratio.square() >= _MIN_SEPARATION)
    )


def _find_otsu_threshold(values: Tensor) -> Tensor:
    """Return the largest value of the lower group, for the split of most between-group variance."""
    ordered = values.sort().values
    lower_counts = torch.arange(1, len(values), device=values.device)
    lower_sums = (ordered - ordered.mean()).cumsum(0)[:-1]
    return ordered[(lower_sums.square() / lower_counts / lower_counts.flip(0)).argmax()]
