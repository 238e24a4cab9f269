"""Scanning a data location of any supported format into a catalog of rows."""

import re
import statistics
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import chain

from polydomain import storage
from polydomain.data.catalog_types import Catalog, ScanRequest
from polydomain.data.class_names import MAX_CLASSES
from polydomain.data.columns import ColumnRequirement
from polydomain.data.images import has_image_suffix, measure_upright_size
from polydomain.data.pieces import Piece, UnreadableImage, select_evenly
from polydomain.data.reader_settings import ReaderSettings, Usage
from polydomain.data.readers.directory import SHARD_READERS, scan_directory
from polydomain.data.readers.file_types import find_image_content
from polydomain.data.readers.image_directory import scan_image_directory
from polydomain.data.readers.manifests import MANIFEST_SUFFIXES, scan_manifest
from polydomain.data.readers.roboflow import group_augmented_copies
from polydomain.errors import PolydomainError

__all__ = [
    "Catalog",
    "Piece",
    "measure_longer_side_quantile",
    "measure_median_longer_side",
    "scan_location",
    "split_glob",
]

_SAMPLE_PIECE_COUNT = 8
_SAMPLE_IMAGE_COUNT = 32


def scan_location(
    location: str,
    settings: ReaderSettings,
    *,
    usage: Usage,
    labels: bool,
    domains: ColumnRequirement,
    metadata: Sequence[str] = (),
) -> Catalog:
    """List the rows at `location` without decoding images. Labels and domains are read only if
    `labels` and `domains` request them."""
    if not location.strip():
        raise PolydomainError("The data location is empty.")
    storage.validate_location(location, "data")
    request = ScanRequest(settings, labels, domains, metadata, usage)
    catalog = _scan_storage(storage.make_absolute(location), request)
    if not len(catalog):
        raise PolydomainError(" ".join([f"{location} has no rows.", *catalog.notices]))
    classes = set(catalog.labels) - {None}
    if labels and not classes:
        message = f"{location} has no labels: every row's label is empty."
        raise PolydomainError(" ".join([message, *catalog.notices]))
    if len(classes) > MAX_CLASSES:
        raise PolydomainError(
            f"{location} has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. "
            "Check that data.columns.label names the label column."
        )
    group_augmented_copies(catalog)
    return catalog


def measure_median_longer_side(catalog: Catalog) -> int:
    """Return the median longer side in pixels, over a small deterministic sample."""
    return statistics.median_high(map(max, _measure_sample_sizes(catalog)))


def measure_longer_side_quantile(catalog: Catalog, quantile: float) -> int:
    """Return a quantile of the longer side in pixels, over the same sample."""
    sides = sorted(map(max, _measure_sample_sizes(catalog)))
    return sides[int(quantile * len(sides))]


def _measure_sample_sizes(catalog: Catalog) -> list[tuple[int, int]]:
    pieces = select_evenly(catalog.pieces, _SAMPLE_PIECE_COUNT)
    sizes, errors = [], []
    for piece in pieces:
        for data in piece.sample(_SAMPLE_IMAGE_COUNT // len(pieces)):
            if isinstance(data, UnreadableImage):
                errors.append(data.reason)
                continue
            try:
                sizes.append(measure_upright_size(data))
            except PolydomainError as error:
                errors.append(str(error))
    if not sizes:
        # Every sample starts with the first row.
        raise PolydomainError(
            f"None of the {len(errors)} images sampled from {catalog.location} is readable. "
            f"The first is {catalog.ids[0]}: {errors[0]}."
        )
    return sizes


def _scan_storage(location: str, request: ScanRequest) -> Catalog:
    if info := storage.get_file_info(location):
        return _scan_file(location, info, request)
    # An existing directory may have brackets in its name.
    root, pattern = (location, "") if storage.exists(location) else split_glob(location)
    listing = storage.list_file_infos(root)
    if pattern:
        listing = {path: info for path, info in listing.items() if _matches_glob(path, pattern)}
        if not listing:
            raise PolydomainError(f"No file matches {location}.")
    elif not storage.exists(location):
        raise PolydomainError(f"{location} does not exist.")
    return scan_directory(location, root, listing, request, pattern)


def _scan_file(location: str, info: storage.FileInfo, request: ScanRequest) -> Catalog:
    for suffixes, reader in SHARD_READERS.items():
        if location.lower().endswith(suffixes):
            return reader(location, {location: info}, request)
    if location.lower().endswith(MANIFEST_SUFFIXES):
        return scan_manifest(location, info, request)
    directory, _, name = location.rpartition("/")
    root = directory or "/"
    if has_image_suffix(name) or find_image_content(root, [name]):
        return scan_image_directory(location, root, {name: info}, {name}, request, name)
    known_suffixes = [*chain.from_iterable(SHARD_READERS), *MANIFEST_SUFFIXES]
    raise PolydomainError(
        f"Cannot determine the format of {location}. Give a directory, an image, or a file that "
        f"ends in {', '.join(known_suffixes)}."
    )


def split_glob(location: str) -> tuple[str, str]:
    """Return the directory above the first wildcard, and the pattern relative to it."""
    wildcard = re.search(r"/[^/]*[*?\[]", location)
    if wildcard is None:
        return location, ""
    return location[: wildcard.start()] or "/", location[wildcard.start() + 1 :]


def _matches_glob(path: str, pattern: str) -> bool:
    """Match as a shell does, with `**` for any depth. A matching directory includes its files."""
    if not pattern:
        return True
    if not path:
        return False
    name, _, path_tail = path.partition("/")
    name_pattern, _, pattern_tail = pattern.partition("/")
    if name_pattern == "**":
        return _matches_glob(path, pattern_tail) or _matches_glob(path_tail, pattern)
    return fnmatchcase(name, name_pattern) and _matches_glob(path_tail, pattern_tail)
