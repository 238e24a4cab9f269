"""Resolve each `auto` from the data and the machine."""

import math
import sys

from polydomain.config.format_rules import CURRENT_RULES, FormatRules
from polydomain.config.resolved import MIN_BATCH_PER_WORKER, ResolvedConfig
from polydomain.config.schema import Config
from polydomain.errors import PolydomainError
from polydomain.image_size import is_sized_in_bytes, round_up_size, to_shape
from polydomain.models.backbones.built_in import BUILT_IN
from polydomain.models.backbones.towers import FOUNDATION_TOWERS
from polydomain.models.manifest import Architecture

PHOTO_BACKBONE = "siglip2+dinov2"
_CONVOLUTIONAL_PHOTO_BACKBONE = "convnext_tiny.fb_in22k"
_MAX_SMALL_IMAGE_SIZE = 64
_BATCH_SIZE, _BATCH_SIZE_PER_WORKER = 128, 16
_MIN_BATCH_SIZE = 2
_REFERENCE_PIXEL_COUNT = 224**2
"""Of the images for which the default batch sizes fit in memory."""
_LORA_RANK = 8
_PATCH_BATCH_SIZE, _PATCH_BATCH_SIZE_PER_WORKER, _PATCH_MIN_SUPPORT = 32, 8, 16
_PATCH_PRETRAINING: dict[str, object] = {"steps": 400, "learning_rate": 4e-3}
_ALL_STAGES, _ALL_BUT_LAST_STAGE = -1, -2


def choose_backbone(config: Config, longer_side: int, rules: FormatRules = CURRENT_RULES) -> str:
    model = config.model
    if model.backbone != "auto":
        return model.backbone
    resolution = longer_side
    if model.image_size != "auto":
        resolution = min(longer_side, max(to_shape(model.image_size)))
    if resolution <= _MAX_SMALL_IMAGE_SIZE and not config.data.is_zero_shot:
        return "small"
    is_foundation = model.pretrained and rules.has_foundation_default
    return PHOTO_BACKBONE if is_foundation else _CONVOLUTIONAL_PHOTO_BACKBONE


def uses_pretrained_weights(config: Config, backbone: str) -> bool:
    return config.model.pretrained and backbone not in BUILT_IN


def choose_architecture(
    config: Config, longer_side: int, *, gpu: bool, adapts: bool, rules: FormatRules = CURRENT_RULES
) -> Architecture:
    """`longer_side` is the images' median, in pixels."""
    model = config.model
    backbone = choose_backbone(config, longer_side, rules)
    image_size = model.image_size
    if image_size == "auto":
        image_size = _choose_image_size(backbone, longer_side)
    if backbone in FOUNDATION_TOWERS:
        image_size = round_up_size(image_size, FOUNDATION_TOWERS[backbone][0].patch_size)
    elif rules.splits_timm_models and backbone not in BUILT_IN:
        from polydomain.models.backbones.timm_stages import round_up_to_patches

        image_size = round_up_to_patches(backbone, image_size)
    pretrained = uses_pretrained_weights(config, backbone)
    if model.finetune == "auto":
        frozen = pretrained and (rules.freezes_on_gpu or not gpu)
    else:
        frozen = model.finetune in ("frozen", "lora")
    is_lora = model.finetune == "lora"
    if is_lora and backbone in BUILT_IN:
        raise PolydomainError(
            f"model.finetune=lora needs pretrained weights, and the backbone {backbone} has none. "
            f"Set model.backbone={PHOTO_BACKBONE}, or remove model.finetune."
        )
    if model.branch_point != "auto":
        branch_point = model.branch_point
    elif is_lora:
        branch_point = _ALL_BUT_LAST_STAGE
    elif frozen or not adapts:
        branch_point = _ALL_STAGES
    else:
        branch_point = _ALL_BUT_LAST_STAGE if pretrained else 0
    return Architecture(
        backbone=backbone,
        image_size=image_size,
        pretrained=pretrained,
        frozen=frozen,
        branch_point=branch_point,
        embedding=config.discovery.embedding,
        traces_stages=rules.splits_timm_models,
        lora_rank=_LORA_RANK if is_lora else 0,
        has_linear_head=pretrained and frozen and rules.has_linear_heads,
        has_patch_head=False,
    )


