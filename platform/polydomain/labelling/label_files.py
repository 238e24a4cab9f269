"""Read the tables of `data.labels`, in any manifest format or Parquet."""

import re
from dataclasses import dataclass
from typing import Any

import pyarrow.parquet as pq

from polydomain import storage
from polydomain.data.cache import HASH_DTYPE
from polydomain.data.catalog_types import Catalog, ScanRequest
from polydomain.data.class_names import normalize_class_name
from polydomain.data.columns import Columns, find_column, get_accepted_names
from polydomain.data.reader_settings import ReaderSettings
from polydomain.data.readers.manifest_formats import label_studio
from polydomain.data.readers.manifests import read_manifest_table
from polydomain.data.readers.table import Table, translate_errors
from polydomain.data.readers.table_labels import (
    clear_unlabeled_markers,
    parse_label_cells,
    validate_no_joined_labels,
)
from polydomain.data.sample_table import Purpose
from polydomain.errors import PolydomainError

PURPOSE_COLUMN, PREDICTED_COLUMN, HASH_COLUMN = "purpose", "predicted", "image_hash"

_HASH = re.compile(r"sha256-([0-9a-f]{32})", re.IGNORECASE)
_PURPOSES = {"train": Purpose.TRAIN, "audit": Purpose.AUDIT, "": Purpose.UNSPECIFIED}


@dataclass(frozen=True)
class LabelRow:
    position: str
    """The file and row, for messages."""
    image_id: str | None
    path: str | None
    sample_id: bytes | None
    label: str
    purpose: Purpose


@dataclass(frozen=True)
class LabelFile:
    location: str
    rows: list[LabelRow]
    """Those with a label."""
    warnings: list[str]


def format_image_hash(sample_id: bytes) -> str:
    """The prefix stops a spreadsheet from reading it as a number."""
    return "sha256-" + sample_id.ljust(HASH_DTYPE.itemsize, b"\0").hex()


def read_label_file(location: str, columns: Columns) -> LabelFile:
    """`columns` describes the job's images, so its names only add to the detected ones."""
    request = _create_request(columns)
    table = _read_table(location, request)

    def read_cells(*names: str | None) -> list[str | None]:
        column = find_column(table.header, filter(None, names), location)
        cells = table.read_column(column) if column else [None] * len(table.rows)
        return list(map(_format_cell, cells))

    def read_role(role: str) -> list[str | None]:
        configured_names = table.role_columns.get(role), getattr(columns, role)
        return read_cells(*configured_names, *get_accepted_names(Columns(), role))

    ids, paths = read_role("id"), read_role("image")
    if label_studio.is_annotation_table(table.header):  # Its ids are those of its own tasks.
        ids = [None] * len(ids)
    catalog = _read_labels(table, location, request)
    rows, warnings, empty_audit_count = [], list(catalog.notices), 0
    cells = zip(ids, paths, read_cells(HASH_COLUMN), read_cells(PURPOSE_COLUMN), strict=True)
    for index, (image_id, path, image_hash, purpose_name) in enumerate(cells):
        position = f"{location}, {table.describe_row(index)}"
        purpose = _PURPOSES.get((purpose_name or "").lower())
        if (label := catalog.labels[index]) is None:
            empty_audit_count += purpose == Purpose.AUDIT
        elif purpose is None:
            raise PolydomainError(
                f"{position}: the purpose is {purpose_name!r}. Use train or audit."
            )
        elif not (image_id or path or image_hash):
            raise PolydomainError(f"{position}: the label {label!r} has no id.")
        else:
            rows.append(LabelRow(position, image_id, path, _parse_hash(image_hash), label, purpose))
    if not rows:
        warnings.append(f"{location} has no labels: every row's label is empty.")
    elif empty_audit_count:
        warnings.append(
            f"Audit rows without a label in {location}: {empty_audit_count:,}. The accuracy is "
            "biased if they were skipped for being hard to label."
        )
    return LabelFile(location, rows, warnings)


def is_unfilled_selection(location: str) -> bool:
    try:
        header = _read_table(location, _create_request(Columns())).header
        return HASH_COLUMN in header and not read_label_file(location, Columns()).rows
    except PolydomainError:
        return False


def _create_request(columns: Columns) -> ScanRequest:
    settings = ReaderSettings(columns=Columns(label=columns.label))
    metadata = (PURPOSE_COLUMN, PREDICTED_COLUMN, HASH_COLUMN)
    return ScanRequest(settings, labels=True, domains=False, metadata=metadata, usage="evaluation")


def _read_table(location: str, request: ScanRequest) -> Table:
    if (info := storage.get_file_info(location)) is None:
        raise PolydomainError(f"data.labels: {location} is not a file.")
    if not location.lower().endswith(".parquet"):
        return read_manifest_table(location, info, request)
    with translate_errors(location, "Parquet"), storage.open_reader(location) as file:
        content = pq.read_table(file)
    return Table(content.column_names, [list(row.values()) for row in content.to_pylist()])


def _read_labels(table: Table, location: str, request: ScanRequest) -> Catalog:
    """An export from a labelling tool has its own column, beside the empty one of `select`."""
    filled = [name for name in table.header if any(map(_format_cell, table.read_column(name)))]
    if label_studio.is_annotation_table(table.header):
        request = label_studio.default_label_column(filled, location, request)
    configured_names = table.role_columns.get("label"), request.columns.label
    names = [*filter(None, configured_names), *get_accepted_names(Columns(), "label")]
    column = find_column(filled, names, location) or find_column(table.header, names, location)
    if column is None:
        raise PolydomainError(
            f"{location} has no label column. Its columns are: "
            f"{', '.join(repr(name[:40]) for name in table.header[:20])}."
        )
    values = parse_label_cells(table.read_column(column), column, location, table.describe_row)
    labels = list(map(normalize_class_name, values))
    validate_no_joined_labels(labels, location, table.describe_row)
    return clear_unlabeled_markers(Catalog(location, [], labels, [], [], {}, []))


def _format_cell(cell: Any) -> str | None:
    if isinstance(cell, dict) and "path" in cell:  # Hugging Face's image struct.
        cell = cell["path"]
    return cell.strip() or None if isinstance(cell, str) else normalize_class_name(cell)


def _parse_hash(text: str | None) -> bytes | None:
    """NumPy's bytes have no trailing zeros."""
    match = _HASH.fullmatch(text or "")
    return bytes.fromhex(match[1]).rstrip(b"\0") if match else None
