"""The output directory of `explain`."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from polydomain import storage
from polydomain.data.catalog_types import Catalog, list_image_files
from polydomain.data.pieces import UnreadableImage
from polydomain.data.table_writer import write_table
from polydomain.errors import PolydomainError
from polydomain.explanation.explainer import Explanation
from polydomain.storage.retries import RefusedError

REGIONS_FILE, UNREADABLE_FILE = "regions.csv", "unreadable.csv"

_REGIONS_SCHEMA = pa.schema(
    {"id": pa.string()}
    | dict.fromkeys(("x", "y", "width", "height"), pa.int64())
    | {"score": pa.float32(), "heatmap": pa.string()}
)
_UNREADABLE_SCHEMA = pa.schema({"id": pa.string(), "error": pa.string()})
_SCHEMAS = {REGIONS_FILE: _REGIONS_SCHEMA, UNREADABLE_FILE: _UNREADABLE_SCHEMA}
_HEATMAP_NAME = re.compile(r"\d{6,}-[\w-]*\.heatmap\.png", re.ASCII)
_MAX_ID_LENGTH = 80
_MAX_HEADER_BYTES = 1024


def list_existing_output(output_directory: str, catalog: Catalog) -> list[str]:
    """Return the files that an earlier run wrote. Raise if replacing them could destroy any other
    data, or if the heatmaps would become part of the input."""

    def refuse(reason: str) -> PolydomainError:
        return PolydomainError(f"The output {output_directory} {reason}. Choose another output.")

    if _is_within(output_directory, catalog.location):
        raise refuse("is in the input, where its heatmaps would be read as images")
    try:
        names = storage.list_files(output_directory)
    except RefusedError:  # A policy may allow only writing.
        return []
    locations = {
        name: storage.join(output_directory, name)
        for name in names
        if name in _SCHEMAS or _HEATMAP_NAME.fullmatch(name)
    }
    for name in _SCHEMAS.keys() & locations.keys():
        if not _is_empty_or_has_columns(locations[name], _SCHEMAS[name].names):
            raise refuse(f"holds a {name} that explain did not write")
    inputs = {catalog.location, *(file.location for file in list_image_files(catalog) if file)}
    if not inputs.isdisjoint(locations.values()):
        raise refuse("holds input files")
    return list(locations.values())


def write_explanations(
    results: Iterable[tuple[str, Explanation | UnreadableImage]], output_directory: str
) -> int:
    """Write each id's result as it arrives, and return the number of unreadable images."""
    unreadable_rows = []

    def write_heatmaps() -> Iterator[pa.Table]:
        yield _REGIONS_SCHEMA.empty_table()  # The header, even if no image is readable.
        for row_index, (image_id, result) in enumerate(results):
            if isinstance(result, UnreadableImage):
                unreadable_rows.append({"id": image_id, "error": result.reason})
                continue
            name = _derive_heatmap_name(row_index, image_id)
            with storage.open_writer(storage.join(output_directory, name)) as file:
                result.heatmap.save(file, "PNG", compress_level=1)
            rows = [{"id": image_id, "heatmap": name, **r._asdict()} for r in result.regions]
            yield pa.Table.from_pylist(rows, _REGIONS_SCHEMA)

    write_table(write_heatmaps(), storage.join(output_directory, REGIONS_FILE))
    if unreadable_rows:
        table = pa.Table.from_pylist(unreadable_rows, _UNREADABLE_SCHEMA)
        write_table([table], storage.join(output_directory, UNREADABLE_FILE))
    return len(unreadable_rows)


def _derive_heatmap_name(row_index: int, image_id: str) -> str:
    """The index makes it unique on any file system. The end of a path is its most specific part."""
    safe_id = re.sub(r"[^\w-]+", "_", image_id, flags=re.ASCII)[-_MAX_ID_LENGTH:]
    return f"{row_index:06}-{safe_id}.heatmap.png"


def _is_within(location: str, directory: str) -> bool:
    if storage.is_remote(location):
        return f"{location}/".startswith(f"{directory}/")
    return Path(location).resolve().is_relative_to(Path(directory).resolve())


def _is_empty_or_has_columns(location: str, column_names: list[str]) -> bool:
    with storage.open_reader(location) as file:
        head = file.read(_MAX_HEADER_BYTES).decode(errors="replace")
    return not head or head.splitlines()[0].replace('"', "").split(",") == column_names
