"""Statistics of an image's style, as opposed to its content."""

from collections.abc import Sequence

import torch
from torch import Tensor

from polydomain.models.layers import signed_root


def compute_layer_style(activations: Tensor) -> Tensor:
    """Return each channel's mean and standard deviation over a feature map or over tokens."""
    if activations.ndim == 4:
        activations = activations.permute(0, 2, 3, 1).flatten(1, 2)
    values = activations.float()
    mean = values.mean(1)
    std = (values.square().mean(1) - mean.square()).clamp_min(0).sqrt()
    return signed_root(torch.cat([mean, std], dim=1))


def compute_stage_styles(stage_outputs: Sequence[Tensor]) -> Tensor:
    return torch.cat([compute_layer_style(output) for output in stage_outputs], dim=1)


def compute_pixel_style(images: Tensor) -> Tensor:
    """Return 18 statistics of exposure, color, sharpness and background.

    They replace layer statistics where no layer is pretrained: layers trained on the source alone
    respond to its classes more than to style.
    """
    red, green, blue = images.contiguous().unbind(1)
    gray = (red + green + blue) / 3
    contrast = _log(_std(gray))
    saturation = red.maximum(green).maximum(blue) - red.minimum(green).minimum(blue)
    style = [4 * _mean(gray), contrast, _log(_mean(saturation))]
    for chroma in (red - green, blue - green):
        style += [8 * _mean(chroma), _log(_std(chroma))]

    vertical, horizontal = gray.diff(dim=1), gray.diff(dim=2)
    style.append(2 * (_mean(vertical.abs() < 0.005) + _mean(horizontal.abs() < 0.005)))
    # Each further difference keeps fine_energy detail, so the ratios trace the spectrum's slope.
    coarse_energy = contrast
    for _ in range(4):
        fine_energy = _log(((_mean(vertical.square()) + _mean(horizontal.square())) / 2).sqrt())
        style.append(3 * (fine_energy - coarse_energy))
        coarse_energy, vertical, horizontal = (
            fine_energy,
            vertical.diff(dim=1),
            horizontal.diff(dim=2),
        )

    style += [4 * gray.amin((1, 2)), 4 * gray.amax((1, 2))]
    style += [4 * _mean(gray < 0.021), 4 * _mean(gray > 0.979)]
    border_width = max(1, min(gray.shape[1:]) // 10)
    strips = [
        gray[:, :border_width],
        gray[:, -border_width:],
        gray[:, :, :border_width].mT,
        gray[:, :, -border_width:].mT,
    ]
    border = torch.cat([strip.flatten(1) for strip in strips], dim=1)[:, None]
    return torch.stack([*style, 4 * _mean(border), _log(_std(border))], dim=1)


def _mean(planes: Tensor) -> Tensor:
    return planes.float().mean((1, 2))


def _std(planes: Tensor) -> Tensor:
    return _mean((planes - _mean(planes)[:, None, None]).square()).sqrt()


def _log(values: Tensor) -> Tensor:
    return (values + 0.002).log()
