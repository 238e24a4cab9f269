import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from polydomain.data.decoding import pdf
from polydomain.data.images import decode, has_image_suffix, measure_upright_size
from polydomain.errors import PolydomainError
from tests.data.decoding.fixtures import assert_similar, decode_under_memory_cap, make_photo
from tests.data.samples import encode_image

DRAW_IMAGE = b"200 0 0 100 0 0 cm /Image Do"


def make_stream(data: bytes, entries: str = "") -> bytes:
    return f"<< {entries} /Length {len(data)} >>\nstream\n".encode() + data + b"\nendstream"


def make_image_stream(side: int, data: bytes, filter_name: str = "FlateDecode") -> bytes:
    return make_stream(
        data,
        f"/Subtype /Image /Width {side} /Height {side} /ColorSpace /DeviceGray "
        f"/BitsPerComponent 8 /Filter /{filter_name}",
    )


def make_pdf(content, *extra_objects, page="/MediaBox [0 0 200 100]", trailer="") -> bytes:
    """A single-page PDF. `extra_objects` are numbered from 5, and the first is named /Image."""
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        b"<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        f"<< /Type /Page /Parent 2 0 R {page} /Contents 4 0 R "
        "/Resources << /XObject << /Image 5 0 R >> >> >>".encode(),
        content if content.startswith(b"<<") else make_stream(content),
        *extra_objects,
    ]
    body, references = b"%PDF-1.4\n", "0000000000 65535 f \n"
    for number, definition in enumerate(objects, 1):
        references += f"{len(body):010} 00000 n \n"
        body += b"%d 0 obj\n%s\nendobj\n" % (number, definition)
    entry_count = len(objects) + 1
    footer = (
        f"xref\n0 {entry_count}\n{references}trailer\n"
        f"<< /Size {entry_count} /Root 1 0 R {trailer} >>\nstartxref\n{len(body)}\n%%EOF\n"
    )
    return body + footer.encode()


def test_pdf_is_an_image_suffix():
    assert has_image_suffix("scans/Card.PDF")


@pytest.mark.parametrize(
    ("mode", "image_size", "dpi"),
    [("RGB", (1011, 638), 300), ("L", (61, 47), 72), ("1", (333, 500), 200)],
)
def test_scanned_page_matches_its_image(mode, image_size, dpi):
    photo = make_photo(image_size).convert(mode)
    data = encode_image(photo, "PDF", resolution=dpi)
    assert_similar(decode(data, 32), decode(encode_image(photo), 32), tolerance=3)
    assert measure_upright_size(data) == image_size


def test_vector_page_is_rotated_and_rendered_on_white():
    data = make_pdf(b"1 0 0 rg 0 0 100 100 re f", page="/MediaBox [0 0 200 100] /Rotate 90")
    pixels = decode(data, 8, version=1)
    assert (pixels[:3] == (255, 0, 0)).all()
    assert (pixels[5:] == 255).all()
    assert max(measure_upright_size(data)) == round(200 / 72 * 200)


def test_concurrent_threads_each_get_their_own_page():
    levels = [0, 80, 160, 240]
    files = [encode_image(Image.new("L", (40, 30), level), "PDF") for level in levels]
    with ThreadPoolExecutor(4) as executor:
        assert [image.mean() for image in executor.map(decode, files, [8] * 4)] == levels


def test_multi_page_pdf_is_an_error_with_the_page_count():
    data = encode_image(make_photo(), "PDF", save_all=True, append_images=[make_photo()] * 2)
    with pytest.raises(PolydomainError, match="has 3 pages"):
        decode(data, 8)


def test_encrypted_pdf_is_reported_as_encrypted():
    key = "ab" * 32
    encryption = f"<< /Filter /Standard /V 1 /R 2 /P -4 /O <{key}> /U <{key}> >>".encode()
    data = make_pdf(b"", encryption, trailer="/Encrypt 5 0 R /ID [<00> <00>]")
    with pytest.raises(PolydomainError, match="encrypted"):
        decode(data, 8)


@pytest.mark.parametrize(
    "data",
    [
        encode_image(make_photo(), "PDF")[:900],
        make_pdf(DRAW_IMAGE, make_image_stream(8, b"junk", "DCTDecode")),
    ],
    ids=["truncated", "undecodable image"],
)
def test_damaged_pdf_is_reported_as_damaged(data):
    with pytest.raises(PolydomainError, match="PDF is damaged"):
        decode(data, 8)


def test_pdf_over_the_byte_limit_is_rejected():
    with pytest.raises(PolydomainError, match="limit of 128 MiB"):
        decode(b"%PDF-1.4\n".ljust(pdf.MAX_PDF_BYTES + 1), 8)


def test_rendering_times_out(monkeypatch):
    monkeypatch.setattr(pdf, "TIMEOUT_SECONDS", 0.001)
    with pytest.raises(PolydomainError, match="takes longer to render than the limit"):
        decode(make_pdf(b""), 8)


def test_oversized_pdfs_are_rejected_under_a_memory_cap(tmp_path):
    huge_image = make_image_stream(50_000, zlib.compress(bytes(1000)))
    form = make_stream(
        b"/Inner Do", "/Subtype /Form /BBox [0 0 1 1] /Resources << /XObject << /Inner 6 0 R >> >>"
    )
    # Inflates twice, to 512 MiB.
    compressor = zlib.compressobj(1)
    deflated = b"".join(compressor.compress(bytes(2**20)) for _ in range(512)) + compressor.flush()
    huge_content = make_stream(zlib.compress(deflated), "/Filter [/FlateDecode /FlateDecode]")
    expected_errors = {
        make_pdf(b"", page="/MediaBox [0 0 900000 900000]"): "limit of 14,400 per side",
        make_pdf(DRAW_IMAGE, huge_image): "limit of 80,000,000 pixels",
        make_pdf(DRAW_IMAGE, form, huge_image): "limit of 80,000,000 pixels",
        make_pdf(huge_content): "needs more memory",
    }
    errors = decode_under_memory_cap(list(expected_errors), tmp_path)
    for error, expected in zip(errors, expected_errors.values(), strict=True):
        assert expected in error


def test_page_at_the_size_limit_is_rendered():
    data = make_pdf(b"0 0 14400 14400 re f", page="/MediaBox [0 0 14400 14400]")
    np.testing.assert_array_equal(decode(data, 8), 0)
