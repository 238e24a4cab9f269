"""The driver's view of the model that an update starts from: its config, data and samples."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from polydomain import storage
from polydomain.config.loading import flatten_config, list_keys_affecting, load_config
from polydomain.config.resolved import RESOLVED_KEYS
from polydomain.config.schema import Config
from polydomain.config.stages import Affects
from polydomain.data.catalog import scan_location
from polydomain.data.sample_building import list_samples
from polydomain.data.sample_merging import count_changed_labels
from polydomain.data.sample_table import SampleTable
from polydomain.driver.ingestion import (
    Catalogs,
    IngestedData,
    make_locations_absolute,
    scan_all_locations,
)
from polydomain.errors import PolydomainError, UnreachableError
from polydomain.events import EventCallback, Notice
from polydomain.models.manifest import Manifest
from polydomain.models.serialization import CONFIG, read_manifest
from polydomain.pipeline.state import load_base_samples

_FIXED_KEYS = list_keys_affecting(Affects.ARCHITECTURE, Affects.DOMAIN_SOURCE, Affects.CLUSTERING)
_INHERITED_AUTO_KEYS = RESOLVED_KEYS | list_keys_affecting(Affects.ARCHITECTURE)
"""For these, `auto` means the base model's value."""
_HOST_SECTIONS = ("runtime", "tracking", "report", "output")
"""Where the base model's job ran says nothing about where the update runs."""


@dataclass(frozen=True)
class BaseModelInfo:
    directory: str
    manifest: Manifest
    config: Config
    samples: SampleTable
    has_features: bool
    """Whether its state holds trunk outputs. If not, an update reads its images again."""

    @classmethod
    def load(cls, directory: str) -> Self:
        manifest, (samples, has_features) = read_manifest(directory), load_base_samples(directory)
        content = storage.read_bytes(storage.join(directory, CONFIG))
        try:
            config = load_config(dict(json.loads(content)))
        except (ValueError, TypeError) as error:
            raise PolydomainError(f"The model {directory} is damaged: {CONFIG}: {error}") from error
        return cls(directory, manifest, config, samples, has_features)

    def derive_config(self, overrides: Mapping[str, Any]) -> Config:
        """Return the base model's config with `overrides`. It names only the new data."""
        inherited = self.config.model_dump(exclude=set(_HOST_SECTIONS))
        cleared = {"data": dict.fromkeys(["source", "target", "audit", "labels", "cache"])}
        config = make_locations_absolute(load_config(inherited, cleared, overrides))
        if not (config.data.source or config.data.target or config.data.labels):
            raise PolydomainError(
                "Set data.target or data.source to the new images, or data.labels to new labels."
            )
        base_values = flatten_config(self.config)
        auto_keys = {key for key, value in flatten_config(config).items() if value == "auto"}
        config = load_config(config, {k: base_values[k] for k in auto_keys & _INHERITED_AUTO_KEYS})
        for key, value in flatten_config(config).items():
            if key in _FIXED_KEYS and value != base_values[key]:
                raise PolydomainError(
                    f"An update cannot change {key}, which is {base_values[key]}."
                )
        return config

    def add_base_locations(self, config: Config) -> Config:
        """Return `config` with all the data that the updated model has been trained on."""
        return _prepend_locations(config, self.config.data.source, self.config.data.target)

    def scan_locations(self, config: Config, emit: EventCallback) -> Catalogs:
        """Scan the new data. The base model's is scanned too if it stores no features, or to find
        the image of a label by its id, which its state does not hold."""
        if self.has_features:
            catalogs = scan_all_locations(config)
            if not self._needs_base_image_ids(catalogs):
                return catalogs
            reason = "Some labels name their images by id"
        else:
            reason = "This model's branches train on images"
        emit(Notice(f"{reason}, so the earlier data is read again."))

        def has_rows(location: str, *, labels: bool) -> bool:
            try:
                scan_location(location, config.data, usage="training", labels=labels, domains=False)
            except UnreachableError:  # An outage says nothing about the location's content.
                raise
            except PolydomainError as error:
                emit(Notice(f"Earlier data is left out: {error}"))
                return False
            return True

        sources = [] if self.has_features else self.config.data.source
        source = [path for path in sources if has_rows(path, labels=True)]
        target = [path for path in self.config.data.target if has_rows(path, labels=False)]
        if not (source or config.data.source or self.has_features):
            raise self._create_missing_source_error()
        new_locations = {*config.data.source, *config.data.target, *config.data.audit}
        catalogs = scan_all_locations(_prepend_locations(config, source, target))
        return replace(catalogs, optional_locations=frozenset({*source, *target} - new_locations))

    def validate_source_available(self, samples: SampleTable) -> None:
        """`samples` are the merged ones."""
        available_labels = samples.labels[samples.is_trainable & samples.is_ingested]
        expected_labels = self.samples.labels[self.samples.is_trainable]
        if not (self.has_features or np.isin(expected_labels, available_labels).all()):
            raise self._create_missing_source_error()

    def report_changes(self, samples: SampleTable, data: IngestedData, emit: EventCallback) -> None:
        """`samples` are the merged ones."""
        source = list_samples(data.source, self.manifest.classes) if data.source else None
        if source and (changed_count := count_changed_labels(self.samples, source)):
            advice = "An update keeps the earlier label; to correct it, train a new model."
            emit(Notice(f"Images that had another label before: {changed_count:,}. {advice}"))
        has_new_labels = samples.is_labelled.sum() > self.samples.is_labelled.sum()
        if not (samples.is_new.any() or has_new_labels or samples.has_new_train_label.any()):
            emit(Notice("The model has seen all of these images before."))

    def _needs_base_image_ids(self, catalogs: Catalogs) -> bool:
        rows = [row for file in catalogs.label_files for row in file.rows]
        if not rows:
            return False
        sample_ids = set(self.samples.sample_ids.tolist())
        new_ids = {name for catalog in catalogs.source + catalogs.target for name in catalog.ids}
        return any(row.sample_id not in sample_ids and row.image_id not in new_ids for row in rows)

    def _create_missing_source_error(self) -> PolydomainError:
        # A model that was logged to MLflow has no data locations in its config.
        locations = ", ".join(self.config.data.source)
        return PolydomainError(
            "This model's branches train on images, so an update needs the source data again. "
            + (f"It was at {locations}. " if locations else "")
            + "Give its current location as data.source."
        )


def _prepend_locations(config: Config, source: list[str], target: list[str]) -> Config:
    locations = {
        "source": list(dict.fromkeys(source + config.data.source)),
        "target": list(dict.fromkeys(target + config.data.target)),
    }
    return config.model_copy(update={"data": config.data.model_copy(update=locations)})
