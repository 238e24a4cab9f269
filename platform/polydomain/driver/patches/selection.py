"""Choose between the heads, and size the patch head's input."""

from polydomain.config.schema import Config
from polydomain.data.catalog import measure_longer_side_quantile
from polydomain.data.preprocessor import Preprocessor
from polydomain.driver.ingestion import Catalogs
from polydomain.errors import PolydomainError
from polydomain.events import EventCallback
from polydomain.image_size import round_up_size, to_shape
from polydomain.models.manifest import Architecture

_MIN_SIDE, _MIN_AUTO_SIDE, _MAX_AUTO_SIDE = 96, 256, 1024
_SIDE_QUANTILE, _SIDE_MULTIPLE = 0.9, 32


def choose_patch_architecture(
    config: Config, catalogs: Catalogs, pooled: Architecture, emit: EventCallback
) -> Architecture | None:
    """Return None if the job uses the architecture `pooled`."""
    if config.model.head == "pooled" or config.find_patch_head_conflict():
        return None
    image_size = config.model.image_size
    if image_size == "auto":
        # A square holds a photo in either orientation. Branches read only the document's part.
        sides = [
            measure_longer_side_quantile(c, _SIDE_QUANTILE)
            for c in catalogs.source + catalogs.target
        ]
        image_size = round_up_size(min(_MAX_AUTO_SIDE, max(sides)), _SIDE_MULTIPLE)
    architecture = Architecture(
        backbone="patch-scorer",
        image_size=to_shape(image_size),
        pretrained=False,
        frozen=False,
        branch_point=0,
        embedding="style",
        traces_stages=False,
        lora_rank=0,
        has_linear_head=False,
        has_patch_head=True,
    )
    shape = architecture.image_shape
    if config.model.head == "patch":
        if min(shape) < _MIN_SIDE:
            raise PolydomainError(
                f"model.head=patch needs images of at least {_MIN_SIDE} px a side, and "
                f"model.image_size is {shape[0]} x {shape[1]}. Set model.head=pooled."
            )
        return architecture
    longer_side = min(max(shape), catalogs.measure_median_longer_side())
    if longer_side < _MIN_AUTO_SIDE or min(shape) < _MIN_SIDE or not pooled.has_linear_head:
        return None
    from polydomain.driver.patches.validation import validate_patch_head

    preprocessor = create_patch_preprocessor(architecture)
    is_better = validate_patch_head(config, catalogs.source, preprocessor, pooled, emit)
    return architecture if is_better else None


def create_patch_preprocessor(architecture: Architecture) -> Preprocessor:
    """Enlarging a document would only blur it."""
    height, width = architecture.image_shape
    return Preprocessor(height=height, width=width, resize_mode="pad")
