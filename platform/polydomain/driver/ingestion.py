"""Ingestion: from the config's locations to decoded shards."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from polydomain import storage
from polydomain.config.schema import Config
from polydomain.data.cache import Shard, ingest_pieces, split_for_shards
from polydomain.data.cache_directories import Cache
from polydomain.data.catalog import measure_median_longer_side, scan_location, split_glob
from polydomain.data.catalog_types import Catalog
from polydomain.data.class_spellings import apply_spellings, select_spellings
from polydomain.data.columns import ColumnRequirement
from polydomain.data.diagnostics import IngestedCatalog
from polydomain.data.pieces import Piece
from polydomain.data.preprocessor import Preprocessor
from polydomain.errors import PolydomainError
from polydomain.events import EventCallback, Progress
from polydomain.labelling.label_files import LabelFile, read_label_file
from polydomain.pipeline.engine import Engine


@dataclass(frozen=True)
class Catalogs:
    source: list[Catalog]
    target: list[Catalog]
    audit: list[Catalog]
    optional_locations: frozenset[str] = frozenset()
    """`data.max_unreadable` does not apply to these."""
    label_files: list[LabelFile] = field(default_factory=list)

    def list_all(self) -> list[Catalog]:
        return self.source + self.target + self.audit

    def measure_median_longer_side(self) -> int:
        return statistics.median_high(map(measure_median_longer_side, self.source or self.target))

    def has_unlabelled(self) -> bool:
        return bool(self.target) or any(None in catalog.labels for catalog in self.source)


@dataclass(frozen=True)
class IngestedData:
    source: list[IngestedCatalog]
    target: list[IngestedCatalog]
    audit: list[IngestedCatalog]
    unreadable: list[dict[str, str]]
    class_spellings: dict[str, str] = field(default_factory=dict)
    """The spellings that `merge_class_spellings` replaced, and their replacements."""
    label_warnings: list[str] = field(default_factory=list)

    @property
    def training(self) -> list[IngestedCatalog]:
        return self.source + self.target

    def merge_class_spellings(self, model_classes: Sequence[str] = ()) -> Self:
        source, audit = ([catalog for catalog, _ in parts] for parts in (self.source, self.audit))
        return self.apply_spellings(select_spellings(source, audit, model_classes))

    def apply_spellings(self, spellings: dict[str, str]) -> Self:
        def respell(parts: list[IngestedCatalog]) -> list[IngestedCatalog]:
            return [(apply_spellings(catalog, spellings), shards) for catalog, shards in parts]

        return replace(
            self, source=respell(self.source), audit=respell(self.audit), class_spellings=spellings
        )


def make_locations_absolute(config: Config) -> Config:
    """Workers have another working directory, and the saved config must work from any."""
    data: dict[str, Any] = {
        role: list(map(storage.make_absolute, locations))
        for role in ("source", "target", "audit", "labels")
        if (locations := getattr(config.data, role)) and all(map(str.strip, locations))
    }
    if config.data.image_root:
        data["image_root"] = storage.make_absolute(config.data.image_root)
    output = config.output and storage.make_absolute(config.output).rstrip("/")
    return config.model_copy(update={"data": config.data.model_copy(update=data), "output": output})


def list_readable_roots(locations: Sequence[str]) -> list[str]:
    """Return the path that a machine must see to read each location, which may be a glob."""
    paths = map(storage.make_absolute, locations)
    return [path if storage.exists(path) else split_glob(path)[0] for path in paths]


def validate_output_outlives_job(output: str | None) -> None:
    if output and "/runtime_resources/" in output and not storage.is_remote(output):
        raise PolydomainError(
            f"The output {output} is in the job's temporary directory, which Ray deletes. "
            "Give an s3:// or gs:// address, or an absolute path on a shared disk."
        )


def scan_all_locations(config: Config) -> Catalogs:
    """A target's labels are never read, nor any training domain unless domains are given."""
    data, is_given = config.data, config.discovery.mode == "given"
    source_domains: ColumnRequirement = "if present" if is_given and data.target else is_given
    source = [
        scan_location(location, data, usage="training", labels=True, domains=source_domains)
        for location in data.source
    ]
    target = [
        scan_location(location, data, usage="training", labels=False, domains=is_given)
        for location in data.target
    ]
    if is_given:
        source = [replace(c, domains=[name or "source" for name in c.domains]) for c in source]
        for catalog in target:
            if None in catalog.domains:
                raise PolydomainError(
                    f"discovery.mode=given needs a domain for every image, but {catalog.location} "
                    "has rows with none. Set data.columns.domain to the column that holds them."
                )
    audit = [
        scan_location(location, data, usage="evaluation", labels=True, domains="if present")
        for location in data.audit
    ]
    label_files = [read_label_file(location, data.columns) for location in data.labels]
    return Catalogs(source, target, audit, label_files=label_files)


