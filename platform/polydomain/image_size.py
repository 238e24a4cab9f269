"""`model.image_size`: the side of a square, or a height and a width."""

type ImageSize = int | tuple[int, int]

MAX_SIDE = 1600
_MAX_SIDE_SIZED_IN_ROWS = 1024


def to_shape(image_size: ImageSize) -> tuple[int, int]:
    """Return the height and width."""
    return (image_size, image_size) if isinstance(image_size, int) else image_size


def round_up_size(image_size: ImageSize, multiple: int) -> ImageSize:
    """A side that would exceed `MAX_SIDE` is rounded down, so that a stored config stays valid."""
    height, width = (
        min(-(-side // multiple), MAX_SIDE // multiple) * multiple for side in to_shape(image_size)
    )
    return height if isinstance(image_size, int) else (height, width)


def format_size(image_size: ImageSize) -> str:
    return f"{image_size if isinstance(image_size, int) else list(image_size)} px"


def is_sized_in_bytes(image_size: ImageSize) -> bool:
    """Whether shards and default training batches shrink as images grow. Smaller squares have
    fixed row counts, on which existing cache keys and work directory names depend."""
    return not isinstance(image_size, int) or image_size > _MAX_SIDE_SIZED_IN_ROWS
