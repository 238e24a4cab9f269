"""WebDataset shards: tar archives in which a sample's files share a base name."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from polydomain import storage
from polydomain.data.catalog_types import (
    Catalog,
    ScanRequest,
    build_table_catalog,
    concatenate_catalogs,
)
from polydomain.data.class_names import normalize_class_name
from polydomain.data.class_spellings import validate_label_encodings
from polydomain.data.columns import find_column, get_accepted_names
from polydomain.data.images import has_image_suffix
from polydomain.data.pieces import get_piece_row_count
from polydomain.data.readers.manifest_formats.json_tables import tabulate_records
from polydomain.data.readers.table import (
    Table,
    find_excluded_splits,
    override_columns,
    read_split_column,
)
from polydomain.data.readers.table_labels import (
    clear_unlabeled_markers,
    parse_label_cells,
    validate_no_joined_labels,
)
from polydomain.data.readers.tar_shards import (
    LimitedReader,
    Member,
    TarPiece,
    iterate_members,
    open_shard,
)
from polydomain.errors import PolydomainError

_CLASS_EXTENSIONS = ("cls", "cls.txt", "class", "label")
_IMAGE_COLUMN = "tar member"


def scan_webdataset(
    location: str, files: Mapping[str, storage.FileInfo | None], request: ScanRequest
) -> Catalog:
    shards = {shard: _read_shard(shard, request) for shard in files}
    splits = {
        shard: read_split_column(table.header, table.read_column, request) or [None] * len(images)
        for shard, (table, images) in shards.items()
    }
    all_splits = [split for shard_splits in splits.values() for split in shard_splits]
    excluded_splits, notices = find_excluded_splits(all_splits, location, request)
    parts = {}
    for shard, info in files.items():
        table, images = shards[shard]
        notices += table.notices
        indices = [i for i, split in enumerate(splits[shard]) if split not in excluded_splits]
        if indices:
            images = [images[index] for index in indices]
            version = info.version if info else ""
            parts[shard] = _build_catalog(
                shard, version, table.select_rows(indices), images, request
            )
    if not parts:
        raise PolydomainError(f"{location} has no tar member with an image extension.")
    validate_label_encodings(list(parts.values()))
    # Some writers restart the keys in each shard.
    if max(Counter(i for part in parts.values() for i in set(part.ids)).values()) > 1:
        for shard, part in parts.items():
            shard_name = shard.removeprefix(location.rpartition("/")[0] + "/")
            part.ids = [f"{shard_name}/{row_id}" for row_id in part.ids]
    catalog = concatenate_catalogs(location, list(parts.values()))
    catalog.notices += notices
    return clear_unlabeled_markers(catalog)


def _build_catalog(
    location: str, version: str, table: Table, images: Sequence[Member], request: ScanRequest
) -> Catalog:
    request = override_columns(request, image=_IMAGE_COLUMN)
    if request.labels and not find_column(
        table.header, get_accepted_names(request.columns, "label"), location
    ):
        class_column = find_column(table.header, _CLASS_EXTENSIONS, location)
        if class_column is None or request.columns.label:
            raise PolydomainError(
                f"{location} has no labels: expected a .cls or .json member beside each image. "
                f"Its fields are: {', '.join(map(repr, table.header[1:21])) or 'none'}. Set "
                "data.columns.label to one, or extract an archive of class directories."
            )
        request = override_columns(request, label=class_column)
    label_column = request.select_columns(table.header, location).get("label")

    def read_column(name: str) -> Sequence[Any]:
        cells = table.read_column(name)
        if name != label_column:
            return cells
        labels = list(
            map(normalize_class_name, parse_label_cells(cells, name, location, table.describe_row))
        )
        validate_no_joined_labels(labels, location, table.describe_row)
        return labels

    piece_size = get_piece_row_count(sum(image.size for image in images) / len(images))
    byte_ranges = tuple((image.offset, image.size) for image in images)
    pieces = TarPiece(location, version, byte_ranges).split(piece_size)
    names = [image.name for image in images]
    return build_table_catalog(location, request, table.header, read_column, names, pieces)


def _read_shard(location: str, request: ScanRequest) -> tuple[Table, list[Member]]:
    """Return a table with one row per image, and each row's image member."""
    images_by_key: dict[str, list[Member]] = defaultdict(list)
    fields_by_stem: dict[str, dict[str, Any]] = defaultdict(dict)
    other_names = []
    text_extensions: set[str | None] = {name.lower() for name in request.metadata}
    text_extensions |= {request.columns.group, request.columns.id, "group", "split"}
    if request.domains:
        text_extensions |= {request.columns.domain, "domain"}
    if request.labels:
        text_extensions |= {request.columns.label, *_CLASS_EXTENSIONS}
    with open_shard(location) as file:
        reader = LimitedReader(file, location)
        for member in iterate_members(reader, location):
            key, extension = _split_name(member.name)
            if has_image_suffix(member.name):
                images_by_key[key].append(member)
                continue
            other_names.append(member.name)
            stem, _, suffix = member.name.rpartition(".")
            if extension in text_extensions:
                stem, suffix = key, extension
            if suffix in text_extensions:
                fields_by_stem[stem][suffix] = _read_annotation(reader, member, location).strip()
            elif suffix.lower() == "json":
                fields = _read_json_fields(reader, member, location)
                fields_by_stem[stem] = fields | fields_by_stem[stem]

    images, records = [], []
    annotated_keys = {_split_name(name)[0] for name in other_names}
    annotated_stems = {name.rpartition(".")[0] for name in other_names}
    for key, members in images_by_key.items():
        stems = {member.name: member.name.rpartition(".")[0] for member in members}
        selected_members = members
        if len(members) > 1 and key in annotated_stems:
            selected_members = [_select_image(members, location, request)]
        for member in selected_members:
            fields = fields_by_stem.get(key, {}) | fields_by_stem.get(stems[member.name], {})
            fields |= fields_by_stem.get(member.name, {})
            images.append(member)
            records.append({_IMAGE_COLUMN: member.name} | fields)
    order = sorted(range(len(images)), key=lambda index: images[index].offset)
    images = [images[index] for index in order]
    header, rows = tabulate_records(records[index] for index in order)
    table = Table(header, rows, [repr(image.name) for image in images], "member")
    if orphan_keys := sorted(annotated_keys - images_by_key.keys()):
        table.notices.append(
            f"{location}: {len(orphan_keys):,} samples have no member with an image extension "
            f"and were skipped, such as {orphan_keys[0]!r}."
        )
    return table, images


