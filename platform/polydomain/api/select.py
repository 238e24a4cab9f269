"""`polydomain select`"""

from contextlib import suppress
from functools import partial
from os import PathLike

import numpy as np
import pyarrow as pa

from polydomain import storage
from polydomain.config.loading import ConfigLike, load_config
from polydomain.data.catalog import scan_location
from polydomain.data.catalog_types import list_image_files
from polydomain.data.sample_building import list_samples, list_shards
from polydomain.data.sample_table import Purpose, SampleTable
from polydomain.driver.auto_config import resolve_config
from polydomain.driver.ingestion import Catalogs, ingest_all, validate_output_outlives_job
from polydomain.driver.job_context import open_job
from polydomain.driver.model_loading import locate_model
from polydomain.errors import PolydomainError
from polydomain.events import EventCallback, Notice, ignore_event
from polydomain.labelling.selection_file import (
    build_selection_table,
    validate_selection_location,
    write_selection,
)
from polydomain.models.serialization import read_manifest
from polydomain.pipeline.engine import get_cluster_address
from polydomain.pipeline.job import Job
from polydomain.pipeline.selection import run_selection
from polydomain.pipeline.state import load_base_samples

_AUDIT_FRACTION = 0.3
_THRESHOLD_AUDIT_FRACTION = 0.7
"""For a model with `decision.bpcer`, whose thresholds only audit labels can set."""
_MIN_POOL_SIZE, _POOL_SIZE_PER_LABEL = 10_000, 4


def select(
    model: str | PathLike[str],
    data: str | PathLike[str],
    count: int,
    output: str | PathLike[str] | None = None,
    *,
    audit_fraction: float | None = None,
    config: ConfigLike | list[ConfigLike] = None,
    on_event: EventCallback = ignore_event,
) -> pa.Table:
    """Return the `count` images of `data` most worth labelling, and write them to `output`.

    `audit_fraction` of them are a random sample that measures accuracy. `config` may set `seed`,
    `data.columns` and `runtime`. As for `predict`, Ray runs it only on a cluster.
    """
    settings = load_config(*config) if isinstance(config, list) else load_config(config)
    if count < 1:
        raise PolydomainError(f"The count must be at least 1; got {count}.")
    if audit_fraction is not None and not 0 <= audit_fraction <= 1:
        raise PolydomainError(f"The audit fraction must be from 0 to 1; got {audit_fraction}.")
    if output is not None:
        output = storage.make_absolute(storage.validate_location(output, "output"))
        validate_output_outlives_job(output)
        validate_selection_location(output)
    if get_cluster_address(settings.runtime) is None and settings.runtime.workers == "auto":
        settings = load_config(settings, {"runtime.engine": "inline"})
    directory = locate_model(model, settings.tracking)
    manifest = read_manifest(directory)
    settings = load_config(settings, {"data.positive_class": manifest.positive_class})
    if audit_fraction is None:
        has_threshold = manifest.threshold is not None
        audit_fraction = _THRESHOLD_AUDIT_FRACTION if has_threshold else _AUDIT_FRACTION
    location, domains = storage.validate_location(data, "data"), manifest.domains_given
    catalog = scan_location(
        location, settings.data, usage="training", labels=False, domains=domains
    )
    catalogs = Catalogs([], [catalog], [], optional_locations=frozenset([catalog.location]))
    for notice in catalog.notices:
        on_event(Notice(notice))

    with open_job(settings, catalogs, on_event, publishes=False) as context:
        engine, preprocessor = context.engine, manifest.preprocessor
        parts = ingest_all(catalogs, preprocessor, settings, engine, context.cache, on_event).target
        samples = _select_pool(list_samples(parts, []), directory, count, settings.seed)
        if samples.has_train_label.all():
            raise PolydomainError(f"{location} has no readable image without a label.")
        job = Job(
            resolve_config(settings, manifest.architecture, len(samples), 0, engine.min_workers),
            manifest.architecture,
            preprocessor,
            manifest.classes,
            samples,
            list_shards(parts),
            base_model_directory=directory,
        )
        selection = engine.run(partial(run_selection, count, audit_fraction), job, on_event)
    indices, files = selection.indices, list_image_files(catalog)
    if len(indices) < count:
        on_event(Notice(f"Distinct readable images without a label: only {len(indices):,}."))
    table = build_selection_table(
        samples.get_image_ids(indices),
        selection.is_audit,
        selection.predicted_labels.tolist(),
        selection.domain_names.tolist(),
        [(file := files[position]) and file.location for position in samples.positions[indices]],
        samples.sample_ids[indices],
    )
    if output is not None:
        write_selection(table, output)
    return table


def _select_pool(samples: SampleTable, model_directory: str, count: int, seed: int) -> SampleTable:
    """Return a shuffled sample of the distinct images. Of those that the model has a label for, it
    keeps the ones with a train label, marked as such."""
    samples = samples.take(np.unique(samples.pixel_hashes, return_index=True)[1])
    with suppress(PolydomainError):  # A model without `state/` has no labels to look up.
        known = load_base_samples(model_directory)[0]
        has_label = np.isin(samples.pixel_hashes, known.pixel_hashes[known.has_train_label])
        excluded_hashes = known.pixel_hashes[known.is_labelled | known.has_audit_label]
        samples = samples.with_columns(purpose=np.where(has_label, Purpose.TRAIN, Purpose.NONE))
        samples = samples.take(np.flatnonzero(~np.isin(samples.pixel_hashes, excluded_hashes)))
    order = np.random.default_rng(seed).permutation(len(samples))
    return samples.take(order[: max(_MIN_POOL_SIZE, _POOL_SIZE_PER_LABEL * count)])
