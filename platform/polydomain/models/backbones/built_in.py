"""Small convolutional backbones, which start from random weights."""

from collections.abc import Callable

from torch import nn

from polydomain.models.backbones.backbone import Backbone
from polydomain.models.backbones.necks import build_neck
from polydomain.models.layers import Grayscale, GridPool, MaxPoolRelu, Standardize, build_conv_block


def _build_dense_block(in_features: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(in_features, out_features), nn.LayerNorm(out_features), nn.GELU()
    )


def _build_small() -> Backbone:
    stages: list[nn.Module] = [
        nn.Sequential(Standardize(), build_conv_block(3, 32, kernel_size=5, stride=2)),
        nn.Sequential(build_conv_block(32, 64)[:-1], MaxPoolRelu()),
        build_conv_block(64, 96),
        nn.Sequential(
            build_conv_block(96, 128, stride=2), GridPool(4), _build_dense_block(128 * 16, 256)
        ),
    ]
    return Backbone(stages, build_neck(256, 128), 128)


def _build_lenet() -> Backbone:
    stages: list[nn.Module] = [
        nn.Sequential(Grayscale(), nn.Conv2d(1, 20, 5), MaxPoolRelu()),
        nn.Sequential(nn.Conv2d(20, 50, 5), MaxPoolRelu(), GridPool(4)),
    ]
    return Backbone(stages, nn.Sequential(nn.Linear(800, 500), nn.ReLU()), 500)


def _build_vgg_m() -> Backbone:
    """BatchNorm replaces local response normalization, since the weights start random."""
    stages: list[nn.Module] = [
        nn.Sequential(Standardize(), build_conv_block(3, 96, 7, stride=2), nn.MaxPool2d(3, 2, 1)),
        nn.Sequential(build_conv_block(96, 256, 5, stride=2), nn.MaxPool2d(3, 2, 1)),
        build_conv_block(256, 512),
        nn.Sequential(GridPool(3), _build_dense_block(512 * 9, 512), _build_dense_block(512, 512)),
    ]
    return Backbone(stages, build_neck(512, 128), 128)


BUILT_IN: dict[str, Callable[[], Backbone]] = {
    "small": _build_small,
    "lenet": _build_lenet,
    "vgg-m": _build_vgg_m,
}
