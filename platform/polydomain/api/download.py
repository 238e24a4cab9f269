"""`polydomain download`"""

from typing import Any

from polydomain.config.loading import ConfigLike, load_config
from polydomain.driver.auto_config import choose_backbone, uses_pretrained_weights
from polydomain.driver.ingestion import make_locations_absolute, scan_all_locations
from polydomain.events import EventCallback, Progress, ignore_event
from polydomain.models.backbones.registry import download_backbone, validate_backbone_name
from polydomain.tuning.search_space import plan_variants, validate_dimensions

_PHOTO_SIDE = 1024


def download(
    *config: ConfigLike, on_event: EventCallback = ignore_event, **sections: Any
) -> list[str]:
    """Cache the pretrained weights that a job with this config may need, so that it runs without a
    network, and return their repositories. `model.backbone=auto` assumes photos unless the config
    names data."""
    settings = make_locations_absolute(load_config(*config, **sections))
    variants = plan_variants(validate_dimensions(settings)) if settings.tune.search else []
    configs = [settings, *(load_config(settings, variant) for variant in variants)]
    for variant_config in configs:
        validate_backbone_name(variant_config.model.backbone)
    longer_side = _PHOTO_SIDE
    if settings.data.source and any(c.model.backbone == "auto" for c in configs):
        longer_side = scan_all_locations(settings).measure_median_longer_side()
    choices = [(c, choose_backbone(c, longer_side)) for c in configs]
    backbones = sorted({name for c, name in choices if uses_pretrained_weights(c, name)})
    repositories: list[str] = []
    for index, backbone in enumerate(backbones):
        repositories += download_backbone(backbone)
        on_event(Progress("download", index + 1, len(backbones)))
    return list(dict.fromkeys(repositories))
