"""The pixel limit, for one image and for all images that a process decodes concurrently."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from polydomain.errors import PolydomainError
from polydomain.garbage_collection import trim_heap

MAX_PIXELS = 80_000_000
PIXEL_LIMIT_MESSAGE = f"the image has more than the limit of {MAX_PIXELS:,} pixels"

_TRIM_THRESHOLD_PIXELS = 4_000_000


def validate_pixel_count(pixel_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise PolydomainError(PIXEL_LIMIT_MESSAGE)


def _trim_thread_heap(pixel_count: int) -> None:
    """glibc retains freed memory per thread, so without this each thread keeps its peak."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if pixel_count >= _TRIM_THRESHOLD_PIXELS and not is_main_thread:
        trim_heap()


class _PixelBudget:
    """A weighted semaphore with a capacity of `MAX_PIXELS`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._available = MAX_PIXELS
        self._released = threading.Condition()
        # Held by the one thread that waits for capacity, so that small images cannot starve it.
        self._admission_lock = threading.Lock()

    @contextmanager
    def reserve(self, pixel_count: int) -> Iterator[None]:
        """Block until `pixel_count` pixels are available, and hold them. Not reentrant."""
        pixel_count = min(pixel_count, MAX_PIXELS)
        with self._admission_lock, self._released:
            self._released.wait_for(lambda: self._available >= pixel_count)
            self._available -= pixel_count
        try:
            yield
        finally:
            _trim_thread_heap(pixel_count)
            with self._released:
                self._available += pixel_count
                self._released.notify()


_budget = _PixelBudget()
os.register_at_fork(after_in_child=_budget.reset)  # The threads that hold pixels are not forked.
reserve_pixels = _budget.reserve
