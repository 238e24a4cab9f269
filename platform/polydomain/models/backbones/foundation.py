"""Foundation backbones: one or more towers that run side by side.

Between stages, one tensor holds each tower's tokens in turn. A wide token takes several rows.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import timm
import torch
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor, nn
from torch.nn import functional

from polydomain.image_size import ImageSize, round_up_size, to_shape
from polydomain.models.backbones.backbone import Backbone
from polydomain.models.backbones.necks import build_neck
from polydomain.models.backbones.timm_stages import (
    build_normalize,
    resample_square_positions,
    split_vision_transformer,
)
from polydomain.models.backbones.towers import Tower
from polydomain.models.layers import L2Normalize
from polydomain.models.style import compute_stage_styles

type _TokenShapes = Sequence[tuple[int, int]]
"""Each tower's token count and token dimension."""


def build_foundation_backbone(
    towers: Sequence[Tower], image_size: ImageSize, *, pretrained: bool, download: bool
) -> Backbone:
    """With `pretrained` but not `download`, the weights are zero until the caller loads them."""
    token_shapes, tower_stages = [], []
    for tower in towers:
        tower_size = round_up_size(image_size, tower.patch_size)
        model = _create_model(tower, tower_size, pretrained, download)
        token_count = model.patch_embed.num_patches + model.num_prefix_tokens
        token_shapes.append((token_count, model.embed_dim))
        groups = split_vision_transformer(model)
        groups[0] = [_Resize(tower_size), build_normalize(model), *groups[0]]
        groups[-1].append(L2Normalize())
        tower_stages.append([nn.Sequential(*group) for group in groups])
    stages: list[nn.Module] = [
        _ParallelStage(layers, token_shapes if index else None)
        for index, layers in enumerate(zip(*tower_stages, strict=True))
    ]
    feature_dim = sum(tower.feature_dim for tower in towers)
    return Backbone(
        stages,
        build_neck(feature_dim, 256),
        256,
        output_dim=feature_dim,
        compute_style=partial(_compute_style, token_shapes),
    )


def _compute_style(token_shapes: _TokenShapes, stage_outputs: Sequence[Tensor]) -> Tensor:
    """Use the last tower alone: SigLIP's early layers split domains by content more often."""
    return compute_stage_styles([_unpack(output, token_shapes)[-1] for output in stage_outputs])


def _pack(outputs: Sequence[Tensor]) -> Tensor:
    """Tokens keep three dimensions: the pipeline stores a flat output as a feature vector."""
    packed = torch.cat([output.flatten(1) for output in outputs], dim=1)
    if outputs[0].ndim == 2:
        return packed
    return packed.unflatten(1, (-1, math.gcd(*(output.shape[2] for output in outputs))))


def _unpack(packed: Tensor, token_shapes: _TokenShapes) -> list[Tensor]:
    parts = packed.flatten(1).split([math.prod(shape) for shape in token_shapes], dim=1)
    return [part.unflatten(1, shape) for part, shape in zip(parts, token_shapes, strict=True)]


def _create_model(tower: Tower, image_size: ImageSize, pretrained: bool, download: bool) -> Any:
    create_model = partial(timm.create_model, tower.timm_name, num_classes=0, img_size=image_size)
    if not pretrained:
        return create_model()
    with torch.device("meta"):  # Random initialization takes seconds.
        model: Any = create_model(weight_init="skip")
    if download:
        # The filter resamples the position embedding to `image_size`.
        tensors = checkpoint_filter_fn(tower.read_tensors(tower.key_prefix), model)
    else:
        tensors = {key: torch.zeros(value.shape) for key, value in model.state_dict().items()}
    model.load_state_dict(tensors, assign=True)
    resample_square_positions(model, image_size)
    return model


class _ParallelStage(nn.Module):
    """The same stage of every tower. Without `input_shapes`, each tower gets the whole input."""

    STORED_NAMES = {"towers": "towers"}

    def __init__(self, towers: Sequence[nn.Module], input_shapes: _TokenShapes | None) -> None:
        super().__init__()
        self.towers, self.input_shapes = nn.ModuleList(towers), input_shapes

    def forward(self, inputs: Tensor) -> Tensor:
        shapes = self.input_shapes
        parts = _unpack(inputs, shapes) if shapes else [inputs] * len(self.towers)
        outputs = [tower(part) for tower, part in zip(self.towers, parts, strict=True)]
        return _pack(outputs)


class _Resize(nn.Module):
    def __init__(self, image_size: ImageSize) -> None:
        super().__init__()
        self.image_shape = to_shape(image_size)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] == self.image_shape:
            return images
        return functional.interpolate(images, self.image_shape, mode="bilinear")
