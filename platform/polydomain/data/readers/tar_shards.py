"""Listing a tar archive's members within limits, and reading them by byte offset."""

import gzip
import io
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any, NamedTuple

from polydomain import storage
from polydomain.data.images import MAX_FILE_BYTES
from polydomain.data.pieces import Piece, UnreadableImage
from polydomain.data.readers.table import (
    translate_errors,
)
from polydomain.errors import PolydomainError

_GZIP_SUFFIXES = (".tar.gz", ".tgz")
TAR_SUFFIXES = (".tar", *_GZIP_SUFFIXES)

MAX_SHARD_MEMBERS = 200_000
MAX_EXPANDED_BYTES = 2**31
"""Applies to gzip shards, which are decompressed from the start for each piece."""

MAX_ANNOTATION_BYTES = 2**20
"""Applies to one member's tar headers and to one annotation file."""

MAX_TOTAL_ANNOTATION_BYTES = 2**28

_FORMAT_NAME = "a WebDataset shard"
_REMOTE_BUFFER_BYTES = 4 * 2**20


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    """-1 for a link or a sparse file, whose content is not at `offset`."""


@dataclass(frozen=True)
class TarPiece:
    location: str
    version: str
    byte_ranges: tuple[tuple[int, int], ...]
    """The offset and size of each row's image in the uncompressed archive."""

    def __len__(self) -> int:
        return len(self.byte_ranges)

    def get_fingerprint(self) -> str:
        return ascii((self.location, self.version, self.byte_ranges))

    def read(self) -> Iterator[bytes | UnreadableImage]:
        with open_shard(self.location) as file:
            for offset, size in self.byte_ranges:
                if size < 0:
                    yield UnreadableImage("the tar member is not a regular file")
                elif size > MAX_FILE_BYTES:
                    yield UnreadableImage(
                        f"the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB"
                    )
                else:
                    file.seek(offset)
                    if len(data := file.read(size)) < size:
                        raise PolydomainError(f"{self.location} changed while it was being read.")
                    yield data

    def sample(self, count: int) -> Iterator[bytes | UnreadableImage]:
        return replace(self, byte_ranges=self.byte_ranges[:count]).read()

    def split(self, row_count: int) -> list[Piece]:
        return [replace(self, byte_ranges=part) for part in batched(self.byte_ranges, row_count)]


class LimitedReader:
    """Limits the bytes read for headers and annotations, which `tarfile` loads at any size."""

    def __init__(self, file: io.BufferedIOBase, location: str) -> None:
        self.seek, self.tell = file.seek, file.tell
        self._file, self._location = file, location
        self.member_byte_count = self._total_byte_count = 0

    def read(self, size: int) -> bytes:
        self.member_byte_count += size
        self._total_byte_count += size
        description = "bytes of headers and annotations"
        if size < 0:
            raise tarfile.ReadError("negative member size")
        _validate_limit(
            self.member_byte_count,
            MAX_ANNOTATION_BYTES,
            f"{description} per member",
            self._location,
        )
        _validate_limit(
            self._total_byte_count, MAX_TOTAL_ANNOTATION_BYTES, description, self._location
        )
        return self._file.read(size)


def iterate_members(reader: Any, location: str) -> Iterator[Member]:
    with tarfile.open(fileobj=reader, mode="r:") as archive:
        for member_count, info in enumerate(archive, 1):
            _validate_limit(member_count, MAX_SHARD_MEMBERS, "members", location)
            if location.lower().endswith(_GZIP_SUFFIXES):
                _validate_limit(archive.offset, MAX_EXPANDED_BYTES, "bytes when expanded", location)
            name = info.name.removeprefix("./")
            is_hidden = any(part.startswith((".", "__MACOSX")) for part in name.split("/"))
            if not info.isdir() and not is_hidden:
                is_regular = info.isreg() and not info.issparse()
                yield Member(name, info.offset_data, info.size if is_regular else -1)
            reader.member_byte_count = 0
        # `tarfile` stops silently at a corrupt or missing header, and at an end marker mid-file.
        reader.seek(archive.offset)
        trailer = reader.read(MAX_ANNOTATION_BYTES // 2)
        if len(trailer) < tarfile.BLOCKSIZE or any(trailer):
            raise tarfile.ReadError(
                f"truncated, corrupt or concatenated at byte {archive.offset:,}"
            )


def _validate_limit(count: int, limit: int, unit: str, location: str) -> None:
    if count > limit:
        raise PolydomainError(f"{location} exceeds the WebDataset shard limit of {limit:,} {unit}.")


@contextmanager
def open_shard(location: str) -> Iterator[io.BufferedIOBase]:
    with translate_errors(location, _FORMAT_NAME), ExitStack() as stack:
        file: Any = stack.enter_context(storage.open_reader(location))
        if storage.is_remote(location):  # Otherwise each header costs one request.
            file = stack.enter_context(io.BufferedReader(file, _REMOTE_BUFFER_BYTES))
        if location.lower().endswith(_GZIP_SUFFIXES):
            file = stack.enter_context(gzip.GzipFile(fileobj=file))
        yield file
