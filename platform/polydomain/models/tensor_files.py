"""Stream tensors to a safetensors file."""

import json
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_ALIGNMENT = 8


def encode_tensors(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """Yield the file's content in parts. The library's `save` holds two more copies of all tensors
    in memory, and its `save_file` needs a local path."""
    # The widest types come first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    entries, offset = {}, 0
    for name in names:
        tensor = tensors[name]
        entries[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (offset, offset := offset + tensor.nbytes),
        }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    yield len(header).to_bytes(8, "little") + header
    yield from (view_as_bytes(tensors[name]) for name in names)


def view_as_bytes(tensor: Tensor) -> memoryview:
    """Return the values in row-major order. A contiguous CPU tensor is not copied."""
    values = tensor.detach().cpu().contiguous()
    return values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data