def _select_image(members: Sequence[Member], location: str, request: ScanRequest) -> Member:
    extensions = [_split_name(member.name)[1] for member in members]
    if extensions.count(request.columns.image or "") != 1:
        raise PolydomainError(
            f"{location}: the sample {_split_name(members[0].name)[0]!r} has {len(members)} "
            f"images, with the extensions {', '.join(map(repr, extensions[:10]))}. "
            "Set data.columns.image to the extension to read."
        )
    return members[extensions.index(request.columns.image or "")]


def _split_name(name: str) -> tuple[str, str]:
    """Return the sample key and the extension, which starts at the file name's first dot."""
    directory, separator, file_name = name.rpartition("/")
    base_name, _, extension = file_name.partition(".")
    return directory + separator + base_name, extension


def _read_annotation(reader: LimitedReader, member: Member, location: str) -> str:
    reader.seek(member.offset)
    try:
        return reader.read(max(member.size, 0)).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise PolydomainError(f"{location}, member {member.name!r}: not UTF-8 text.") from error


def _read_json_fields(reader: LimitedReader, member: Member, location: str) -> dict[str, Any]:
    try:
        record = json.loads(_read_annotation(reader, member, location))
    except json.JSONDecodeError as error:
        raise PolydomainError(
            f"{location}, member {member.name!r}: not valid JSON ({error.msg})."
        ) from error
    return record if isinstance(record, dict) else {"json": record}
