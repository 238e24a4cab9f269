"""Reading the columns of a Parquet file, and its embedded images in pieces."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched, islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from polydomain import storage
from polydomain.data.pieces import (
    ImageFile,
    Piece,
    UnreadableImage,
    get_piece_row_count,
)
from polydomain.data.readers.table import (
    translate_errors,
)
from polydomain.errors import PolydomainError

_BATCH_SIZE = 64

# Parquet cannot seek inside a row group. Each thread caches the stream of its last piece, so a
# worker that reads pieces in order decodes a large row group once.
_thread_state = threading.local()


@dataclass(frozen=True)
class ParquetPiece:
    location: str
    version: str
    column: str
    start: int
    stop: int
    linked_files: Mapping[int, ImageFile]
    """The file of each row that has a path instead of bytes, by row index."""

    excluded_rows: tuple[int, ...] = ()
    """The sorted rows in `start:stop` that belong to an excluded split."""

    def __len__(self) -> int:
        return self.stop - self.start - len(self.excluded_rows)

    def get_fingerprint(self) -> str:
        file_identities = [file.get_fingerprint() for file in self.linked_files.values()]
        source = (self.location, self.version, self.column)
        return ascii((*source, self.start, self.stop, file_identities, *self.excluded_rows))

    def read(self) -> Iterator[bytes | UnreadableImage]:
        stream = vars(_thread_state).pop("stream", None)
        if stream is None or not stream.can_continue_with(self):
            stream = _ColumnStream(self)
        for row in sorted(set(range(self.start, self.stop)).difference(self.excluded_rows)):
            data = stream.read(row)
            if data is None:
                yield self.linked_files.get(row, ImageFile("", None)).read()
            else:
                yield data
        if self.stop < stream.row_group_starts[-1]:
            _thread_state.stream = stream

    def sample(self, count: int) -> Iterator[bytes | UnreadableImage]:
        return islice(self.read(), count)

    def split(self, row_count: int) -> list[Piece]:
        excluded_rows, links = set(self.excluded_rows), self.linked_files
        pieces = [
            replace(
                self,
                start=rows[0],
                stop=rows[-1] + 1,
                linked_files={row: links[row] for row in rows if row in links},
                excluded_rows=tuple(row for row in rows if row in excluded_rows),
            )
            for rows in batched(range(self.start, self.stop), row_count)
        ]
        return [piece for piece in pieces if len(piece)]


class _ColumnStream:
    """A forward-only reader of one column, starting at the row group of a piece's first row."""

    def __init__(self, piece: ParquetPiece) -> None:
        self._location = piece.location
        self._key = _get_stream_key(piece)
        with translate_errors(piece.location, "Parquet"):
            file = open_parquet(piece.location)
        self.row_group_starts = [0]
        for group in range(file.num_row_groups):
            self.row_group_starts.append(
                self.row_group_starts[-1] + file.metadata.row_group(group).num_rows
            )
        first_group_index = self._get_row_group_index(piece.start)
        self._position = self.row_group_starts[first_group_index]
        self._cell_iterator = _iterate_cells(
            file, piece.column, range(first_group_index, file.num_row_groups)
        )

    def can_continue_with(self, piece: ParquetPiece) -> bool:
        if self._key != _get_stream_key(piece):
            return False
        return (
            self.row_group_starts[self._get_row_group_index(piece.start)]
            <= self._position
            <= piece.start
        )

    def read(self, row: int) -> bytes | None:
        with translate_errors(self._location, "Parquet"):
            cells = list(
                islice(self._cell_iterator, row - self._position, row - self._position + 1)
            )
        if not cells:
            raise PolydomainError(f"{self._location} changed while it was being read.")
        self._position = row + 1
        return cells[0]

    def _get_row_group_index(self, row: int) -> int:
        return sum(start <= row for start in self.row_group_starts) - 1


def _get_stream_key(piece: ParquetPiece) -> tuple[str, str, str, int]:
    """Include the process id, because forked processes would share the file offset."""
    return piece.location, piece.version, piece.column, os.getpid()


def split_piece(whole_file: ParquetPiece, included_rows: set[int], byte_count: int) -> list[Piece]:
    excluded_rows = tuple(row for row in range(whole_file.stop) if row not in included_rows)
    piece_size = get_piece_row_count(byte_count / max(whole_file.stop, 1))
    return replace(whole_file, excluded_rows=excluded_rows).split(piece_size)


def measure_column(file: pq.ParquetFile, column: str) -> tuple[int, list[int]]:
    """Return the column's size in bytes and its null rows, from the footer where possible."""
    byte_count, null_rows, start = 0, [], 0
    column_index = [leaf.path for leaf in file.schema].index(column)
    for group in range(file.num_row_groups):
        chunk = file.metadata.row_group(group).column(column_index)
        byte_count += chunk.total_uncompressed_size
        statistics = chunk.statistics
        if statistics is None or not statistics.has_null_count or statistics.null_count:
            cells = enumerate(_iterate_cells(file, column, [group]), start)
            null_rows += [row for row, cell in cells if cell is None]
        start += file.metadata.row_group(group).num_rows
    return byte_count, null_rows


def open_parquet(location: str, metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
    # With a buffer, pages are read on demand instead of a whole row group at once.
    return pq.ParquetFile(
        storage.open_reader(location), metadata=metadata, buffer_size=4 * 2**20, pre_buffer=False
    )


def read_values(file: pq.ParquetFile, column: str) -> list[Any]:
    return _get_leaf_array(file.read(columns=[column], use_threads=False), column).to_pylist()


def _iterate_cells(file: pq.ParquetFile, column: str, groups: Sequence[int]) -> Iterator[Any]:
    for group in groups:
        for batch in file.iter_batches(_BATCH_SIZE, [group], [column], use_threads=False):
            yield from _get_leaf_array(batch, column).to_pylist()


def _get_leaf_array(table: pa.Table | pa.RecordBatch, column: str) -> pa.Array | pa.ChunkedArray:
    values = table.column(0)
    return values if table.column_names[0] == column else values.flatten()[0]
