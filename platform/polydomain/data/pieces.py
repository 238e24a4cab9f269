"""Pieces: picklable ranges of consecutive rows, whose encoded images any worker can read."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched
from typing import Protocol

from polydomain import storage
from polydomain.data.images import MAX_FILE_BYTES
from polydomain.errors import PolydomainError, UnreachableError

_DOWNLOAD_THREAD_COUNT = 8


@dataclass(frozen=True)
class UnreadableImage:
    """The result of reading a row whose image bytes are unavailable."""

    reason: str
    is_retryable: bool = False
    """Whether the file exists, so that a retry may succeed."""


class Piece(Protocol):
    def __len__(self) -> int: ...

    def get_fingerprint(self) -> str:
        """Return a string that changes whenever the images change."""

    def read(self) -> Iterator[bytes | UnreadableImage]:
        """Yield each row's encoded image, in order."""

    def sample(self, count: int) -> Iterator[bytes | UnreadableImage]:
        """Yield up to `count` images without reading the whole piece."""

    def split(self, row_count: int) -> Sequence["Piece"]:
        """Return consecutive pieces of at most `row_count` rows that cover this one."""


@dataclass(frozen=True, slots=True)
class ImageFile:
    location: str
    info: storage.FileInfo | None

    def get_fingerprint(self) -> str:
        return ascii((self.location, self.info and self.info.version))

    def read(self) -> bytes | UnreadableImage:
        if not self.location:
            return UnreadableImage("the row has no image")
        if "://" in self.location and not storage.is_remote(self.location):
            return UnreadableImage(
                "unsupported URL scheme: only local paths and object store URLs are read"
            )
        if self.info is None:
            return UnreadableImage(f"file not found: {escape_surrogates(self.location)}")
        if self.info.size > MAX_FILE_BYTES:
            return UnreadableImage(
                f"the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB"
            )
        try:
            return storage.read_bytes(self.location)
        except UnreachableError:  # An outage is a failure of the job, not of this row.
            raise
        except PolydomainError as error:
            return UnreadableImage(escape_surrogates(str(error)), is_retryable=True)


@dataclass(frozen=True)
class FilePiece:
    files: tuple[ImageFile, ...]

    def __len__(self) -> int:
        return len(self.files)

    def get_fingerprint(self) -> str:
        return "".join(file.get_fingerprint() for file in self.files)

    def read(self) -> Iterator[bytes | UnreadableImage]:
        if any(storage.is_remote(file.location) for file in self.files):
            return _prefetch_images(self.files)
        return map(ImageFile.read, self.files)

    def sample(self, count: int) -> Iterator[bytes | UnreadableImage]:
        return FilePiece(tuple(select_evenly(self.files, count))).read()

    def split(self, row_count: int) -> list[Piece]:
        return [FilePiece(files) for files in batched(self.files, row_count)]


def get_piece_row_count(mean_bytes: float) -> int:
    """Return 256 for photos and up to 2,048 for small images.

    The thresholds are coarse so that a few modified files do not move piece boundaries, which
    would invalidate the cache entries of other pieces.
    """
    return 2048 if mean_bytes < 2048 else 512 if mean_bytes < 8192 else 256


def build_file_pieces(files: Sequence[ImageFile]) -> list[Piece]:
    total_bytes = sum(file.info.size for file in files if file.info)
    return FilePiece(tuple(files)).split(get_piece_row_count(total_bytes / max(len(files), 1)))


def select_evenly(items: Sequence, count: int) -> list:
    """Return up to `count` evenly spaced items."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def escape_surrogates(text: str) -> str:
    """Escape the surrogates of a non-UTF-8 file name, which output tables cannot encode."""
    return text.encode(errors="backslashreplace").decode()


def _prefetch_images(files: Sequence[ImageFile]) -> Iterator[bytes | UnreadableImage]:
    """Read concurrently to hide object store latency, with a bounded number of pending reads."""
    with ThreadPoolExecutor(_DOWNLOAD_THREAD_COUNT) as pool:
        pending: deque[Future[bytes | UnreadableImage]] = deque()
        for file in files:
            pending.append(pool.submit(file.read))
            if len(pending) > 2 * _DOWNLOAD_THREAD_COUNT:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
