"""Look up a backbone of any family by name. timm takes a second to import, so it is lazy here."""

from polydomain.image_size import ImageSize
from polydomain.models.backbones.backbone import Backbone
from polydomain.models.backbones.built_in import BUILT_IN
from polydomain.models.backbones.towers import FOUNDATION_TOWERS


def validate_backbone_name(name: str) -> None:
    non_timm_names = ["auto", *BUILT_IN, *FOUNDATION_TOWERS]
    if name not in non_timm_names:
        from polydomain.models.backbones.timm_stages import check_timm_name

        check_timm_name(name, non_timm_names)


def download_backbone(name: str) -> list[str]:
    """Cache a pretrained backbone's files, and return their repositories."""
    if name not in FOUNDATION_TOWERS:
        from polydomain.models.backbones.timm_stages import download_timm_weights

        return [download_timm_weights(name)]
    files = [file for tower in FOUNDATION_TOWERS[name] for file in tower.list_files()]
    for file in files:
        file.fetch()
    return [file.repository for file in files]


def build_backbone(
    name: str, image_size: ImageSize, *, download: bool, trace: bool, pretrained: bool = False
) -> Backbone:
    """`pretrained` without `download` means that the caller loads the weights."""
    if name in BUILT_IN:
        return BUILT_IN[name]()
    if name in FOUNDATION_TOWERS:
        from polydomain.models.backbones.foundation import build_foundation_backbone

        return build_foundation_backbone(
            FOUNDATION_TOWERS[name], image_size, pretrained=pretrained, download=download
        )
    from polydomain.models.backbones.timm_stages import build_timm_backbone

    return build_timm_backbone(name, image_size, download=download, trace=trace)
