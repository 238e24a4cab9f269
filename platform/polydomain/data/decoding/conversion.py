"""Conversion of decoded samples to upright 8-bit grey or RGB."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

type ColorSpace = Literal["L", "RGB", "CMYK"]

_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
_STRIP_PIXELS = 2**20
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


def apply_orientation(image: Image.Image) -> None:
    """Transpose `image` in place according to its EXIF orientation."""
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:  # Damaged metadata does not invalidate the pixels.
        pass


def orient_size(size: tuple[int, int], orientation: object) -> tuple[int, int]:
    """The width and height that an image of `size` has after its EXIF `orientation` is applied."""
    return (size[1], size[0]) if orientation in _TRANSPOSING_ORIENTATIONS else size


def is_high_depth_grey(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def convert_to_grey_or_rgb(image: Image.Image) -> Image.Image:
    if is_high_depth_grey(image):
        return convert_samples(np.asarray(image)[..., None], "L")
    if not image.has_transparency_data:
        return image if image.mode in ("L", "RGB") else image.convert("RGB")
    result = Image.new("RGB", image.size)
    for rows in _iterate_strips(image.height, image.width):
        strip = image.crop((0, rows.start, image.width, rows.stop)).convert("RGBA")
        background = Image.new("RGBA", strip.size, "white")
        result.paste(Image.alpha_composite(background, strip), (0, rows.start))
    return result


def convert_samples(
    samples: np.ndarray,
    color_space: ColorSpace,
    *,
    nodata: float | None = None,
    transparent_value: int | None = None,
    is_premultiplied: bool = False,
) -> Image.Image:
    """An 8-bit image from `samples` of shape (height, width, channels) and any numeric type.

    A channel after those of `color_space` is alpha. Samples that are not finite or equal `nodata`
    become 0. They and the fully transparent pixels do not affect the value range.
    """
    height, width, channel_count = samples.shape
    color_count = len(color_space)
    has_alpha = channel_count > color_count or transparent_value is not None

    def read_strip(rows: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Colour values as float32, their validity mask, and 8-bit alpha."""
        colors = samples[rows, :, :color_count]
        alpha = None
        if channel_count > color_count:
            alpha = _convert_alpha(samples[rows, :, color_count:])
        elif has_alpha:
            alpha = (colors != transparent_value).any(2, keepdims=True) * np.uint8(255)
        with np.errstate(over="ignore"):
            values = colors.astype(np.float32)
            valid_mask = np.isfinite(values)
            if nodata is not None:
                valid_mask &= values != np.float32(nodata)
        return values, valid_mask if alpha is None else valid_mask & (alpha > 0), alpha

    low, high, is_integral = np.float32(np.inf), np.float32(-np.inf), True
    for rows in _iterate_strips(height, width):
        values, valid_mask, _ = read_strip(rows)
        low = min(low, values.min(where=valid_mask, initial=np.inf))
        high = max(high, values.max(where=valid_mask, initial=-np.inf))
        is_integral = is_integral and bool((values == values.round()).all(where=valid_mask))

    output = np.empty((height, width, color_count + has_alpha), np.uint8)
    for rows in _iterate_strips(height, width):
        values, valid_mask, alpha = read_strip(rows)
        if samples.dtype == np.uint8:
            values[~valid_mask] = 0
        elif color_space == "L":
            values = _stretch(values, valid_mask, low, high)
        else:
            values = _scale_color(values, valid_mask, low, high, is_integral)
        output[rows, :, :color_count] = values
        if alpha is not None:
            output[rows, :, color_count:] = alpha
    alpha_suffix = ("a" if is_premultiplied else "A") if has_alpha else ""
    image = Image.frombytes(color_space + alpha_suffix, (width, height), output.data)
    return image.convert(color_space + "A") if alpha_suffix == "a" else image


def _iterate_strips(height: int, width: int) -> Iterator[slice]:
    """Row ranges that keep temporary copies small."""
    row_count = max(1, _STRIP_PIXELS // width)
    for start in range(0, height, row_count):
        yield slice(start, min(start + row_count, height))


def _convert_alpha(alpha: np.ndarray) -> np.ndarray:
    if alpha.dtype.kind == "f":
        return (np.nan_to_num(alpha).clip(0, 1) * 255).round().astype(np.uint8)
    return (alpha.clip(0) // (np.iinfo(alpha.dtype).max // 256 + 1)).astype(np.uint8)


def _stretch(
    values: np.ndarray, valid_mask: np.ndarray, low: np.float32, high: np.float32
) -> np.ndarray:
    """Map [low, high] to [0, 255]: depth and thermal images use a narrow part of their range."""
    if not low < high:
        return np.full_like(values, 128)
    values[~valid_mask] = low
    values -= low
    values *= 255 / (high - low)
    return values.round()


def _scale_color(
    values: np.ndarray, valid_mask: np.ndarray, low: np.float32, high: np.float32, is_integral: bool
) -> np.ndarray:
    """Divide by the nominal maximum, which preserves colours, or stretch if there is none."""
    values[~valid_mask] = 0
    if low >= 0 and high <= 1:
        return (values * 255).round()
    if low >= 0 and is_integral:
        for bit_depth in _SENSOR_BIT_DEPTHS:
            if high < 2**bit_depth:
                return np.floor(values / 2 ** (bit_depth - 8))
    return _stretch(values, valid_mask, low, high)
