"""Decode pieces into shards, which are cached so that each image is decoded once per job.

A shard is the files `v1/<key>.*` in the cache's temporary directory: pixels, thumbnails, and a
record of hashes and errors.
"""

import hashlib
import io
import json
import math
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from polydomain import storage
from polydomain.data.cache_directories import (
    CACHE_VARIABLE,
    SHARD_DIRECTORY,
    Cache,
    derive_key,
    get_user_cache,
)
from polydomain.data.near_duplicates import compute_thumbnails
from polydomain.data.pieces import Piece, UnreadableImage
from polydomain.data.preprocessor import Preprocessor
from polydomain.errors import PolydomainError
from polydomain.image_size import is_sized_in_bytes

HASH_DTYPE = np.dtype("S16")
"""The first 16 bytes of a SHA-256 digest. An unreadable image has the empty hash."""

_MAX_SHARD_BYTES = 128 << 20
_PIXELS_SUFFIX, _THUMBNAILS_SUFFIX, _RECORD_SUFFIX = "pixels.npy", "thumbnails.npy", "rows.json"


@dataclass(frozen=True)
class DecodedImages:
    pixels: np.ndarray
    """uint8 of shape (n, height, width, 3); zeros where unreadable."""
    errors: list[str | None]
    is_retryable: bool = False
    """Whether an existing file could not be read, so that a retry may succeed."""

    def hash_pixels(self) -> np.ndarray:
        rows = zip(self.pixels, self.errors, strict=True)
        return np.array([b"" if error else _hash(image.data) for image, error in rows], HASH_DTYPE)


@dataclass(frozen=True, eq=False)
class PixelShard:
    """What a worker needs to load one piece's pixels. Its per-image data is in arrays, which Ray
    shares between processes instead of copying."""

    key: str
    cache: Cache
    preprocessor: Preprocessor
    pixel_hashes: np.ndarray = field(repr=False)
    pickled_piece: np.ndarray = field(repr=False)

    def __len__(self) -> int:
        return len(self.pixel_hashes)

    def load_pixels(self) -> np.ndarray:
        """Return a read-only memory map of shape (n, height, width, 3)."""
        path = _prepare_location(self.cache.get_local_mirror(), self.key, _PIXELS_SUFFIX)
        with suppress(OSError, ValueError, EOFError):
            return np.load(path, mmap_mode="r")
        shared_location = _prepare_location(self.cache, self.key, _PIXELS_SUFFIX)
        if storage.is_remote(shared_location) and storage.get_file_info(shared_location):
            storage.copy_file(shared_location, path)
        else:  # Another job evicted the file, or it is on another machine's local disk.
            decoded = decode_piece(pickle.loads(self.pickled_piece.data), self.preprocessor)
            is_changed = (decoded.hash_pixels() != self.pixel_hashes) & (self.pixel_hashes != b"")
            if is_changed.any():
                raise PolydomainError(
                    f"Pixel hash mismatch for {is_changed.sum():,} of {len(self):,} images. "
                    "The files were modified or deleted after ingestion. Rerun the command."
                )
            _save_array(decoded.pixels, path)
        return np.load(path, mmap_mode="r")


@dataclass(frozen=True, eq=False)
class Shard(PixelShard):
    """With what only the driver needs."""

    content_hashes: np.ndarray = field(repr=False)
    """Of the encoded files, so they do not depend on the preprocessor."""
    errors: list[str | None] = field(repr=False)
    thumbnails: np.ndarray = field(repr=False)

    def to_pixel_shard(self) -> PixelShard:
        return PixelShard(
            self.key, self.cache, self.preprocessor, self.pixel_hashes, self.pickled_piece
        )


type Mapper = Callable[[Callable[[Piece], Shard], list[Piece]], Iterable[Shard]]


def decode_piece(piece: Piece, preprocessor: Preprocessor) -> DecodedImages:
    return decode_rows(piece.read(), len(piece), preprocessor)


def decode_rows(
    rows: Iterable[bytes | UnreadableImage], row_count: int, preprocessor: Preprocessor
) -> DecodedImages:
    pixels = np.zeros((row_count, *preprocessor.output_shape), np.uint8)
    errors: list[str | None] = [None] * row_count
    is_retryable = False
    for index, content in enumerate(rows):
        if isinstance(content, UnreadableImage):
            errors[index] = content.reason
            is_retryable |= content.is_retryable
            continue
        try:
            pixels[index] = preprocessor(content)
        except PolydomainError as error:
            errors[index] = str(error)
    return DecodedImages(pixels, errors, is_retryable)


def split_for_shards(pieces: Sequence[Piece], preprocessor: Preprocessor) -> list[Piece]:
    """Split each piece whose decoded pixels would exceed the size limit of a shard."""
    if not is_sized_in_bytes(preprocessor.image_size):
        return list(pieces)
    row_count = _MAX_SHARD_BYTES // math.prod(preprocessor.output_shape)
    return [part for piece in pieces for part in piece.split(row_count)]


