import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, PngImagePlugin

from polydomain.data.images import MAX_PNG_METADATA_BYTES, decode, measure_upright_size
from polydomain.errors import PolydomainError
from tests.data.decoding.fixtures import assert_similar, decode_under_memory_cap, make_photo
from tests.data.samples import create_png_header, encode_image

pillow_heif.register_heif_opener()


def make_quadrants(size=(64, 32)) -> Image.Image:
    colors = np.array([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [250, 250, 250]]], np.uint8)
    return Image.fromarray(colors).resize(size, Image.Resampling.NEAREST)


def assert_shows_quadrants(data: bytes):
    pixels = decode(data, 16)
    assert (pixels.shape, pixels.dtype) == ((16, 16, 3), np.uint8)
    np.testing.assert_allclose(pixels[::15, ::15].astype(int), make_quadrants((2, 2)), atol=10)


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *((format, "RGB") for format in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "HEIF", "AVIF")),
        *(("PNG", "P"), ("GIF", "P"), ("PNG", "RGBA"), ("JPEG", "CMYK"), ("TIFF", "CMYK")),
    ],
)
def test_supported_formats_and_modes_are_decoded(format, mode):
    assert_shows_quadrants(
        encode_image(make_quadrants().convert(mode, palette=Image.Palette.ADAPTIVE), format)
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
@pytest.mark.parametrize(
    ("orientation", "transposition"),
    [
        (3, Image.Transpose.ROTATE_180),
        (5, Image.Transpose.TRANSPOSE),
        (6, Image.Transpose.ROTATE_90),
        (8, Image.Transpose.ROTATE_270),
    ],
)
def test_exif_orientation_is_applied(format, orientation, transposition):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_shows_quadrants(
        encode_image(make_quadrants().transpose(transposition), format, exif=exif.tobytes())
    )


@pytest.mark.parametrize("size", [(2000, 1500), (3000, 2), (2, 2)])
def test_any_size_is_resized_without_cropping(size):
    assert_shows_quadrants(encode_image(make_quadrants(size), "JPEG" if min(size) > 2 else "PNG"))


@pytest.mark.parametrize("mode", ["L", "1", "LA"])
def test_grey_equals_its_rgb_copy(mode):
    grey = make_quadrants().convert(mode)
    np.testing.assert_array_equal(
        decode(encode_image(grey), 9), decode(encode_image(grey.convert("RGB")), 9)
    )


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_white(mode):
    options = {"transparency": 0} if mode == "P" else {}
    assert (decode(encode_image(Image.new(mode, (4, 4)), **options), 4) == 255).all()


@pytest.mark.parametrize(
    ("dtype", "format", "low", "step"),
    [
        ("<u2", "PNG", 29_000, 100),
        (">u2", "TIFF", 0, 21_845),
        ("<i4", "TIFF", -70_000, 50_000),
        ("<f4", "TIFF", 0.2, 0.1),
    ],
)
def test_high_depth_grey_is_stretched_not_clipped(dtype, format, low, step):
    depth = Image.fromarray((low + step * np.arange(4).reshape(2, 2)).astype(dtype))
    assert decode(encode_image(depth, format), 2)[..., 0].tolist() == [[0, 85], [170, 255]]


def test_non_finite_samples_are_black():
    depth = Image.fromarray(np.array([[np.nan, 1], [3, np.inf]], np.float32))
    assert decode(encode_image(depth, "TIFF"), 2)[..., 0].tolist() == [[0, 0], [255, 0]]


def test_resizing_is_antialiased():
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (100, 50)))
    assert np.abs(decode(encode_image(stripes), 7).astype(int) - 128).max() < 8


def test_pixel_limit_applies_below_pillows_limit():
    with pytest.raises(PolydomainError, match="limit of 80,000,000 pixels"):
        decode(create_png_header(9000, 9000), 8)


