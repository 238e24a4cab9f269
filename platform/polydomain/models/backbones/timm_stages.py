"""Split timm's models into a stem and four stages."""

import math
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

import timm
import torch
from timm.layers import resample_abs_pos_embed
from timm.models import ConvNeXt, ResNet, VisionTransformer
from torch import Tensor, nn

from polydomain.errors import PolydomainError
from polydomain.image_size import ImageSize, format_size, round_up_size, to_shape
from polydomain.models.backbones.backbone import Backbone
from polydomain.models.backbones.hub import describe_error
from polydomain.models.backbones.necks import build_neck
from polydomain.models.backbones.timm_tracing import trace_stages
from polydomain.models.layers import Normalize, PowerNormalize


def check_timm_name(name: str, other_names: Sequence[str] = ()) -> None:
    pretrained_names = timm.list_pretrained()
    if name not in pretrained_names and ("." in name or not timm.is_model(name)):
        matches = get_close_matches(name, [*other_names, *pretrained_names], n=1)
        hint = f" Did you mean {matches[0]}?" if matches else ""
        raise PolydomainError(f"model.backbone: there is no backbone {name!r}.{hint}")


def get_native_size(name: str) -> int:
    config = timm.models.get_pretrained_cfg(name)
    return config.input_size[-1] if config else 224


def round_up_to_patches(name: str, image_size: ImageSize) -> ImageSize:
    """A patch embedding drops the right and bottom edge unless its stride divides the size."""
    with torch.device("meta"):
        model = timm.create_model(name, pretrained=False, num_classes=0)
    patch_size = getattr(getattr(model, "patch_embed", None), "patch_size", 1)
    patch_size = patch_size if isinstance(patch_size, int) else patch_size[0]
    return round_up_size(image_size, patch_size)


def download_timm_weights(name: str) -> str:
    """Return their repository. timm chooses among its files only while it builds the model."""
    _create_model(name, get_native_size(name), download=True)
    return _get_repository(name)


def _get_repository(name: str) -> str:
    config = timm.models.get_pretrained_cfg(name)
    return str((config and (config.hf_hub_id or config.url)) or name)


def build_timm_backbone(
    name: str, image_size: ImageSize, *, download: bool, trace: bool
) -> Backbone:
    stages, feature_dim, is_traced = build_timm_stages(
        name, image_size, download=download, trace=trace
    )
    stages[-1] = nn.Sequential(stages[-1], PowerNormalize())
    return Backbone(stages, build_neck(feature_dim, 256), 256, is_traced, feature_dim)


def build_timm_stages(
    name: str, image_size: ImageSize, *, download: bool, trace: bool = True
) -> tuple[list[nn.Module], int, bool]:
    """Return the stages, their output's dimension, and whether they were traced.

    ResNets, ConvNeXts and plain vision transformers have a fixed split, which stored keys rely on.
    """
    model = _create_model(name, image_size, download)
    groups: list[list[Any]]
    traced_groups = None
    if type(model) is ResNet:
        groups = [[model.conv1, model.bn1, model.act1, model.maxpool]]
        groups += [[model.layer1], [model.layer2], [model.layer3]]
        groups += [[model.layer4, model.global_pool]]
    elif type(model) is ConvNeXt:
        groups = [[model.stem], *([stage] for stage in model.stages)]
        groups[-1] += [model.norm_pre, model.head]
    elif type(model) is VisionTransformer and len(model.blocks) >= 6:
        groups = split_vision_transformer(model)
    else:
        traced_groups = trace_stages(model, to_shape(image_size)) if trace else None
        groups = traced_groups or [[model]]
    groups[0].insert(0, build_normalize(model))
    stages: list[nn.Module] = [nn.Sequential(*group) for group in groups]
    try:
        with torch.no_grad():
            output = nn.Sequential(*stages).eval()(torch.zeros(1, 3, *to_shape(image_size)))
    except (RuntimeError, AssertionError) as error:
        raise _build_size_error(name, image_size, error) from error
    return stages, output.shape[1], traced_groups is not None


def build_normalize(model: Any) -> Normalize:
    return Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


def resample_square_positions(model: Any, image_size: ImageSize) -> None:
    """timm resamples a pretrained position embedding only if the token count changes, so it misses
    a rectangle with the area of the native square."""
    height, width = to_shape(image_size)
    if height == width or height * width != math.prod(model.pretrained_cfg["input_size"][1:]):
        return
    positions = getattr(model, "pos_embed", None)
    grid_size = getattr(getattr(model, "patch_embed", None), "grid_size", None)
    if grid_size and isinstance(positions, Tensor) and positions.ndim == 3:
        prefix_count = positions.shape[1] - math.prod(grid_size)
        positions.data = resample_abs_pos_embed(
            positions.data, grid_size, num_prefix_tokens=prefix_count
        )


def split_vision_transformer(model: Any) -> list[list[nn.Module]]:
    """Return the layers of five stages. Style shows in the first half of the blocks."""
    blocks, stage_depth = list(model.blocks), len(model.blocks) // 6
    model.blocks = nn.Sequential()
    return [
        [_TokenEmbedding(model)],
        *(blocks[i * stage_depth : (i + 1) * stage_depth] for i in range(3)),
        [*blocks[3 * stage_depth :], _TokenPool(model)],
    ]


def _create_model(name: str, image_size: ImageSize, download: bool) -> Any:
    check_timm_name(name)
    config = timm.models.get_pretrained_cfg(name)
    resizable = config and config.fixed_input_size
    size: dict[str, Any] = {"img_size": image_size} if resizable else {}
    try:
        model = timm.create_model(name, pretrained=download, num_classes=0, **size)
    except Exception as error:  # The hub's client raises many unrelated types.
        if not download:
            raise _build_size_error(name, image_size, error) from error
        raise PolydomainError(
            f"Cannot get the weights of {_get_repository(name)} from huggingface.co or its cache "
            f"(HF_HOME): {describe_error(error)} Set model.backbone=small to train without them."
        ) from error
    if download and resizable:
        resample_square_positions(model, image_size)
    return model


def _build_size_error(name: str, image_size: ImageSize, error: Exception) -> PolydomainError:
    return PolydomainError(
        f"{name} cannot take {format_size(image_size)} images: {describe_error(error)}"
    )


class _TokenEmbedding(nn.Module):
    """A vision transformer's layers before its blocks."""

    STORED_NAMES = {"model": "model"}

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.norm_pre(self.model._pos_embed(self.model.patch_embed(images)))


class _TokenPool(nn.Module):
    """A vision transformer's layers after its blocks, which this removes from `model`."""

    STORED_NAMES = {"norm": "norm", "attention": "attention", "final_norm": "final_norm"}

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.norm, self.attention, self.final_norm = model.norm, model.attn_pool, model.fc_norm
        self.pool_type, self.prefix_count = model.global_pool, model.num_prefix_tokens
        model.norm = model.attn_pool = model.fc_norm = None

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.norm(tokens)
        if self.attention is not None:
            return self.final_norm(self.attention(tokens))
        pool = timm.models.vision_transformer.global_pool_nlc
        return self.final_norm(pool(tokens, self.pool_type, self.prefix_count))
