"""Random access to per-sample arrays that are spread over many files."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

type ArrayFile = tuple[Callable[[], np.ndarray], int]
"""A function that memory-maps one file, and the file's row count."""

_DTYPES = {"F16": np.float16, "F32": np.float32}
_MIN_SAMPLES_PER_CLASS = 20


def select_stratified_indices(mask: np.ndarray, labels: np.ndarray, count: int) -> Tensor:
    """Return about `count` of the samples in `mask`: of each class in proportion to its size, with
    a minimum for rare classes."""
    indices = select_indices(mask)
    selected_labels = torch.tensor(labels[indices.numpy()]).long()
    class_counts = selected_labels.bincount()
    quotas = (class_counts * count / len(indices)).ceil().clamp_min(_MIN_SAMPLES_PER_CLASS).int()
    by_class = indices[selected_labels.argsort(stable=True)].split(class_counts.tolist())
    selected = [part[:quota] for part, quota in zip(by_class, quotas, strict=True)]
    return torch.cat(selected).sort().values


class ArrayStore:
    """Sample i is row `positions[i]` of the concatenated `files`; at a negative position it reads
    as zeros. All samples stay on `device` if they fit `budget_bytes`. Otherwise each `take` maps
    and releases the files that it needs, so memory does not grow with the data."""

    def __init__(
        self,
        files: Sequence[ArrayFile],
        positions: np.ndarray,
        budget_bytes: float,
        device: torch.device,
    ) -> None:
        self._openers = [opener for opener, _ in files]
        self._offsets = np.cumsum([0, *(row_count for _, row_count in files)])
        self._positions, self._device = positions, device
        # The file of an available sample is needed anyway; another may be costly to fetch.
        file_index = np.searchsorted(self._offsets, positions.max(initial=0), side="right") - 1
        first_row = self._openers[file_index]()[:1]
        self.shape, self._dtype = first_row.shape[1:], first_row.dtype
        fits_budget = len(positions) * first_row.nbytes <= budget_bytes
        self._resident = self._read(np.arange(len(positions))) if fits_budget else None

    @property
    def is_resident(self) -> bool:
        return self._resident is not None

    @property
    def is_available(self) -> np.ndarray:
        return self._positions >= 0

    def take(self, indices: Tensor) -> Tensor:
        if self._resident is None:
            return self._read(indices.numpy())
        return self._resident.index_select(0, indices.to(self._device, non_blocking=True))

    def _read(self, indices: np.ndarray) -> Tensor:
        positions = self._positions[indices]
        result = np.zeros((len(indices), *self.shape), self._dtype)
        order = positions.argsort()
        bounds = np.searchsorted(positions[order], self._offsets)
        for file_index in np.flatnonzero(np.diff(bounds)):
            selected = order[bounds[file_index] : bounds[file_index + 1]]
            array = self._openers[file_index]()
            result[selected] = array[positions[selected] - self._offsets[file_index]]
        return torch.from_numpy(result).to(self._device)


def select_indices(mask: np.ndarray, max_count: int | None = None) -> Tensor:
    """Return the indices of the samples in `mask`. With `max_count`, they are a uniform random
    subsample, because a `SampleTable` is sorted by hash."""
    return torch.from_numpy(np.flatnonzero(mask)[:max_count])


def map_tensor(path: str, name: str) -> np.ndarray:
    """Memory-map a float tensor of a safetensors file. The library's reader would copy it."""
    with Path(path).open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        entry = json.loads(file.read(header_size))[name]
    offset = 8 + header_size + entry["data_offsets"][0]
    return np.memmap(path, _DTYPES[entry["dtype"]], "r", offset, tuple(entry["shape"]))
