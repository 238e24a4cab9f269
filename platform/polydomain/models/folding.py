"""Fold BatchNorm layers with fixed statistics into the convolutions before them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

# These call their children in the order in which they list them.
_SEQUENTIAL_TYPE_NAMES = ("Sequential", "BasicBlock", "Bottleneck")


def _find_foldable_pairs(module: nn.Module) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    return [
        (layer, next_layer)
        for parent in module.modules()
        if type(parent).__name__ in _SEQUENTIAL_TYPE_NAMES
        for layer, next_layer in pairwise(parent.children())
        if type(layer) is nn.Conv2d and layer.bias is None
        if type(next_layer) is nn.BatchNorm2d
        and next_layer.affine
        and next_layer.track_running_stats
    ]


def _fold_parameters(convolution: nn.Conv2d, norm: Any) -> tuple[Tensor, Tensor]:
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return convolution.weight * scale.view(-1, 1, 1, 1), norm.bias - norm.running_mean * scale


def _list_bf16_layers(module: nn.Module) -> list[nn.Module]:
    """Autocast would convert their weights for every batch."""
    return [
        layer
        for name, layer in module.named_modules()
        if type(layer) in (nn.Conv2d, nn.Linear) and not name.endswith("classifier")
    ]


@torch.no_grad()
def copy_for_inference[Layers: nn.Module](module: Layers, *, bf16: bool) -> Layers:
    """Return a faster copy of `module`, which can be neither trained nor saved."""
    # The conversion to bf16 makes a copy, so until then these can share the original's memory.
    aliases = {
        id(parameter): nn.Parameter(parameter.detach())
        for layer in (_list_bf16_layers(module) if bf16 else ())
        for parameter in layer.parameters()
    }
    module = copy.deepcopy(module, aliases).eval()
    for convolution, norm in _find_foldable_pairs(module):
        convolution.weight, convolution.bias = map(
            nn.Parameter, _fold_parameters(convolution, norm)
        )
        norm.forward = nn.Identity().forward  # type: ignore[method-assign]
    for layer in _list_bf16_layers(module) if bf16 else ():
        layer.bfloat16()
    return module.requires_grad_(False)


@contextmanager
def fold_batch_norms(module: nn.Module) -> Iterator[None]:
    """Within the block, compute the same outputs and gradients in fewer memory passes."""
    pairs: list[Any] = _find_foldable_pairs(module)
    for convolution, norm in pairs:
        convolution.forward = partial(_convolve, convolution, norm)
        norm.forward = partial(_normalize, norm)
    try:
        yield
    finally:
        for convolution, norm in pairs:
            del convolution.forward, norm.forward


def _convolve(convolution: nn.Conv2d, norm: nn.BatchNorm2d, feature_maps: Tensor) -> Tensor:
    weights = (convolution.weight, None) if norm.training else _fold_parameters(convolution, norm)
    return convolution._conv_forward(feature_maps, *weights)


def _normalize(norm: nn.BatchNorm2d, feature_maps: Tensor) -> Tensor:
    return nn.BatchNorm2d.forward(norm, feature_maps) if norm.training else feature_maps
