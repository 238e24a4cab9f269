"""Image decoding and resizing, shared by training, prediction and serving."""

import functools
import io
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from polydomain.data.decoding import jpeg, pdf, tiff
from polydomain.data.decoding.conversion import (
    apply_orientation,
    convert_to_grey_or_rgb,
    orient_size,
)
from polydomain.data.decoding.high_depth import load_high_depth
from polydomain.data.decoding.limits import (
    PIXEL_LIMIT_MESSAGE,
    reserve_pixels,
    validate_pixel_count,
)
from polydomain.data.decoding.signatures import describe_unidentified_file
from polydomain.errors import PolydomainError
from polydomain.image_size import ImageSize, to_shape

DECODER_VERSION = 2
"""Increment on any change to the pixels that `decode` returns: it is part of every cache key."""

MAX_FILE_BYTES = 512 * 2**20
MAX_PNG_METADATA_BYTES = 64 * 2**20
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp"),
    *(".heic", ".heif", ".avif", ".gif", ".jp2", ".ppm", ".pgm", ".pdf"),
)

# Pillow supports many more formats, some of which start external programs.
_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "JPEG2000")
_PNG_ORIENTATION_MARKERS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")

# Pillow's only setting for this is global. Colour profiles and XMP exceed its default of 1 MiB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_PNG_METADATA_BYTES)


def has_image_suffix(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def decode(data: bytes, size: ImageSize, version: int = DECODER_VERSION) -> np.ndarray:
    """The whole image, upright and resized to uint8 RGB of shape (height, width, 3).

    `size` is the side of a square, or the height and width. `version` is the `DECODER_VERSION` that
    the model was trained with. Thread-safe: a call blocks while the process is decoding too many
    pixels.
    """
    if not 1 <= version <= DECODER_VERSION:
        raise PolydomainError(
            f"decoder version {version} is not in the supported range 1 to {DECODER_VERSION}"
        )
    with _translate_errors():
        if image := _open_with_pillow(data):
            try:
                return _decode_with_pillow(image, data, size, version)
            except (OSError, ValueError):
                if isinstance(image, JpegImageFile) and (repaired := jpeg.restore_end_marker(data)):
                    image = JpegImageFile(io.BytesIO(repaired))
                    return _decode_with_pillow(image, repaired, size, version)
                if not tiff.is_planar(image):  # Pillow opens some that it then fails to load.
                    raise
        if tiff.is_tiff(data):
            page = tiff.TiffPage(data)
            with reserve_pixels(math.prod(page.size)):
                return _resize_to_rgb(page.load(), size)
        if pdf.is_pdf(data):
            return _resize_to_rgb(pdf.render_page(data, min(to_shape(size))), size)
        raise PolydomainError(describe_unidentified_file(data))


def measure_upright_size(data: bytes) -> tuple[int, int]:
    """The width and height in pixels after the EXIF orientation, without decoding the image."""
    with _translate_errors():
        if (image := _open_with_pillow(data)) and not tiff.has_ignored_bands(image):
            return orient_size(image.size, _read_orientation(image, data))
        if tiff.is_tiff(data):
            page = tiff.TiffPage(data)
            return orient_size(page.size, page.orientation)
        if pdf.is_pdf(data):
            return pdf.measure_page(data)
        raise PolydomainError(describe_unidentified_file(data))


def _read_orientation(image: ImageFile.ImageFile, data: bytes) -> object:
    """The EXIF orientation that `image.size` does not yet account for."""
    if image.format == "TIFF":
        return None
    # Pillow decodes a PNG to reach metadata that follows the pixels.
    is_png = image.format == "PNG"
    if is_png and not any(marker in data for marker in _PNG_ORIENTATION_MARKERS):
        return None
    with reserve_pixels(math.prod(image.size) if is_png else 0), suppress(Exception):
        return image.getexif().get(ExifTags.Base.Orientation)
    return None  # Damaged metadata does not invalidate the pixels.


def _open_with_pillow(data: bytes) -> ImageFile.ImageFile | None:
    """Parse the header. None if Pillow does not support the file."""
    formats = _register_heif_formats() if data[4:8] == b"ftyp" else _PILLOW_FORMATS
    try:
        image = Image.open(io.BytesIO(data), formats=formats)
    except UnidentifiedImageError:
        return None
    validate_pixel_count(image.width * image.height)
    # Pillow parses the header of a WebP-compressed TIFF, but its wheels lack the codec.
    return None if image.format == "TIFF" and image.info["compression"] == "webp" else image


@functools.cache
def _register_heif_formats() -> tuple[str, ...]:
    import pi_heif

    pi_heif.register_heif_opener()
    return ("AVIF", "HEIF")


def _decode_with_pillow(
    image: ImageFile.ImageFile, data: bytes, size: ImageSize, version: int
) -> np.ndarray:
    full_pixel_count = image.width * image.height
    if image.format != "HEIF":  # A HEIF plugin's draft may be the embedded thumbnail.
        # A JPEG can be decoded at 1/2, 1/4 or 1/8 scale. The margin leaves the last step to the
        # resampling filter, so that JPEGs and other formats are equally sharp.
        width, height = sorted(to_shape(size), reverse=image.width > image.height)  # As stored.
        image.draft(None, (width * 3 // 2, height * 3 // 2))
    # A progressive JPEG buffers all its coefficients at any scale.
    pixel_count = full_pixel_count if "progressive" in image.info else image.width * image.height
    with reserve_pixels(pixel_count), closing(image):
        # The only difference between decoder versions 1 and 2.
        if version >= 2 and (converted := load_high_depth(image, data)):
            with closing(converted):
                return _resize_to_rgb(converted, size)
        image.load()
        apply_orientation(image)
        return _resize_to_rgb(image, size)


def _resize_to_rgb(image: Image.Image, size: ImageSize) -> np.ndarray:
    opaque = convert_to_grey_or_rgb(image)
    resized = opaque.resize(to_shape(size)[::-1], Image.Resampling.BILINEAR, reducing_gap=3.0)
    return np.array(resized if resized.mode == "RGB" else resized.convert("RGB"))


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (PolydomainError, ImportError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise PolydomainError(PIXEL_LIMIT_MESSAGE) from error
    except MemoryError as error:
        raise PolydomainError("there is not enough memory to decode the image") from error
    except Exception as error:  # Codecs report damage with many exception types.
        if "MAX_TEXT_" in str(error):
            raise PolydomainError(
                f"the PNG's metadata is larger than the limit of {MAX_PNG_METADATA_BYTES >> 20} MiB"
            ) from error
        raise PolydomainError(f"the image is damaged: {str(error).strip()}") from error
