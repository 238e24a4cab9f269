"""Select a device and a precision."""

import ctypes
import math
import sys
from dataclasses import dataclass
from functools import cache

import torch

from polydomain.errors import PolydomainError
from polydomain.image_size import ImageSize, to_shape


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bf16: bool

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def get_inference_batch_size(self, image_size: ImageSize) -> int:
        """A CPU is fastest with 16 images, or as many more as keep the activations in its cache.
        The activations' memory is proportional to the pixel count, which is therefore limited."""
        is_cpu, pixel_count = self.device.type == "cpu", math.prod(to_shape(image_size))
        preferred_pixels, max_pixels = (1 << 18, 1 << 20) if is_cpu else (1 << 23, 1 << 23)
        batch_size = max(16, min(2048, preferred_pixels // pixel_count))
        return max(1, min(batch_size, max_pixels // pixel_count))


def select_hardware(device: str = "auto", precision: str = "auto") -> Hardware:
    if device not in ("auto", "cpu", "gpu") or precision not in ("auto", "fp32", "bf16"):
        raise PolydomainError("The device is auto, cpu or gpu; the precision auto, fp32 or bf16.")
    _configure_allocator()
    if device != "cpu" and torch.cuda.is_available():
        torch_device = torch.device("cuda", torch.cuda.current_device())
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device == "gpu":
        raise PolydomainError("A GPU was asked for, but PyTorch finds none on this machine.")
    else:
        torch_device = torch.device("cpu")
        has_bf16 = torch.cpu._is_avx512_bf16_supported()
    return Hardware(torch_device, has_bf16 if precision == "auto" else precision == "bf16")


@cache
def _configure_allocator() -> None:
    """Make glibc reuse freed memory. Returning activations to the kernel costs 25% of a step."""
    if sys.platform == "linux":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 128 << 20)
        libc.mallopt(trim_threshold, 512 << 20)
