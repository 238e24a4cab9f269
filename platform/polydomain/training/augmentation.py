"""Batched random augmentations that keep text readable. Parameters are drawn in advance."""

import torch
from torch import Tensor
from torch.nn import functional

from polydomain.config.schema import Augment
from polydomain.training.line_art import restyle_line_art

_PARAMS_PER_IMAGE = 18
_WARP_LIMITS = torch.tensor([0.2, 0.25, 0.12, 0.12, 0.2, 0.12, 0.12])


def draw_params(image_count: int, generator: torch.Generator) -> Tensor:
    """Return one row per image, uniform in [-1, 1], with warp columns scaled to their limits."""
    params = torch.rand(image_count, _PARAMS_PER_IMAGE, generator=generator) * 2 - 1
    params[:, : len(_WARP_LIMITS)] *= _WARP_LIMITS
    return params


def augment_images(images: Tensor, params: Tensor, settings: Augment) -> Tensor:
    if settings.mirror:
        images = torch.where(params[:, 8, None, None, None] > 0, images.flip(3), images)
    if not settings.strength:
        return images
    with torch.autocast(images.device.type, enabled=False):
        images = _warp_images(images, params[:, :7] * settings.strength)
        uniform = (params[:, 9:] + 1) / 2
        if settings.line_art:
            images = restyle_line_art(images, uniform[:, 8] < settings.line_art, uniform[:, 3:8])
        gamma = (0.5 * settings.strength * params[:, 7]).exp().view(-1, 1, 1, 1)
        images = images.clamp_min_(1e-4).log_().mul_(gamma).exp_()
        if settings.recolor:
            images = _recolor_images(images, uniform, settings.recolor)
    return images.contiguous(memory_format=torch.channels_last)


def _warp_images(images: Tensor, params: Tensor) -> Tensor:
    angle, log_zoom, log_scale_x, log_scale_y, shear, shift_x, shift_y = params.unbind(1)
    scale_x, scale_y = (log_zoom + log_scale_x).exp(), (log_zoom + log_scale_y).exp()
    # The grid's units are half the width and half the height, in which a rotation would shear.
    aspect_ratio = images.shape[3] / images.shape[2]
    entries = [scale_x * angle.cos(), (shear - scale_y * angle.sin()) / aspect_ratio, shift_x]
    entries += [scale_x * angle.sin() * aspect_ratio, scale_y * angle.cos(), shift_y]
    matrices = torch.stack(entries, dim=1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _recolor_images(images: Tensor, uniform: Tensor, probability: float) -> Tensor:
    is_inverted = (uniform[:, 1:2] < 0.7) ^ (uniform[:, 2:5] < 0.15)
    gains = (0.3 + 0.7 * uniform[:, 5:8]) * torch.where(is_inverted, -1, 1)
    gains = torch.where(uniform[:, :1] < probability, gains, 1)
    return images.sub_(0.5).mul_(gains[:, :, None, None]).add_(0.5)
