"""Manifests: files that list image paths, as delimited text, JSON or an Excel workbook."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from polydomain import storage
from polydomain.data.catalog_types import Catalog, ScanRequest, build_table_catalog
from polydomain.data.class_names import normalize_class_name
from polydomain.data.columns import find_column, get_accepted_names
from polydomain.data.decoding.signatures import LFS_POINTER
from polydomain.data.images import has_image_suffix
from polydomain.data.pieces import build_file_pieces
from polydomain.data.readers.image_paths import locate_images, validate_any_image_exists
from polydomain.data.readers.manifest_formats import label_studio
from polydomain.data.readers.manifest_formats.delimited import parse_delimited
from polydomain.data.readers.manifest_formats.json_tables import parse_json, parse_json_lines
from polydomain.data.readers.manifest_formats.one_hot import decode_one_hot
from polydomain.data.readers.manifest_formats.workbooks import MAX_WORKBOOK_BYTES, parse_workbook
from polydomain.data.readers.splits import get_split_name
from polydomain.data.readers.table import (
    Table,
    find_excluded_splits,
    override_columns,
    read_split_column,
)
from polydomain.data.readers.table_labels import (
    clear_unlabeled_markers,
    parse_label_cells,
    validate_consistent_labels,
    validate_no_joined_labels,
)
from polydomain.errors import PolydomainError

MAX_MANIFEST_BYTES = 2**30
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
MANIFEST_SUFFIXES = (".csv", ".tsv", *_JSON_LINES_SUFFIXES, ".json", ".xlsx", ".txt", ".list")


def scan_manifest(location: str, info: storage.FileInfo, request: ScanRequest) -> Catalog:
    table = decode_one_hot(read_manifest_table(location, info, request), location, request)
    request = override_columns(request, **table.role_columns)
    request = _default_image_column_to_id(table, location, request)
    is_annotation_table = label_studio.is_annotation_table(table.header)
    if is_annotation_table:
        request = label_studio.default_label_column(table.header, location, request)
    role_columns = request.select_columns(table.header, location)
    table = _select_splits(table, role_columns["image"], location, request)

    paths = list(map(_get_image_path, table.read_column(role_columns["image"])))
    files, notices = locate_images(
        paths, location, request.settings.image_root, table.image_subdirectory
    )
    validate_any_image_exists(files, location)
    image_locations = [file.location for file in files]

    label_column = role_columns.get("label")
    labels: list[str | None] = [None] * len(paths)
    if label_column is not None:
        cells = table.read_column(label_column)
        values = parse_label_cells(cells, label_column, location, table.describe_row)
        labels = list(map(normalize_class_name, values))
        validate_no_joined_labels(labels, location, table.describe_row)
        validate_consistent_labels(labels, image_locations, location, table.describe_row)

    if is_annotation_table:
        indices = label_studio.select_one_row_per_image(image_locations, labels)
        table = table.select_rows(indices)
        paths = [paths[index] for index in indices]
        files = [files[index] for index in indices]
        labels = [labels[index] for index in indices]

    def read_column(name: str) -> Sequence[Any]:
        return labels if name == label_column else table.read_column(name)

    pieces = build_file_pieces(files)
    catalog = build_table_catalog(location, request, table.header, read_column, paths, pieces)
    catalog.notices += table.notices + notices
    return clear_unlabeled_markers(catalog)


def read_manifest_table(location: str, info: storage.FileInfo, request: ScanRequest) -> Table:
    name = location.lower()
    max_size = MAX_WORKBOOK_BYTES if name.endswith(".xlsx") else MAX_MANIFEST_BYTES
    if info.size > max_size:
        raise PolydomainError(
            f"{location} exceeds the limit of {max_size >> 20:,} MiB for its format. Use Parquet."
        )
    data = storage.read_bytes(location)
    if LFS_POINTER.match(data):
        raise PolydomainError(f"{location} is a Git LFS pointer: run `git lfs pull`.")
    if name.endswith(".xlsx"):
        return parse_workbook(data, request.columns, location)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise PolydomainError(f"{location} is not UTF-8 text. Save it as UTF-8.") from error
    if not text.strip():
        raise PolydomainError(f"{location} is empty.")
    if name.endswith(_JSON_LINES_SUFFIXES):
        return parse_json_lines(text, location)
    if name.endswith(".json"):
        return parse_json(text, location, request)
    return parse_delimited(text, location, request)


def _default_image_column_to_id(table: Table, location: str, request: ScanRequest) -> ScanRequest:
    """In Kaggle's `id,label` tables, the id is the file name, usually without its extension."""
    columns = request.columns
    if columns.image or find_column(table.header, get_accepted_names(columns, "image"), location):
        return request
    id_column = find_column(table.header, get_accepted_names(columns, "id"), location)
    has_other_path_column = any(
        name != id_column and has_image_suffix(str(cell))
        for row in table.rows[:100]
        for name, cell in zip(table.header, row, strict=False)
    )
    if id_column is None or has_other_path_column:
        return request
    return override_columns(request, image=id_column)


def _select_splits(table: Table, image_column: str, location: str, request: ScanRequest) -> Table:
    splits = read_split_column(table.header, table.read_column, request)
    if splits is None:
        splits = _read_path_splits(table.read_column(image_column))
    excluded_splits, notices = find_excluded_splits(splits, location, request)
    if not excluded_splits:
        return table
    indices = [index for index, split in enumerate(splits) if split not in excluded_splits]
    return replace(table.select_rows(indices), notices=table.notices + notices)


def _read_path_splits(cells: Sequence[object]) -> list[str | None]:
    """Return each row's split if paths start with split directories, such as `test/`."""
    paths = ((_get_image_path(cell) or "").replace("\\", "/").removeprefix("./") for cell in cells)
    directories = [path.partition("/")[0] if "/" in path else "" for path in paths]
    split_names = {
        directory: get_split_name(directory) for directory in set(directories) if directory
    }
    splits = set(filter(None, split_names.values()))
    if "train" not in splits or len(splits) < 2:  # `train/` alone may be a class directory.
        return []
    return list(map(split_names.get, directories))


def _get_image_path(cell: object) -> str | None:
    if isinstance(cell, dict):  # Hugging Face's image struct.
        cell = cell.get("path")
    return None if cell is None else str(cell).strip()
