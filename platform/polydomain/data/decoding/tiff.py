"""TIFFs that Pillow cannot read, or reads only at 8 bits: decoded with tifffile."""

import io
import logging
import math
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from polydomain.data.decoding.conversion import ColorSpace, apply_orientation, convert_samples
from polydomain.data.decoding.limits import MAX_PIXELS, validate_pixel_count
from polydomain.errors import PolydomainError

NODATA_TAG = 42113
MAX_SAMPLE_BYTES = 12 * MAX_PIXELS

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# Without a handler, Pillow prints a line to stderr for each multi-band TIFF that it rejects.
logging.getLogger("PIL.TiffImagePlugin").addHandler(logging.NullHandler())


def is_tiff(data: bytes) -> bool:
    return data.startswith(_SIGNATURES)


def get_tag(image: Image.Image, tag: int, default: Any = None) -> Any:
    """The value of a TIFF tag, or `default` if `image` lacks it or is not a TIFF."""
    return getattr(image, "tag_v2", {}).get(tag, default)


def is_planar(image: Image.Image) -> bool:
    return get_tag(image, ExifTags.Base.PlanarConfiguration) == 2


def has_ignored_bands(image: Image.Image) -> bool:
    """Whether Pillow opened a multi-band TIFF as grey, which keeps only the first band."""
    return len(image.getbands()) == 1 and get_tag(image, ExifTags.Base.SamplesPerPixel, 1) > 2


def parse_nodata(tag_value: Any) -> float | None:
    """The value that GDAL's no-data tag declares."""
    try:
        return float(tag_value.strip("\0 ").replace(",", "."))
    except (AttributeError, TypeError, ValueError):
        return None


class TiffPage:
    """The first page of a TIFF. The constructor reads and validates only the header."""

    def __init__(self, data: bytes) -> None:
        import tifffile

        pages = tifffile.TiffFile(io.BytesIO(data)).pages
        if not pages:
            raise ValueError("the TIFF is truncated before its first page")
        self._page: Any = pages.first
        page = self._page
        self.size: tuple[int, int] = (page.imagewidth, page.imagelength)
        self.orientation: int = page.tags.valueof(int(ExifTags.Base.Orientation), 1)
        validate_pixel_count(math.prod(self.size) * page.imagedepth)
        validate_pixel_count(page.tilewidth * page.tilelength * page.tiledepth)
        segments = zip(page.dataoffsets, page.databytecounts, strict=False)
        if any(offset + byte_count > len(data) for offset, byte_count in segments):
            raise ValueError("the TIFF is truncated")
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            name = getattr(page.compression, "name", page.compression)
            raise PolydomainError(f"the TIFF uses an unsupported compression: {name}")
        self._has_alpha = any(page.extrasamples[:1])
        self._color_space = self._get_color_space()
        if page.dtype is None or page.dtype.kind not in "buif":
            raise PolydomainError(f"the TIFF has an unsupported sample type: {page.dtype}")
        if page.nbytes > MAX_SAMPLE_BYTES:
            raise PolydomainError(
                f"the TIFF's samples take more than the limit of {MAX_SAMPLE_BYTES:,} bytes"
            )

    def _get_color_space(self) -> ColorSpace:
        from tifffile import PHOTOMETRIC

        photometric, band_count = self._page.photometric, self._page.samplesperpixel
        color_count = band_count - self._has_alpha
        if photometric == PHOTOMETRIC.SEPARATED and band_count == 4:
            return "CMYK"
        if band_count > 4 or (photometric != PHOTOMETRIC.RGB and color_count not in (1, 3)):
            raise PolydomainError(
                f"the TIFF has {band_count} bands: export 1 (grey) or 3 (RGB), plus optional alpha"
            )
        if photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
            name = getattr(photometric, "name", photometric)
            raise PolydomainError(
                f"the TIFF's photometric interpretation {name} is unsupported "
                "with its sample type or compression"
            )
        return "L" if color_count == 1 else "RGB"

    def load(self) -> Image.Image:
        """The upright page with 8 bits per sample."""
        from tifffile import EXTRASAMPLE

        page = self._page
        # `shaped` is (planar samples, depth, height, width, interleaved samples).
        samples = page.asarray(maxworkers=1).reshape(page.shaped)[:, 0]
        samples = np.moveaxis(samples[..., 0], 0, 2) if len(samples) > 1 else samples[0]
        image = convert_samples(
            samples[..., : len(self._color_space) + self._has_alpha],
            self._color_space,
            nodata=parse_nodata(page.tags.valueof(NODATA_TAG)),
            is_premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples[:1],
        )
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        apply_orientation(image)
        return image
