"""The script that `pdf.py` runs for each PDF: the file on stdin, the result on stdout.

    pdf_worker.py measure       prints the page's "WIDTH HEIGHT" in pixels
    pdf_worker.py render SIZE   prints "WIDTH HEIGHT", a newline and the page's RGB bytes

It imports nothing from polydomain, to start quickly.
"""

import math
import sys
from contextlib import suppress
from typing import Any

MAX_PAGE_POINTS = 14_400
MAX_EMBEDDED_PIXELS = 80_000_000
MAX_MEMORY_BYTES = 2**30
REJECTED_EXIT_CODE = 65
"""The PDF is invalid or exceeds a limit, and stdout holds the reason."""

_POINTS_PER_INCH = 72
_DEFAULT_DPI = 200
_MAX_RENDERED_SIDE = 8192
_MAX_FORM_DEPTH = 64


class _RejectedError(Exception):
    pass


def _limit_resources() -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would contain the document.
    # Fails on macOS, and where the inherited limit is already lower.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))


def _validate_page_count(page_count: int) -> None:
    if page_count != 1:
        raise _RejectedError(
            f"the PDF has {page_count:,} pages, and only single-page PDFs are read: "
            "split it into one file per page"
        )


def _validate_page(page: Any, images: list[Any]) -> None:
    width, height = page.get_size()
    if max(width, height) > MAX_PAGE_POINTS:
        raise _RejectedError(
            f"the PDF's page is {width:,.0f} x {height:,.0f} points, "
            f"more than the limit of {MAX_PAGE_POINTS:,} per side"
        )
    if sum(math.prod(image.get_px_size()) for image in images) > MAX_EMBEDDED_PIXELS:
        raise _RejectedError(
            f"the PDF's embedded images have more than the limit of {MAX_EMBEDDED_PIXELS:,} pixels"
        )


def _compute_area(image: Any) -> float:
    """The area that `image` covers on the page, in square points."""
    area = 1.0
    while image is not None:
        matrix = image.get_matrix()
        area *= abs(matrix.a * matrix.d - matrix.b * matrix.c)
        image = image.container
    return area


def _compute_native_scale(page: Any, images: list[Any]) -> float:
    """Pixels per point: that of the scan if images cover half the page, else `_DEFAULT_DPI`."""
    areas = [_compute_area(image) for image in images]
    if sum(areas) < math.prod(page.get_size()) / 2:
        return _DEFAULT_DPI / _POINTS_PER_INCH
    return math.sqrt(sum(math.prod(image.get_px_size()) for image in images) / sum(areas))


def _render_page(page: Any, images: list[Any], size: int) -> bytes:
    import pypdfium2.raw

    shorter_side, longer_side = sorted(page.get_size())
    # Between 1 and 3 times `size`, so that the last step is the filter that all formats share.
    scale = max(_compute_native_scale(page, images), size / shorter_side)
    scale = min(scale, 3 * size / shorter_side, _MAX_RENDERED_SIDE / longer_side)
    bitmap = page.render(
        scale * (1 - 1e-6),  # render() rounds the pixel count up.
        rev_byteorder=True,
        force_bitmap_format=pypdfium2.raw.FPDFBitmap_BGR,
    )
    pixels = bytes(bitmap.buffer)
    if not pixels.strip(b"\xff"):
        for image in images:  # render() omits an undecodable image; get_bitmap() raises.
            image.get_bitmap()
    return f"{bitmap.width} {bitmap.height}\n".encode() + pixels


def _run_command(data: bytes, command: str, size: str = "0") -> bytes:
    import pypdfium2
    import pypdfium2.raw

    try:
        document = pypdfium2.PdfDocument(data)
        _validate_page_count(len(document))
        document.init_forms()
        page = document[0]
        images = list(page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE], _MAX_FORM_DEPTH))
        _validate_page(page, images)
        if command == "render":
            return _render_page(page, images, int(size))
        scale = _compute_native_scale(page, images)
        return b"%d %d" % tuple(max(1, round(side * scale)) for side in page.get_size())
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise _RejectedError("the PDF is encrypted: remove its password") from error
        raise _RejectedError(f"the PDF is damaged: {error}") from error


if __name__ == "__main__":
    _limit_resources()
    try:
        sys.stdout.buffer.write(_run_command(sys.stdin.buffer.read(), *sys.argv[1:]))
    except _RejectedError as rejection:
        sys.stdout.write(str(rejection))
        sys.exit(REJECTED_EXIT_CODE)
