"""Files on a local disk, S3, Cloud Storage or the Hugging Face Hub. A location is a string.

Remote requests are retried as `retries` specifies, and then raise `UnreachableError`.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO

from polydomain.errors import PolydomainError
from polydomain.storage.base import FileInfo, FileSystem
from polydomain.storage.gcs import GcsClient
from polydomain.storage.hub import HubFileSystem
from polydomain.storage.local import LocalFileSystem
from polydomain.storage.locations import format_location as format_location
from polydomain.storage.locations import get_parent as get_parent
from polydomain.storage.locations import join as join
from polydomain.storage.locations import resolve_relative as resolve_relative
from polydomain.storage.locations import validate_location as validate_location
from polydomain.storage.object_store import ObjectStore
from polydomain.storage.s3 import S3Client

_LOCAL = LocalFileSystem()
_REMOTE_BY_SCHEME: dict[str, FileSystem] = {
    "s3": ObjectStore(S3Client),
    "gs": ObjectStore(GcsClient),
    "hf": HubFileSystem(),
}


def get_file_system(location: str) -> FileSystem:
    scheme, separator, _ = location.partition("://")
    return _REMOTE_BY_SCHEME.get(scheme, _LOCAL) if separator else _LOCAL


def is_remote(location: str) -> bool:
    return get_file_system(location) is not _LOCAL


def make_absolute(location: str) -> str:
    """`location` independent of the working directory, and without a trailing slash."""
    if "://" in location and not is_remote(location):
        raise PolydomainError(
            f"Cannot use {format_location(location)}: "
            "give a local path or an s3://, gs:// or hf:// URI."
        )
    return get_file_system(location).make_absolute(location)


def exists(location: str) -> bool:
    """Whether there is a file or a directory at `location`."""
    return get_file_system(location).exists(location)


def get_file_info(location: str) -> FileInfo | None:
    """None unless `location` is a regular file."""
    return get_file_system(location).get_file_info(location)


def get_file_infos(locations: Sequence[str]) -> list[FileInfo | None]:
    """`file_info` of each location, with batched remote requests."""
    by_file_system = defaultdict(list)
    for location in locations:
        by_file_system[get_file_system(location)].append(location)
    infos: dict[str, FileInfo | None] = {}
    for file_system, batch in by_file_system.items():
        infos |= file_system.get_file_infos(batch)
    return [infos.get(location) for location in locations]


def list_files(location: str) -> list[str]:
    """The sorted relative paths of all files under a directory. Empty if it does not exist."""
    return list(list_file_infos(location))


def list_file_infos(location: str) -> dict[str, FileInfo | None]:
    """`list_files` with each file's `FileInfo`, which is None for a broken symlink."""
    return dict(sorted(get_file_system(location).list_file_infos(location).items()))


def is_same_file(first: str, second: str) -> bool:
    """Whether two absolute locations name one file, including through symbolic or hard links."""
    return get_file_system(first).is_same_file(first, second)


def read_bytes(location: str) -> bytes:
    return get_file_system(location).read_bytes(location)


def open_reader(location: str) -> BinaryIO:
    """A seekable file, for reading parts of a large one."""
    return get_file_system(location).open_reader(location)


def validate_writable(location: str) -> None:
    """Raise if the scheme of `location` is read-only. Permissions are not checked."""
    get_file_system(location).validate_writable(location)


def write_bytes(location: str, data: bytes) -> None:
    write_parts(location, [data])


def write_parts(location: str, parts: Iterable[bytes | memoryview]) -> None:
    """Write the concatenation of `parts` atomically."""
    # Without fsync, a crash could leave the new name with no content.
    with get_file_system(location).open_writer(location, fsync=True) as file:
        for part in parts:
            file.write(part)


def open_writer(location: str) -> AbstractContextManager[BinaryIO]:
    """An atomic write: `location` is replaced when the block ends, and unchanged if it raises."""
    return get_file_system(location).open_writer(location, fsync=False)


def create_exclusive(location: str, data: bytes) -> bool:
    """Create `location` unless it exists. Of concurrent callers, at most one gets True.

    A retry after a lost response returns False, so compare the content to identify the creator.
    """
    return get_file_system(location).create_exclusive(location, data)


def copy_file(source: str, destination: str) -> None:
    with open_writer(destination) as writer:
        get_file_system(source).download(source, writer)


def remove_file(location: str) -> None:
    get_file_system(location).remove_file(location)


def remove_tree(location: str) -> None:
    """Remove a directory recursively, if it exists. Symlinks are removed, not followed."""
    get_file_system(location).remove_tree(location)