def test_oversized_header_is_rejected_under_a_memory_cap(tmp_path):
    errors = decode_under_memory_cap([create_png_header(100_000, 100_000)], tmp_path)
    assert errors == ["the image has more than the limit of 80,000,000 pixels"]


def test_large_transparent_image_is_composited_without_seams():
    image = make_photo((1500, 1500))
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    np.testing.assert_array_equal(decode(encode_image(image, "TIFF"), 1500), expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_is_ignored(format):
    assert_shows_quadrants(encode_image(make_quadrants(), format, exif=b"Exif\0\0junkjunkjunk"))


def test_orientation_is_applied_despite_an_unserializable_exif_tag():
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + orientation + resolution_as_text + bytes(4)
    rotated = make_quadrants().transpose(Image.Transpose.ROTATE_90)
    assert_shows_quadrants(encode_image(rotated, exif=exif))


@pytest.mark.parametrize("version", [1, 2])
def test_heic_decodes_the_main_image_not_the_thumbnail(version):
    photo = make_photo((256, 256))
    photo.paste("white", (100, 100, 103, 200))
    with_thumbnail = encode_image(photo, "HEIF", thumbnails=[64])
    np.testing.assert_array_equal(
        decode(with_thumbnail, 32, version), decode(encode_image(photo, "HEIF"), 32, version)
    )


def test_heic_is_decoded_without_the_gpl_licensed_encoder_package():
    program = """
import sys
sys.modules["pillow_heif"] = None
from polydomain.data.images import decode
sys.stdout.buffer.write(decode(sys.stdin.buffer.read(), 8).tobytes())
"""
    data = encode_image(make_photo(), "HEIF")
    output = subprocess.check_output([sys.executable, "-c", program], input=data)
    assert_similar(
        np.frombuffer(output, np.uint8), decode(encode_image(make_photo()), 8).ravel(), 3
    )


@pytest.mark.parametrize("chunk_type", ["iCCP", "iTXt", "zTXt"])
def test_png_with_large_metadata_is_decoded(chunk_type):
    text = "x" * 3_000_000
    metadata = PngImagePlugin.PngInfo()
    if chunk_type == "iTXt":
        metadata.add_itxt("XML:com.adobe.xmp", text, zip=True)
    elif chunk_type == "zTXt":
        metadata.add_text("Comment", text, zip=True)
    profile = text.encode() if chunk_type == "iCCP" else None
    assert_shows_quadrants(encode_image(make_quadrants(), pnginfo=metadata, icc_profile=profile))


def test_png_metadata_over_the_limit_is_rejected_with_the_limit():
    metadata = PngImagePlugin.PngInfo()
    metadata.add(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(MAX_PNG_METADATA_BYTES + 999), 1))
    with pytest.raises(PolydomainError, match="metadata is larger than the limit of 64 MiB"):
        decode(encode_image(make_quadrants(), pnginfo=metadata), 8)


@pytest.mark.parametrize(
    ("data", "expected_reason"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "Git LFS pointer"),
        (b"/annex/objects/SHA256E-s9--ab.jpg\n", "git-annex pointer"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "HTML"),
        (b'<?xml version="1.0"?>\n<svg></svg>', "SVG"),
        (b"\0\0\0\x18ftypmp42" + bytes(40), "video"),
        (b"\xff\x0a" + bytes(40), "JPEG XL"),
        (b"PK\x03\x04" + bytes(40), "ZIP"),
        (b"", "empty"),
        (b"plain text", "not an image"),
    ],
)
def test_unreadable_file_error_names_the_cause(data, expected_reason):
    with pytest.raises(PolydomainError, match=expected_reason):
        decode(data, 8)
    with pytest.raises(PolydomainError, match=expected_reason):
        measure_upright_size(data)


@pytest.mark.parametrize("version", [0, 3])
def test_unknown_decoder_version_is_rejected(version):
    with pytest.raises(PolydomainError, match=f"decoder version {version}"):
        decode(encode_image(make_photo()), 8, version)
