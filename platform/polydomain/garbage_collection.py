"""Garbage collector and heap settings for the CLI and worker processes."""

import ctypes
import gc

_GC_THRESHOLD = 50_000


def raise_gc_threshold() -> None:
    """Raise the allocation count that triggers a garbage collection.

    Importing PyTorch, Ray and MLflow creates many long-lived objects. At the default threshold,
    scanning them takes seconds.
    """
    gc.set_threshold(_GC_THRESHOLD)


def trim_heap() -> None:
    """Return freed memory to the kernel."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc only.
        malloc_trim(0)
