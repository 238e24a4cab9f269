import struct

import numpy as np
import pytest
from PIL import Image

from polydomain.data.images import decode, measure_upright_size
from polydomain.errors import PolydomainError
from tests.data.decoding.fixtures import (
    assert_similar,
    decode_under_memory_cap,
    encode_tiff,
    make_photo,
)
from tests.data.samples import encode_image

PHOTO = np.asarray(make_photo())
EXPECTED = decode(encode_image(make_photo()), 16)
FLOAT_PHOTO = (PHOTO / 255).astype(np.float32)


def replace_tag(data: bytes, tag: int, tag_type: int, old_value: int, new_value: int) -> bytes:
    old_entry, new_entry = (
        struct.pack("<HHII", tag, tag_type, 1, value) for value in (old_value, new_value)
    )
    assert old_entry in data
    return data.replace(old_entry, new_entry)


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (FLOAT_PHOTO, {}),
        (FLOAT_PHOTO, {"compression": "lzw", "predictor": True, "tile": (16, 16)}),
        (FLOAT_PHOTO, {"photometric": "minisblack", "bigtiff": True, "byteorder": ">"}),
        (FLOAT_PHOTO.transpose(2, 0, 1), {"planarconfig": "separate"}),
        (FLOAT_PHOTO.astype(np.float16), {}),
        (np.rot90(FLOAT_PHOTO), {"extratags": [(0x0112, "H", 1, 6)]}),
        (PHOTO.astype(np.float64), {}),
        (PHOTO.astype(np.int16) * 16, {}),
        (PHOTO, {"photometric": "minisblack"}),
        (PHOTO, {"compression": "webp"}),
        (PHOTO, {"compression": "zstd"}),
        (PHOTO, {"compression": "lzma"}),
        (PHOTO, {"compression": "lerc"}),
        (PHOTO, {"compression": "jpeg2000"}),
    ],
)
def test_rgb_tiff_matches_the_8_bit_image(samples, options):
    data = encode_tiff(samples, **options)
    for version in (1, 2):
        assert_similar(decode(data, 16, version), EXPECTED, tolerance=0.5)
    assert max(measure_upright_size(data)) == 48


def test_planar_rgba_tiff_is_decoded():
    planes = np.asarray(make_photo().convert("RGBA")).transpose(2, 0, 1)
    data = encode_tiff(planes, planarconfig="separate", extrasamples=["assocalpha"])
    np.testing.assert_array_equal(decode(data, 16), EXPECTED)


def test_three_grey_planes_are_rgb_and_version_1_keeps_the_first():
    options = {"photometric": "minisblack", "planarconfig": "separate", "compression": "lzw"}
    data = encode_tiff(PHOTO.transpose(2, 0, 1), **options)
    np.testing.assert_array_equal(decode(data, 16), EXPECTED)
    np.testing.assert_array_equal(decode(data, 16, version=1), EXPECTED[..., [0, 0, 0]])


def test_float64_grey_matches_float32():
    depth = FLOAT_PHOTO[..., 0]
    np.testing.assert_array_equal(
        decode(encode_tiff(depth.astype(np.float64)), 16), decode(encode_tiff(depth), 16)
    )


def test_float_rgb_without_a_nominal_range_is_stretched():
    samples = np.array([[[-1.0, 0.0, 2.0]]], np.float32)
    assert decode(encode_tiff(samples), 1).ravel().tolist() == [0, 85, 255]


@pytest.mark.parametrize(("alpha_type", "red"), [("unassalpha", 1.0), ("assocalpha", 0.5)])
def test_float_alpha_is_composited_on_white(alpha_type, red):
    data = encode_tiff(np.array([[[red, 0, 0, 0.5]]], np.float32), extrasamples=[alpha_type])
    assert decode(data, 1).ravel().tolist() == [255, 127, 127]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_multispectral_tiff_error_names_the_band_count(dtype, planarconfig, compression):
    samples = np.ones((13, 13, 13), dtype)
    data = encode_tiff(
        samples, photometric="minisblack", planarconfig=planarconfig, compression=compression
    )
    with pytest.raises(PolydomainError, match="has 13 bands"):
        decode(data, 8)
    with pytest.raises(PolydomainError, match="has 13 bands"):
        measure_upright_size(data)


@pytest.mark.parametrize(("code", "expected_name"), [(34661, "JBIG"), (12345, "12345")])
def test_unsupported_compression_error_names_the_compression(code, expected_name):
    data = replace_tag(encode_tiff(PHOTO), 259, 3, 1, code)
    with pytest.raises(PolydomainError, match=f"unsupported compression: {expected_name}"):
        decode(data, 8)


@pytest.mark.parametrize(
    "data",
    [
        encode_tiff(FLOAT_PHOTO),
        encode_image(Image.fromarray(PHOTO), "TIFF", compression="tiff_lzw"),
    ],
    ids=["header first", "header last"],
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_truncated_tiff_is_reported_as_truncated(data):
    with pytest.raises(PolydomainError, match=r"damaged.*truncated"):
        decode(data[: len(data) // 2], 8)


def test_oversized_tiffs_are_rejected_under_a_memory_cap(tmp_path):
    data = encode_tiff(PHOTO.astype(np.float64), tile=(16, 16))
    files = [
        replace_tag(data, 256, 4, 48, 2**30),
        replace_tag(data, 322, 4, 16, 2**30),
        replace_tag(replace_tag(data, 256, 4, 48, 8000), 257, 4, 32, 8000),
    ]
    wide_image_error, wide_tile_error, byte_count_error = decode_under_memory_cap(files, tmp_path)
    assert "limit of 80,000,000 pixels" in wide_image_error
    assert "limit of 80,000,000 pixels" in wide_tile_error
    assert "limit of 960,000,000 bytes" in byte_count_error
