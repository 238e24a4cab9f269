"""The table of a job's images: one row for each sample that it trains on."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

import numpy as np
import pyarrow as pa

from polydomain.data.cache import HASH_DTYPE

UNLABELLED = -1
ABSENT = -1
NO_GROUP = 0
OTHER_CLASS = -2
"""The target label of an audit sample whose class the model lacks."""


class Role(IntEnum):
    """Stored in a model's state."""

    SOURCE = 0
    HOLDOUT = 1
    TARGET = 2


class Purpose(IntEnum):
    """What a target sample's label is for. Stored in a model's state."""

    NONE = 0
    TRAIN = 1
    AUDIT = 2
    UNSPECIFIED = 3
    """It trains. Since `select` did not choose it, it may also be cross-validated."""


_HASH_TYPE = pa.binary(16)
SCHEMA = pa.schema(
    {
        "sample_id": _HASH_TYPE,
        "pixel_hash": _HASH_TYPE,
        "image_id": pa.large_string(),
        "position": pa.int32(),
        "base_index": pa.int32(),
        "label": pa.int64(),
        "role": pa.int8(),
        "group_id": pa.int64(),
        "given_domain": pa.dictionary(pa.int32(), pa.string()),
        "is_pending": pa.uint8(),
        "target_label": pa.int64(),
        "purpose": pa.int8(),
        "is_label_new": pa.uint8(),
    }
)
_COLUMN_DEFAULTS = {"target_label": UNLABELLED, "purpose": Purpose.NONE, "is_label_new": False}


