"""Augmentations of line art on a plain background, such as characters, symbols and sketches.

Such images are framed, thickened and thresholded differently by every scanner and data set.
"""

import torch
from torch import Tensor
from torch.nn import functional

_BACKGROUND_TOLERANCE = 0.04
"""Of the image's largest contrast."""
_MIN_BACKGROUND_FRACTION = 0.4
_MAX_MARGIN = 0.3
"""Of the foreground's size."""


def restyle_line_art(images: Tensor, is_selected: Tensor, uniform: Tensor) -> Tensor:
    """Crop the margin of the selected images, and change their strokes' width and sharpness.

    Images without a plain background are returned unchanged. `uniform` has five columns in [0, 1].
    """
    # A CUDA graph needs fixed shapes, so a GPU restyles every image and then selects.
    if images.is_cuda:
        return torch.where(is_selected.view(-1, 1, 1, 1), _restyle_images(images, uniform), images)
    if is_selected.any():
        images[is_selected] = _restyle_images(images[is_selected], uniform[is_selected])
    return images


def _restyle_images(images: Tensor, uniform: Tensor) -> Tensor:
    corners = images[:, :, :: images.shape[2] - 1, :: images.shape[3] - 1]
    background = corners.flatten(2).sort(2).values[:, :, 1:3].mean(2)[:, :, None, None]
    difference = images - background
    contrast = difference.abs().mean(1, keepdim=True)
    ink = contrast / contrast.amax((2, 3), keepdim=True).clamp_min(1e-3)
    is_plain = (ink < _BACKGROUND_TOLERANCE).float().mean((1, 2, 3)) > _MIN_BACKGROUND_FRACTION
    ink_sums = ink.square().sum((2, 3), keepdim=True).clamp_min(1e-3)
    ink_color = (difference * ink).sum((2, 3), keepdim=True) / ink_sums

    ink = _crop_margin(_change_strokes(ink, uniform[:, :2]), uniform[:, 2:])
    restyled = (background + ink * ink_color).clamp_(0, 1)
    return torch.where(is_plain.view(-1, 1, 1, 1), restyled, images)


def _change_strokes(ink: Tensor, uniform: Tensor) -> Tensor:
    """Blur, then threshold: a low threshold thickens strokes, and a steep one binarizes them."""
    blurred = (ink + 2 * functional.avg_pool2d(ink, 3, stride=1, padding=1)) / 3
    threshold, steepness = (uniform[:, index].view(-1, 1, 1, 1) for index in range(2))
    threshold = 0.03 + 0.5 * threshold.square()
    return ((blurred / threshold - 1) * (0.5 + 3 * steepness) + 0.5).clamp_(0, 1)


def _crop_margin(ink: Tensor, uniform: Tensor) -> Tensor:
    """Stretch the foreground's bounding box, with a random margin, over the whole frame."""
    is_foreground = ink[:, 0] > 0.5
    center_x, half_width = _measure_extent(is_foreground.any(1))
    center_y, half_height = _measure_extent(is_foreground.any(2))
    # From independent scales for the two axes to a preserved aspect ratio.
    aspect_weight = (2 * uniform[:, 0] - 1).clamp_min(0)
    longer = half_width.maximum(half_height)
    scale_x, scale_y = (
        half_size.lerp(longer, aspect_weight) * (1 + _MAX_MARGIN * margin.square())
        for half_size, margin in zip((half_width, half_height), uniform[:, 1:].T, strict=True)
    )
    zeros = torch.zeros_like(scale_x)
    matrices = torch.stack([scale_x, zeros, center_x, zeros, scale_y, center_y], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, list(ink.shape), align_corners=False)
    return functional.grid_sample(ink, grid, align_corners=False)


def _measure_extent(is_occupied: Tensor) -> tuple[Tensor, Tensor]:
    """Return the center and half the length of each row's occupied range, in [-1, 1] units."""
    length, is_occupied = is_occupied.shape[1], is_occupied.float()
    start, stop = is_occupied.argmax(1), length - is_occupied.flip(1).argmax(1)
    return (start + stop) / length - 1, (stop - start) / length
