"""Run a network's frozen layers once per image, with the outputs cached by the image's pixel hash.

`features/<network key>/` holds segments. A segment is `<key>.safetensors`, with a row for each of
some images, and `<key>.keys`, which lists their hashes and is written last.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from polydomain import storage
from polydomain.data.cache import HASH_DTYPE, PixelShard
from polydomain.data.cache_directories import FEATURE_DIRECTORY, Cache, derive_key
from polydomain.data.sample_table import ABSENT
from polydomain.errors import PolydomainError
from polydomain.events import Progress
from polydomain.models.folding import copy_for_inference
from polydomain.models.hardware import Hardware
from polydomain.models.layers import to_float_images
from polydomain.models.network import Network
from polydomain.models.novelty import compute_pixel_statistics
from polydomain.models.tensor_files import view_as_bytes
from polydomain.storage.object_store import MAX_PARALLEL_REQUESTS
from polydomain.stored_names import Key
from polydomain.training.array_store import ArrayFile, ArrayStore, map_tensor
from polydomain.training.worker import Worker

_CACHE_VERSION = 2
_FLOAT16_MAX = 65_504
_CHUNK_SIZE = 8192
_SEGMENT_READ_ERRORS = (OSError, ValueError, KeyError, MemoryError, OverflowError)
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Selection:
    """The rows of one segment that a job uses."""

    segment_key: str
    rows: np.ndarray
    shard_positions: np.ndarray
    """Where their images are, to compute them if the segment is unavailable."""


@dataclass(frozen=True)
class _RowView:
    """`array[rows]`, without reading it."""

    array: np.ndarray
    rows: np.ndarray

    def __getitem__(self, indices: Any) -> np.ndarray:
        return self.array[self.rows[indices]]


@dataclass(frozen=True)
class CachedOutputs:
    positions: np.ndarray
    """Each requested image's row in the concatenated files, or ABSENT."""
    selections: list[_Selection]
    open_selection: Callable[[_Selection, str], Any]

    def get_files(self, name: str) -> list[ArrayFile]:
        return [(partial(self.open_selection, s, name), len(s.rows)) for s in self.selections]

    def open_store(self, name: str) -> ArrayStore:
        return ArrayStore(self.get_files(name), self.positions, 0, _CPU)

    def read_chunks(self, name: str, indices: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield chunks of `indices` with their values, in file order."""
        if len(indices):
            store = self.open_store(name)
            order = self.positions[indices.numpy()].argsort(kind="stable")
            yield from ((chunk, store.take(chunk)) for chunk in indices[order].split(_CHUNK_SIZE))


def compute_cached_outputs(
    network: Network,
    shards: Sequence[PixelShard],
    shard_positions: np.ndarray,
    worker: Worker,
    *,
    with_features: bool,
) -> CachedOutputs:
    """Return the embeddings and pixel statistics of the images at `shard_positions`, which may be
    ABSENT. `with_features` adds the trunk's output. Ranks share the images that are not cached."""
    segments, group = _SegmentStore(network, shards, worker.hardware, with_features), worker.group
    positions, cached, missing = group.broadcast_from_rank_zero(
        lambda: segments.find_selections(shard_positions)
    )
    for index in range(group.rank, len(missing), group.world_size):
        worker.emit(Progress("embed", index, len(missing)))
        segments.write_segment(missing[index].shard_positions)
    segments.release_network()
    group.barrier()
    if missing:
        worker.emit(Progress("embed", len(missing), len(missing)))
    return CachedOutputs(positions, cached + missing, segments.open_selection)


class _SegmentStore:
    def __init__(
        self,
        network: Network,
        shards: Sequence[PixelShard],
        hardware: Hardware,
        with_features: bool,
    ) -> None:
        self._shards, self._offsets = shards, np.cumsum([0, *map(len, shards)])
        self._hardware, self._with_features = hardware, with_features
        self._with_statistics = not network.embeds_pixel_statistics
        self._get_network = cache(partial(copy_for_inference, network, bf16=hardware.bf16))
        self._cache, network_key = shards[0].cache, _hash_network(network, hardware, with_features)
        # An image can be reconstructed from a feature map, so maps are as temporary as pixels.
        has_maps = with_features and len(network.general.stages) > 0

        def prepare_directory(cache: Cache) -> str:
            root = cache.temporary_directory if has_maps else cache.persistent_directory
            cache.create_directory(directory := storage.join(root, FEATURE_DIRECTORY, network_key))
            return directory

        self._shared_directory = prepare_directory(self._cache)
        self._local_directory = prepare_directory(self._cache.get_local_mirror())

    def find_selections(
        self, shard_positions: np.ndarray
    ) -> tuple[np.ndarray, list[_Selection], list[_Selection]]:
        """Return `CachedOutputs.positions`, the selections that are cached, and those that are
        not."""
        requested = np.flatnonzero(shard_positions != ABSENT)
        all_hashes = np.concatenate([shard.pixel_hashes for shard in self._shards])
        hashes, first_indices, inverse = np.unique(
            all_hashes[shard_positions[requested]], return_index=True, return_inverse=True
        )
        sources = shard_positions[requested[first_indices]]
        output_rows, row_count = np.full(len(hashes), ABSENT), 0

        def select(segment_key: str, rows: np.ndarray, hash_indices: np.ndarray) -> _Selection:
            nonlocal row_count
            output_rows[hash_indices] = np.arange(row_count, row_count := row_count + len(rows))
            return _Selection(segment_key, rows, sources[hash_indices])

        cached = []
        for segment_key, keys in self._read_segment_keys() if len(hashes) else ():
            indices = np.searchsorted(hashes, keys).clip(max=len(hashes) - 1)
            rows = np.flatnonzero((hashes[indices] == keys) & (output_rows[indices] == ABSENT))
            if len(rows):
                cached.append(select(segment_key, rows, indices[rows]))
                self._write_keys(segment_key, keys)  # This updates its LRU timestamp.

        # One new segment for each shard that has missing images.
        indices = np.flatnonzero(output_rows == ABSENT)
        indices = indices[sources[indices].argsort()]
        missing = [
            select(_derive_segment_key(hashes[part]), np.arange(len(part)), part)
            for part in np.split(indices, np.searchsorted(sources[indices], self._offsets))
            if len(part)
        ]
        positions = np.full(len(shard_positions), ABSENT)
        positions[requested] = output_rows[inverse]
        return positions, cached, missing

    def open_selection(self, selection: _Selection, name: str) -> Any:
        """Memory-map the tensor `name`. A segment is recomputed if it was evicted or corrupted, or
        is on another machine's local disk."""
        with suppress(*_SEGMENT_READ_ERRORS):
            return _RowView(self._map_segment(selection.segment_key, name), selection.rows)
        segment_key = _derive_segment_key(self._gather_hashes(selection.shard_positions))
        with suppress(*_SEGMENT_READ_ERRORS):
            return self._map_segment(segment_key, name)
        self.write_segment(selection.shard_positions)
        return self._map_segment(segment_key, name)

    @torch.inference_mode()
    def write_segment(self, shard_positions: np.ndarray) -> None:
        image_size = self._shards[0].preprocessor.image_size
        batch_size = self._hardware.get_inference_batch_size(image_size)
        outputs = [
            self._compute_outputs(self._gather(batch, PixelShard.load_pixels))
            for batch in np.split(
                shard_positions, range(batch_size, len(shard_positions), batch_size)
            )
        ]
        content = save({name: torch.cat([part[name] for part in outputs]) for name in outputs[0]})
        keys = self._gather_hashes(shard_positions)
        segment_key = _derive_segment_key(keys)
        for directory in dict.fromkeys([self._local_directory, self._shared_directory]):
            storage.write_bytes(storage.join(directory, f"{segment_key}.safetensors"), content)
        self._write_keys(segment_key, keys)

    def release_network(self) -> None:
        """Free the inference copy. It is rebuilt if a segment must be recomputed."""
        self._get_network.cache_clear()

    def _compute_outputs(self, host_pixels: np.ndarray) -> dict[str, Tensor]:
        pixels = torch.from_numpy(host_pixels).to(self._hardware.device)
        network, images = self._get_network(), to_float_images(pixels)
        with self._hardware.autocast():
            if self._with_features:
                outputs = dict(zip((Key.FEATURES, Key.EMBEDDINGS), network(images), strict=True))
            else:
                outputs = {Key.EMBEDDINGS: network.embed(images)}
        outputs = {
            name: values.float().clamp(-_FLOAT16_MAX, _FLOAT16_MAX).half()
            for name, values in outputs.items()
        }
        if self._with_statistics:
            outputs[Key.PIXEL_STATISTICS] = compute_pixel_statistics(pixels)
        return {name: values.cpu().contiguous() for name, values in outputs.items()}

    def _gather_hashes(self, shard_positions: np.ndarray) -> np.ndarray:
        return self._gather(shard_positions, lambda shard: shard.pixel_hashes)

    def _gather(
        self, shard_positions: np.ndarray, get_rows: Callable[[PixelShard], np.ndarray]
    ) -> np.ndarray:
        """Return the rows at `shard_positions`, reading each consecutive run from its shard."""
        indices = np.searchsorted(self._offsets, shard_positions, side="right") - 1
        starts = np.flatnonzero(np.diff(indices, prepend=-1))
        runs = zip(indices[starts], np.split(shard_positions, starts[1:]), strict=True)
        return np.concatenate(
            [get_rows(self._shards[i])[run - self._offsets[i]] for i, run in runs]
        )

    def _map_segment(self, segment_key: str, name: str) -> np.ndarray:
        path, shared_location = (
            storage.join(directory, f"{segment_key}.safetensors")
            for directory in (self._local_directory, self._shared_directory)
        )
        is_remote = path != shared_location
        if is_remote and not storage.get_file_info(path) and storage.get_file_info(shared_location):
            storage.copy_file(shared_location, path)
        return map_tensor(path, name)

    def _read_segment_keys(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each complete segment's key and hashes."""

        def read_keys(segment_key: str) -> np.ndarray:
            with suppress(ValueError):  # The file was evicted meanwhile, or is truncated.
                location = storage.join(self._shared_directory, f"{segment_key}.keys")
                return np.frombuffer(storage.read_bytes(location), HASH_DTYPE)
            return np.empty(0, HASH_DTYPE)

        names = storage.list_files(self._shared_directory)
        segment_keys = [name.removesuffix(".keys") for name in names if name.endswith(".keys")]
        with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as pool:
            for segment_key, keys in zip(
                segment_keys, pool.map(read_keys, segment_keys), strict=True
            ):
                if _derive_segment_key(keys) == segment_key:
                    yield segment_key, keys

    def _write_keys(self, segment_key: str, keys: np.ndarray) -> None:
        with suppress(PolydomainError):  # A read-only cache is still usable.
            location = storage.join(self._shared_directory, f"{segment_key}.keys")
            storage.write_bytes(location, keys.tobytes())


def _derive_segment_key(pixel_hashes: np.ndarray) -> str:
    return derive_key(hashlib.sha256(pixel_hashes.tobytes()).hexdigest())


def _hash_network(network: Network, hardware: Hardware, with_features: bool) -> str:
    """Hash everything that determines the outputs. Only a frozen trunk contributes to them."""
    digest = hashlib.sha256()
    trunk = [network.trunk] if network.architecture.frozen else []
    for layers in (network.embedder, *trunk, network.base_stages):
        for tensor in layers.state_dict().values():
            digest.update(view_as_bytes(tensor))
    settings = (network.architecture.model_dump(), with_features, hardware.bf16, _CACHE_VERSION)
    return derive_key(digest.hexdigest(), settings)