def resolve_config(
    config: Config,
    architecture: Architecture,
    image_count: int,
    labelled_count: int,
    min_workers: int,
    *,
    scales_max_size: bool = True,
) -> ResolvedConfig:
    """The default batch size follows `min_workers`, so that it fits any size of an elastic job."""
    trains_backbone = not architecture.frozen or architecture.lora_rank > 0
    finetunes_photos = architecture.pretrained and trains_backbone
    batch_size = _BATCH_SIZE // 2 if finetunes_photos else _BATCH_SIZE
    # The pixel count does not matter to a head that trains on feature vectors.
    has_spatial_inputs = trains_backbone or config.model.branch_point != "auto"
    max_batch_size = sys.maxsize
    if has_spatial_inputs and is_sized_in_bytes(architecture.image_size):
        max_batch_size = _compute_max_batch_size(architecture, batch_size, min_workers)
    batch_size = min(max(batch_size, _BATCH_SIZE_PER_WORKER * min_workers), max_batch_size)
    if not trains_backbone:
        steps = max(400, 5 * labelled_count // _BATCH_SIZE)
    else:
        three_epoch_steps = 3 * labelled_count // min(_BATCH_SIZE, max_batch_size)
        steps = max(round(50 * labelled_count ** (1 / 3)), three_epoch_steps)
    max_points = config.discovery.max_points if scales_max_size else image_count
    defaults: dict[str, dict[str, object]] = {
        "model": {
            "backbone": architecture.backbone,
            "finetune": "frozen" if architecture.frozen else "full",
        },
        "pretrain": {
            "steps": steps,
            "batch_size": batch_size,
            "learning_rate": 1e-3 if architecture.pretrained else 3e-3,
        },
        "adapt": {"batch_size": batch_size},
        "discovery": compute_discovery_thresholds(
            image_count, image_count - labelled_count, max_points
        ),
    }
    values = config.model_dump()
    if architecture.has_patch_head:
        batch_size = max(_PATCH_BATCH_SIZE, _PATCH_BATCH_SIZE_PER_WORKER * min_workers)
        defaults["model"] = {"head": "patch"}
        defaults["pretrain"] = _PATCH_PRETRAINING | {"batch_size": batch_size}
        defaults["adapt"] = {"batch_size": batch_size}
        defaults["discovery"]["min_support"] = _PATCH_MIN_SUPPORT
    values["model"]["image_size"] = architecture.image_size
    for section, section_defaults in defaults.items():
        values[section] |= {
            k: v for k, v in section_defaults.items() if values[section][k] == "auto"
        }
    return ResolvedConfig.model_validate(values)


def compute_discovery_thresholds(
    image_count: int, unlabelled_count: int, max_points: int
) -> dict[str, object]:
    """The sizes follow the target, so that a large source cannot hide a small domain."""
    target_count = unlabelled_count or image_count
    # M limits stored points, and past `max_points` the stream keeps as few as half that many.
    stored_count = image_count if image_count <= max_points else max_points // 2
    max_size = max(target_count // 20, image_count // 100) * stored_count // image_count
    return {
        "max_distance": 1.2,  # The projection gives the data a mean radius of 1.
        "max_size": max(32, max_size),
        "min_support": min(1000, max(64, target_count // 50)),
    }


def validate_batch_sizes(config: ResolvedConfig) -> None:
    """Refuse a `runtime.workers` that the batches cannot supply."""
    workers = config.runtime.workers
    min_workers = 1 if workers == "auto" else workers if isinstance(workers, int) else workers[0]
    if min_workers > config.max_workers:
        section = min(("pretrain", "adapt"), key=lambda name: getattr(config, name).batch_size)
        raise PolydomainError(
            f"{section}.batch_size must be at least {MIN_BATCH_PER_WORKER} for each of "
            f"{min_workers} workers. Raise it from {getattr(config, section).batch_size}, "
            f"or set runtime.workers to at most {config.max_workers}."
        )


def _compute_max_batch_size(architecture: Architecture, batch_size: int, worker_count: int) -> int:
    """Give each worker at most the pixels of `batch_size` images of the reference size."""
    pixel_budget = worker_count * batch_size * _REFERENCE_PIXEL_COUNT
    min_size = _MIN_BATCH_SIZE if worker_count == 1 else MIN_BATCH_PER_WORKER * worker_count
    return max(min_size, pixel_budget // math.prod(architecture.image_shape))


def _choose_image_size(backbone: str, longer_side: int) -> int:
    if backbone == "small":
        return 28 if longer_side <= 32 else min(_MAX_SMALL_IMAGE_SIZE, longer_side // 8 * 8)
    if backbone in BUILT_IN:
        return {"lenet": 28, "vgg-m": 107}[backbone]
    if backbone in FOUNDATION_TOWERS:
        return 160 if longer_side <= 160 else 224
    from polydomain.models.backbones.timm_stages import get_native_size

    # Time grows with the square of the size, so small images are enlarged only to 128 px.
    return min(224, get_native_size(backbone), max(128, longer_side // 32 * 32))