@dataclass(frozen=True)
class SampleTable:
    """An Arrow table with `SCHEMA`. Columns are read as zero-copy, read-only arrays, so the workers
    of a machine share one copy through Ray's object store.

    A job's table is sorted by `sample_ids`. That order is pseudorandom, so the first n rows of any
    subset are a uniform sample of it, which depends on neither file order nor image size.
    """

    table: pa.Table

    @classmethod
    def from_columns(cls, **columns: Any) -> Self:
        for name in _COLUMN_DEFAULTS.keys() - columns.keys():
            columns[name] = np.full(len(columns["label"]), _COLUMN_DEFAULTS[name])
        return cls._from_table(
            pa.table({field.name: _to_arrow(columns[field.name], field.type) for field in SCHEMA})
        )

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        return cls._from_table(pa.concat_tables([samples.table for samples in tables]))

    @classmethod
    def _from_table(cls, table: pa.Table) -> Self:
        return cls(table.unify_dictionaries().combine_chunks())

    def __len__(self) -> int:
        return len(self.table)

    def take(self, indices: np.ndarray) -> Self:
        return self._from_table(self.table.take(indices))

    def with_columns(self, **columns: Any) -> Self:
        existing_columns = dict(zip(SCHEMA.names, self.table.columns, strict=True))
        return self.from_columns(**existing_columns | columns)

    def sort_by_id(self) -> Self:
        given_codes = self.encode_given_domains()[1]
        return self.take(np.lexsort((given_codes, self.labels, self.sample_ids)))

    def get_image_ids(self, indices: np.ndarray) -> list[str]:
        """Return the ids that users know these images by, or "" for one that is not ingested."""
        return self.table["image_id"].take(indices).to_pylist()

    def encode_given_domains(self) -> tuple[list[str], np.ndarray]:
        """Return the sorted distinct values of the data's domain column, and each sample's index
        among them. The value is "" unless `discovery.mode` is `given`."""
        column = self._get_chunk("given_domain")
        used_codes, inverse = np.unique(column.indices.to_numpy(), return_inverse=True)
        used_names = np.array(column.dictionary.take(used_codes).to_pylist(), str)
        names, ranks = np.unique(used_names, return_inverse=True)
        return names.tolist(), ranks[inverse]

    def _get_chunk(self, name: str) -> pa.Array:
        column = self.table[name]
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()

    def _get_array(self, name: str) -> np.ndarray:
        chunk = self._get_chunk(name)
        if chunk.type != _HASH_TYPE:
            return chunk.to_numpy()
        hashes = np.frombuffer(chunk.buffers()[1], HASH_DTYPE)
        return hashes[chunk.offset : chunk.offset + len(chunk)]

    @property
    def sample_ids(self) -> np.ndarray:
        """The hash of each image's encoded file."""
        return self._get_array("sample_id")

    @property
    def group_ids(self) -> np.ndarray:
        """The hash of each sample's group name, or NO_GROUP."""
        return self._get_array("group_id")

    @property
    def pixel_hashes(self) -> np.ndarray:
        """The hash of each preprocessed image. Equal ones are copies."""
        return self._get_array("pixel_hash")

    @property
    def positions(self) -> np.ndarray:
        """Each image's row in the job's concatenated shards, or ABSENT if it is not ingested."""
        return self._get_array("position")

    @property
    def base_indices(self) -> np.ndarray:
        """Each sample's row in the base model's state, or ABSENT if it is new."""
        return self._get_array("base_index")

    @property
    def labels(self) -> np.ndarray:
        return self._get_array("label")

    @property
    def roles(self) -> np.ndarray:
        return self._get_array("role")

    @property
    def is_pending(self) -> np.ndarray:
        """Whether no branch has trained on the sample yet."""
        return self._get_array("is_pending").view(bool)

    @property
    def target_labels(self) -> np.ndarray:
        """The classes from `data.labels`. Read them through `has_train_label` or
        `has_audit_label`: an audit label must not reach training."""
        return self._get_array("target_label")

    @property
    def purposes(self) -> np.ndarray:
        return self._get_array("purpose")

    @property
    def has_train_label(self) -> np.ndarray:
        return np.isin(self.purposes, (Purpose.TRAIN, Purpose.UNSPECIFIED)) & ~self.is_labelled

    @property
    def has_audit_label(self) -> np.ndarray:
        return (self.purposes == Purpose.AUDIT) & ~self.is_labelled

    @property
    def has_new_train_label(self) -> np.ndarray:
        """Whether the base model, if there is one, has not trained on the sample's train label."""
        return self.has_train_label & self._get_array("is_label_new").view(bool)

    @property
    def is_labelled(self) -> np.ndarray:
        """Whether the sample is of the source. One with a target label is not."""
        return self.roles != Role.TARGET

    @property
    def is_trainable(self) -> np.ndarray:
        return self.roles == Role.SOURCE

    @property
    def is_holdout(self) -> np.ndarray:
        return self.roles == Role.HOLDOUT

    @property
    def is_new(self) -> np.ndarray:
        return self.base_indices == ABSENT

    @property
    def is_ingested(self) -> np.ndarray:
        return self.positions != ABSENT

    def compute_fingerprint(self) -> str:
        """Return a digest of the pixels, labels, roles and given domains, in order."""
        names, codes = self.encode_given_domains()
        digest = hashlib.sha256(ascii(names).encode())
        for column in (self.pixel_hashes, self.labels, self.roles, codes.astype(np.int64)):
            digest.update(column.tobytes())
        if self.purposes.any():
            digest.update(self.target_labels.tobytes() + self.purposes.tobytes())
        return digest.hexdigest()[:16]


def _to_arrow(values: Any, arrow_type: pa.DataType) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.ChunkedArray):
        return values
    if arrow_type == _HASH_TYPE:  # NumPy would strip trailing zero bytes.
        buffer = pa.py_buffer(np.ascontiguousarray(values, HASH_DTYPE))
        return pa.Array.from_buffers(arrow_type, len(values), [None, buffer])
    if pa.types.is_dictionary(arrow_type):
        return pa.array(values, arrow_type.value_type).dictionary_encode()
    return pa.array(values).cast(arrow_type) if len(values) else pa.array([], arrow_type)
