"""Fitting images into a rectangle, and shards of large images."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image

from polydomain.data.cache import split_for_shards
from polydomain.data.catalog import measure_longer_side_quantile
from polydomain.data.images import decode, measure_upright_size
from polydomain.data.preprocessor import PADDING_VALUE, Preprocessor
from tests.data.photos import create_photo
from tests.data.samples import (
    create_noise_image,
    create_png_header,
    encode_image,
    scan_test_location,
    write_images,
)
from tests.data.table_helpers import build_tar

FORMATS = ["PNG", "JPEG", "TIFF", "WEBP", "AVIF"]


def encode_rotated(image, image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = image.transpose(Image.Transpose.ROTATE_90)
    return encode_image(stored, image_format, exif=exif)


@pytest.mark.parametrize(
    ("resize_mode", "original_size", "content_size"),
    [
        ("letterbox", (120, 40), (60, 20)),
        ("letterbox", (10, 20), (20, 40)),
        ("letterbox", (600, 1), (60, 1)),
        ("pad", (120, 40), (60, 20)),
        ("pad", (10, 20), (10, 20)),
    ],
)
def test_image_fits_at_the_top_left_and_the_rest_is_padding(
    resize_mode, original_size, content_size
):
    preprocessor = Preprocessor(height=40, width=60, resize_mode=resize_mode)
    expected = np.full((40, 60, 3), PADDING_VALUE)
    expected[: content_size[1], : content_size[0]] = (255, 0, 0)
    pixels = preprocessor(encode_image(Image.new("RGB", original_size, "red")))
    np.testing.assert_array_equal(pixels, expected)
    assert preprocessor.remove_padding(pixels).shape[1::-1] == content_size


def test_a_scale_of_one_resamples_nothing():
    content = create_noise_image(0, (60, 30))
    pixels = Preprocessor.for_size((40, 60))(content)
    expected = np.random.default_rng(0).integers(0, 256, (30, 60, 3), np.uint8)
    np.testing.assert_array_equal(pixels[:30], expected)


@pytest.mark.parametrize("image_format", FORMATS)
def test_orientation_applies_before_fitting(image_format):
    photo = create_photo(0).resize((480, 240))
    content = encode_rotated(photo, image_format)
    assert measure_upright_size(content) == (480, 240)
    pixels = Preprocessor.for_size((40, 60))(content)
    assert np.abs(pixels[:30] - np.array(photo.resize((60, 30)), int)).mean() < 3
    assert (pixels[30:] == PADDING_VALUE).all()


def test_png_orientation_may_follow_the_pixels():
    content = encode_rotated(Image.new("RGB", (8, 4)), "PNG")
    start, stop = content.index(b"eXIf") - 4, content.index(b"IDAT") - 4
    reordered = content[:start] + content[stop:-12] + content[start:stop] + content[-12:]
    assert measure_upright_size(reordered) == (8, 4)


def test_size_comes_from_the_header():
    assert measure_upright_size(create_png_header(3000, 2000)) == (3000, 2000)


def test_a_pdf_keeps_its_aspect_ratio():
    photo = create_photo(0).resize((120, 60))
    pixels = Preprocessor.for_size((40, 60))(encode_image(photo, "PDF"))
    assert np.abs(pixels[:30] - decode(encode_image(photo), (30, 60)).astype(int)).mean() < 3


def test_longer_side_quantile_is_that_of_the_images(tmp_path):
    write_images(tmp_path, "a.png", "b.png")
    assert measure_longer_side_quantile(scan_test_location(tmp_path, labels=False), 0.9) == 12


@pytest.mark.parametrize("name", ["files", "data.parquet", "data.tar"])
def test_large_images_get_smaller_shards_with_the_same_rows(name, tmp_path):
    images = {f"{index:02}.png": create_noise_image(index) for index in range(40)}
    write_images(tmp_path / "files", *images)
    pq.write_table(pa.table({"image": list(images.values())}), tmp_path / "data.parquet")
    (tmp_path / "data.tar").write_bytes(build_tar(images))
    pieces = scan_test_location(tmp_path / name, labels=False, domains=False).pieces

    parts = split_for_shards(pieces, Preprocessor.for_size(1600))
    assert list(map(len, parts)) == [17, 17, 6]
    assert [image for part in parts for image in part.read()] == list(images.values())
    assert len({part.get_fingerprint() for part in parts}) == 3
    assert split_for_shards(pieces, Preprocessor.for_size(1024)) == pieces
