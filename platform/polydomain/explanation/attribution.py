"""Score maps of a pooled head, by integrated gradients (Sundararajan, Taly and Yan, 2017).

The method needs only the gradient of the input, so it is the same for every backbone.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polydomain.inference.predictor import Predictor
from polydomain.models.branch import Branch
from polydomain.models.layers import to_float_images

_STEP_COUNT = 12
_GRADIENT_MEMORY_FACTOR = 4
"""A backward pass keeps every layer's activations, so its batches are this many times smaller."""
_SMOOTHING = 1 / 20
"""The window's standard deviation, as a fraction of the geometric mean of the input's sides."""
_MAX_SHIFT = 1 / 20
"""A fraction of the shorter side."""


def compute_score_maps(
    predictor: Predictor, pixels: np.ndarray, given_domains: Sequence[str | None] = ()
) -> np.ndarray:
    """Map uint8 (n, height, width, 3) to float32 (n, height, width): what each pixel's neighborhood
    adds to the log-odds of the positive class, or else of the predicted class."""
    manifest, output = predictor.manifest, predictor.predict(pixels, given_domains)
    class_indices = manifest.select_classes(output.probabilities, output.domain_ids).tolist()
    if manifest.positive_class is not None:
        class_indices = [manifest.classes.index(manifest.positive_class)] * len(pixels)
    branches = map(predictor.get_branch, output.domain_ids.tolist())
    score_maps = np.empty(pixels.shape[:3], np.float32)
    for index, (branch, class_index) in enumerate(zip(branches, class_indices, strict=True)):
        score_maps[index] = _compute_score_map(predictor, branch, class_index, pixels[index])
    return score_maps


@torch.enable_grad()
def _compute_score_map(
    predictor: Predictor, branch: Branch, class_index: int, pixels: np.ndarray
) -> np.ndarray:
    device = predictor.hardware.device
    # A blurred baseline would retain a mark's color, which would then get no attribution.
    plain = np.full_like(pixels, np.median(pixels, (0, 1)))
    image, baseline = to_float_images(torch.tensor(np.stack([pixels, plain]), device=device))
    difference, gradient = image - baseline, torch.zeros_like(image)

    # The path is baseline + t² * difference, since the output changes fastest near the baseline.
    positions = (torch.arange(_STEP_COUNT, device=device).view(-1, 1, 1, 1) + 0.5) / _STEP_COUNT
    batch_size = max(1, predictor.batch_size // _GRADIENT_MEMORY_FACTOR)
    generator = torch.Generator().manual_seed(0)
    for batch in positions.split(batch_size):
        inputs = (baseline + batch.square() * difference).requires_grad_()
        shifted = _shift_randomly(inputs, math.ceil(min(image.shape[1:]) * _MAX_SHIFT), generator)
        with predictor.hardware.autocast():
            logits = branch(predictor.network.trunk(shifted)) / branch.temperature
        margins = _compute_margins(logits, class_index)
        gradient += (2 * batch * torch.autograd.grad(margins.sum(), inputs)[0]).sum(0) / _STEP_COUNT

    # A Gaussian window whose peak is 1 sums the attributions, where a blur would average them.
    attributions = (gradient * difference).sum(0).cpu().numpy()
    sigma = math.sqrt(attributions.size) * _SMOOTHING
    smoothed = cv2.GaussianBlur(attributions, (0, 0), sigma, borderType=cv2.BORDER_CONSTANT)
    return smoothed * (2 * math.pi * sigma**2)


def _compute_margins(logits: Tensor, class_index: int) -> Tensor:
    """Return the class's logit minus the mean of the others: for two classes, the log-odds."""
    class_count = logits.shape[1]
    return (logits[:, class_index] - logits.mean(1)) * class_count / (class_count - 1)


def _shift_randomly(images: Tensor, max_shift: int, generator: torch.Generator) -> Tensor:
    """A different shift at each step averages out the artifacts of a transformer's patch grid."""
    padded, (height, width) = functional.pad(images, [max_shift] * 4, "reflect"), images.shape[2:]
    offsets = torch.randint(2 * max_shift + 1, (len(images), 2), generator=generator).tolist()
    crops = [
        image[:, top : top + height, left : left + width]
        for image, (top, left) in zip(padded, offsets, strict=True)
    ]
    return torch.stack(crops).contiguous(memory_format=torch.channels_last)
