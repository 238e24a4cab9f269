"""Checkpoints of an unfinished job: one atomically written safetensors file per name."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from polydomain import storage
from polydomain.errors import PolydomainError
from polydomain.migrations import migrate_checkpoint
from polydomain.models.serialization import (
    check_version,
    flatten_tensor_groups,
    select_tensor_group,
)
from polydomain.models.tensor_files import encode_tensors
from polydomain.stored_names import FORMAT_VERSION, Key

TensorGroups = Mapping[str, Mapping[str, Tensor]]


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, Tensor]
    metadata: dict[str, Any]

    @classmethod
    def from_groups(cls, groups: TensorGroups, metadata: Mapping[str, Any] | None = None) -> Self:
        return cls(flatten_tensor_groups(groups), dict(metadata or {}))

    def __getitem__(self, group: str) -> dict[str, Tensor]:
        return select_tensor_group(self.tensors, group)


def write_checkpoint(location: str, checkpoint: Checkpoint) -> None:
    metadata = json.dumps({**checkpoint.metadata, Key.FORMAT_VERSION: FORMAT_VERSION}).encode()
    encoded = torch.frombuffer(bytearray(metadata), dtype=torch.uint8)
    storage.write_parts(location, encode_tensors(checkpoint.tensors | {Key.METADATA: encoded}))


def read_checkpoint(location: str) -> Checkpoint:
    content = storage.read_bytes(location)
    try:
        tensors = load(content)
        metadata = json.loads(tensors.pop(Key.METADATA).numpy().tobytes())
    except (SafetensorError, KeyError, ValueError) as error:
        raise PolydomainError(f"{location} is damaged.") from error
    version = metadata.pop(Key.FORMAT_VERSION)
    check_version(version, location)
    return Checkpoint(*migrate_checkpoint(version, tensors, metadata))


@dataclass(frozen=True)
class CheckpointManager:
    directory: str | None = None
    """None disables checkpoints."""
    is_writer: bool = True
    """Only rank 0 writes."""

    @property
    def is_saving(self) -> bool:
        return self.directory is not None and self.is_writer

    def save(self, name: str, checkpoint: Checkpoint) -> None:
        if self.is_saving:
            write_checkpoint(self._get_location(name), checkpoint)

    def load(self, name: str) -> Checkpoint | None:
        if self.directory and storage.get_file_info(self._get_location(name)):
            return read_checkpoint(self._get_location(name))
        return None

    def get_subdirectory(self, name: str) -> Self:
        return replace(self, directory=self.directory and storage.join(self.directory, name))

    def remove_all(self) -> None:
        if self.is_saving:
            storage.remove_tree(str(self.directory))

    def _get_location(self, name: str) -> str:
        return storage.join(str(self.directory), f"{name}.safetensors")


def to_tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.tensor(values) for name, values in arrays.items()}


def to_arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: values.numpy() for name, values in tensors.items()}
