"""Single-page PDFs as images.

PDFium runs in a subprocess per file. It is not thread-safe, it inflates streams with no size
limit, and it aborts its process when an allocation fails.
"""

import os
import subprocess
import sys

from PIL import Image

from polydomain.data.decoding import pdf_worker
from polydomain.data.decoding.limits import MAX_PIXELS, reserve_pixels
from polydomain.errors import PolydomainError

MAX_PDF_BYTES = 128 * 2**20
TIMEOUT_SECONDS = 30
_MAX_CONCURRENT_WORKERS = 2


def is_pdf(data: bytes) -> bool:
    return b"%PDF-" in data[:1024]


def render_page(data: bytes, size: int) -> Image.Image:
    """The page in RGB on a white background, with a shorter side of at least `size` pixels."""
    header, _, pixels = _run_worker(data, "render", str(size)).partition(b"\n")
    width, height = map(int, header.split())
    return Image.frombytes("RGB", (width, height), pixels)


def measure_page(data: bytes) -> tuple[int, int]:
    """Width and height in pixels: at the resolution of a scan, or at 200 dpi for a vector page."""
    width, height = map(int, _run_worker(data, "measure").split())
    return width, height


def _run_worker(data: bytes, *arguments: str) -> bytes:
    if len(data) > MAX_PDF_BYTES:
        raise PolydomainError(f"the PDF is larger than the limit of {MAX_PDF_BYTES >> 20} MiB")
    try:
        with reserve_pixels(MAX_PIXELS // _MAX_CONCURRENT_WORKERS):
            result = subprocess.run(
                [sys.executable, "-P", pdf_worker.__file__, *arguments],
                input=data,
                capture_output=True,
                timeout=TIMEOUT_SECONDS,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
    except subprocess.TimeoutExpired as error:
        raise PolydomainError(
            f"the PDF takes longer to render than the limit of {TIMEOUT_SECONDS} seconds"
        ) from error
    if result.returncode == 0:
        return result.stdout
    if result.returncode == pdf_worker.REJECTED_EXIT_CODE:
        raise PolydomainError(result.stdout.decode())
    last_line = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if result.returncode < 0 or last_line == "MemoryError":
        raise PolydomainError(
            "the PDF is damaged, or needs more memory to render than the limit of "
            f"{pdf_worker.MAX_MEMORY_BYTES >> 20:,} MiB"
        )
    raise PolydomainError(f"the PDF renderer exited with code {result.returncode}: {last_line}")