def ingest_pieces(
    pieces: Sequence[Piece], preprocessor: Preprocessor, cache: Cache, mapper: Mapper
) -> list[Shard]:
    """Return one shard per piece. `mapper` is called only for pieces that are not cached."""
    files = storage.list_file_infos(storage.join(cache.temporary_directory, SHARD_DIRECTORY))
    shards = [_load_shard(piece, preprocessor, cache, files) for piece in pieces]
    missing_pieces = [piece for piece, shard in zip(pieces, shards, strict=True) if shard is None]
    create_shard = partial(_create_shard, preprocessor=preprocessor, cache=cache)
    new_shards = iter(list(mapper(create_shard, missing_pieces)) if missing_pieces else ())
    return [next(new_shards) if shard is None else shard for shard in shards]


def get_local_copy(location: str) -> str:
    """Return a local path of a safetensors file. A remote file is downloaded into the cache."""
    if (info := storage.get_file_info(location)) is None:
        raise PolydomainError(f"{location} is missing.")
    if not storage.is_remote(location):
        return location
    cache = Cache(get_default_cache()).get_local_mirror()
    path = _prepare_location(cache, derive_key(location, info.version), "copy.safetensors")
    if not storage.get_file_info(path):
        storage.copy_file(location, path)
    return path


def get_default_cache() -> str:
    directory = storage.make_absolute(os.environ.get(CACHE_VARIABLE) or get_user_cache())
    Cache(directory).create_directory(directory)
    return directory


def _hash(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).digest()[: HASH_DTYPE.itemsize]


def _derive_shard_key(piece: Piece, preprocessor: Preprocessor, *extra_parts: object) -> str:
    return derive_key(preprocessor.model_dump(), piece.get_fingerprint(), *extra_parts)


def _prepare_location(cache: Cache, key: str, suffix: str) -> str:
    """Return the location of a shard's file, and create its directory."""
    directory = storage.join(cache.temporary_directory, SHARD_DIRECTORY)
    cache.create_directory(directory)
    return storage.join(directory, f"{key}.{suffix}")


def _pickle_piece(piece: Piece) -> np.ndarray:
    return np.frombuffer(pickle.dumps(piece), np.uint8)


def _load_shard(
    piece: Piece,
    preprocessor: Preprocessor,
    cache: Cache,
    files: Mapping[str, storage.FileInfo | None],
) -> Shard | None:
    """Return None if the shard is missing, corrupt or partially evicted."""
    key = _derive_shard_key(piece, preprocessor)
    pixel_file = files.get(f"{key}.{_PIXELS_SUFFIX}")
    if pixel_file is None or pixel_file.size <= len(piece) * math.prod(preprocessor.output_shape):
        return None
    location = _prepare_location(cache, key, _RECORD_SUFFIX)
    try:
        record_bytes = storage.read_bytes(location)
        record = json.loads(record_bytes)
        pixel_hashes, content_hashes = (
            np.frombuffer(bytes.fromhex(record[name]), HASH_DTYPE)
            for name in ("pixel_hashes", "content_hashes")
        )
        errors = list(record["errors"])
        content = storage.read_bytes(_prepare_location(cache, key, _THUMBNAILS_SUFFIX))
        thumbnails = np.load(io.BytesIO(content))
    except (ValueError, KeyError, TypeError, EOFError):
        return None
    if not len(pixel_hashes) == len(content_hashes) == len(errors) == len(thumbnails) == len(piece):
        return None
    # Rewriting the record updates the entry's LRU timestamp. A read-only cache is still usable.
    with suppress(PolydomainError):
        storage.write_bytes(location, record_bytes)
    return Shard(
        key,
        cache,
        preprocessor,
        pixel_hashes,
        _pickle_piece(piece),
        content_hashes,
        errors,
        thumbnails,
    )


def _create_shard(piece: Piece, preprocessor: Preprocessor, cache: Cache) -> Shard:
    content_hashes = np.zeros(len(piece), HASH_DTYPE)

    def read_and_hash() -> Iterator[bytes | UnreadableImage]:
        for index, content in enumerate(piece.read()):
            if not isinstance(content, UnreadableImage):
                content_hashes[index] = _hash(content)
            yield content

    decoded = decode_rows(read_and_hash(), len(piece), preprocessor)
    # A retryable error changes the key, so that the next run misses the cache and retries.
    key = _derive_shard_key(
        piece, preprocessor, *([decoded.errors] if decoded.is_retryable else [])
    )
    pixel_hashes, thumbnails = decoded.hash_pixels(), compute_thumbnails(decoded.pixels)
    _save_array(decoded.pixels, _prepare_location(cache, key, _PIXELS_SUFFIX))
    _save_array(thumbnails, _prepare_location(cache, key, _THUMBNAILS_SUFFIX))
    record = {
        "pixel_hashes": pixel_hashes.tobytes().hex(),
        "content_hashes": content_hashes.tobytes().hex(),
        "errors": decoded.errors,
    }
    storage.write_bytes(_prepare_location(cache, key, _RECORD_SUFFIX), json.dumps(record).encode())
    return Shard(
        key,
        cache,
        preprocessor,
        pixel_hashes,
        _pickle_piece(piece),
        content_hashes,
        decoded.errors,
        thumbnails,
    )


def _save_array(array: np.ndarray, location: str) -> None:
    with storage.open_writer(location) as file:
        np.save(file, array, allow_pickle=False)