def rescan_with_domains(
    parts: Sequence[IngestedCatalog], config: Config, *, labels: bool, metadata: Sequence[str] = ()
) -> list[IngestedCatalog]:
    """Return `parts` with their domain and `metadata` columns, which training does not read.

    Among class directories, only a scan with `labels` can tell which level is the domain.
    """
    options: dict[str, Any] = {"labels": labels, "domains": "if present", "metadata": metadata}
    return [
        (scan_location(catalog.location, config.data, usage="training", **options), shards)
        for catalog, shards in parts
    ]


def ingest_all(
    catalogs: Catalogs,
    preprocessor: Preprocessor,
    config: Config,
    engine: Engine,
    cache: Cache,
    emit: EventCallback,
) -> IngestedData:
    """Decode what the cache lacks, for all locations in one pass."""

    def map_pieces(function: Callable[[Any], Shard], pieces: list[Any]) -> Iterator[Shard]:
        emit(Progress("read", 0, len(pieces)))
        for completed_count, shard in enumerate(engine.map(function, pieces), start=1):
            emit(Progress("read", completed_count, len(pieces)))
            yield shard

    def list_pieces(catalog: Catalog) -> list[Piece]:
        return split_for_shards(catalog.pieces, preprocessor)

    # The same images are often both the target and the audit data.
    pieces = {
        piece.get_fingerprint(): piece for c in catalogs.list_all() for piece in list_pieces(c)
    }
    distinct_shards = ingest_pieces(list(pieces.values()), preprocessor, cache, map_pieces)
    shards = dict(zip(pieces, distinct_shards, strict=True))

    def attach_shards(role_catalogs: list[Catalog]) -> list[IngestedCatalog]:
        return [
            (c, [shards[piece.get_fingerprint()] for piece in list_pieces(c)])
            for c in role_catalogs
        ]

    source, target, audit = map(attach_shards, (catalogs.source, catalogs.target, catalogs.audit))
    unreadable = [
        row
        for part in source + target + audit
        for row in _list_unreadable(part, config.data.max_unreadable, catalogs.optional_locations)
    ]
    return IngestedData(source, target, audit, unreadable)


def _list_unreadable(
    part: IngestedCatalog, max_fraction: float, optional_locations: frozenset[str]
) -> list[dict[str, str]]:
    """Raise if they exceed `max_fraction` of the location."""
    catalog, shards = part
    errors = (error for shard in shards for error in shard.errors)
    rows = [
        {"location": catalog.location, "id": image_id, "error": error}
        for image_id, error in zip(catalog.ids, errors, strict=True)
        if error
    ]
    exceeds_limit = len(rows) > max(1, max_fraction * len(catalog)) or len(rows) == len(catalog)
    if exceeds_limit and catalog.location not in optional_locations:
        raise PolydomainError(
            f"{len(rows):,} of the {len(catalog):,} images in {catalog.location} are "
            f"unreadable, such as {rows[0]['id']} ({rows[0]['error']}). "
            "Repair them, or raise data.max_unreadable."
        )
    return rows
