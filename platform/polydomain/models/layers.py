"""Small layers that several backbones use."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


def to_float_images(pixels: Tensor) -> Tensor:
    """Convert uint8 (n, h, w, 3) to floats in [0, 1] of shape (n, 3, h, w), channels-last."""
    return pixels.permute(0, 3, 1, 2).float().div_(255)


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False
        ),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class MaxPoolRelu(nn.Module):
    """A 2 x 2 max-pool, then a ReLU."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        if (
            feature_maps.requires_grad
            and feature_maps.is_cpu
            and feature_maps.shape[2] % 2 == feature_maps.shape[3] % 2 == 0
        ):
            from polydomain.models.pooling_kernels import FusedPool  # Serving needs no Numba.

            return FusedPool.apply(feature_maps)
        return functional.max_pool2d(feature_maps, 2).relu_()


class Standardize(nn.Module):
    """Standardizes each image to zero mean and about unit variance."""

    def forward(self, images: Tensor) -> Tensor:
        centered = images - images.mean((1, 2, 3), keepdim=True)
        std = centered.square().mean((1, 2, 3), keepdim=True).sqrt()
        return centered / (std + 0.02)


class Normalize(nn.Module):
    STORED_NAMES = {"mean": "mean", "std": "deviation"}
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        # Whole pixel rows at a time: three channels are too few for vector instructions.
        pixels = images.permute(0, 2, 3, 1)
        mean, std = (v.flatten().repeat(pixels.shape[2]) for v in (self.mean, self.std))
        return (pixels.flatten(2) - mean).div_(std).view(pixels.shape).permute(0, 3, 1, 2)


class Grayscale(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        red, green, blue = images.permute(0, 2, 3, 1).unbind(3)
        gray = (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
        return gray.unsqueeze(3).permute(0, 3, 1, 2)


class GridPool(nn.Module):
    """Average-pools a feature map of any size to `grid_size` x `grid_size`, and flattens it."""

    def __init__(self, grid_size: int) -> None:
        super().__init__()
        self.grid_size = grid_size

    def forward(self, feature_maps: Tensor) -> Tensor:
        if feature_maps.shape[2:] != (self.grid_size, self.grid_size):
            feature_maps = functional.adaptive_avg_pool2d(feature_maps, self.grid_size)
        return feature_maps.permute(0, 2, 3, 1).flatten(1)


def signed_root(values: Tensor) -> Tensor:
    return values * (values.abs() + 1e-3).rsqrt()


class PowerNormalize(nn.Module):
    """Signed square root and L2 normalization, so that no channel dominates the features."""

    def forward(self, features: Tensor) -> Tensor:
        return functional.normalize(signed_root(features.float())) * features.shape[1] ** 0.5


class L2Normalize(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return functional.normalize(features.float())


class Center(nn.Module):
    """Subtracts the mean source feature, which pretraining sets before its first step."""

    STORED_NAMES = {"mean": "mean"}
    mean: Tensor

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_dim))

    def fit_statistics(self, features: Tensor) -> None:
        self.mean.copy_(features.mean(0))

    def forward(self, features: Tensor) -> Tensor:
        return features - self.mean
