"""Validate a job's config, and start what it runs on: the engine, the cache and tracking."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from polydomain import storage
from polydomain.config.schema import Config
from polydomain.data.cache_directories import Cache
from polydomain.driver.ingestion import Catalogs, list_readable_roots, validate_output_outlives_job
from polydomain.driver.job_cache import get_shared_cache, open_with_cache
from polydomain.driver.output_directory import validate_output_empty
from polydomain.driver.zero_shot import validate_zero_shot_config
from polydomain.errors import PolydomainError
from polydomain.events import EventCallback, Notice
from polydomain.methods.registry import resolve_method
from polydomain.models.backbones.registry import validate_backbone_name
from polydomain.pipeline.engine import Engine, InlineEngine
from polydomain.tracking.store import TrackingStore, resolve_tracking_uri


@dataclass(frozen=True)
class JobContext:
    config: Config
    catalogs: Catalogs
    engine: Engine
    cache: Cache
    emit: EventCallback
    tracking_store: TrackingStore | None
    """None for a job that publishes no model."""


def validate_names(config: Config, *, requires_source: bool = True) -> None:
    """Report the mistakes that can be detected without reading data."""
    if requires_source and not (config.data.source or config.data.is_zero_shot):
        raise PolydomainError(
            "Set data.source to your labelled images. If you have none, name the classes in "
            "data.class_descriptions."
        )
    resolve_method(config.adapt.method)
    validate_backbone_name(config.model.backbone)
    if requires_source and config.data.is_zero_shot:
        validate_zero_shot_config(config)


def validate_output(config: Config) -> None:
    if not config.output:
        raise PolydomainError("Set output to the directory where the model should go.")
    validate_output_empty(config.output)


@contextmanager
def open_job(
    config: Config, catalogs: Catalogs, emit: EventCallback, *, publishes: bool
) -> Iterator[JobContext]:
    """A job that `publishes` a model is tracked, and can resume after a failure."""
    store = TrackingStore(config.tracking) if publishes else None  # It connects while Ray starts.
    engine_context = open_engine(config, catalogs, emit)
    with open_with_cache(engine_context, config, emit, resumable=publishes) as (engine, cache):
        if store:
            store.wait_until_connected()
        yield JobContext(config, catalogs, engine, cache, emit, store)


@contextmanager
def open_engine(config: Config, catalogs: Catalogs, emit: EventCallback) -> Iterator[Engine]:
    if config.runtime.engine == "inline":
        yield InlineEngine(config.runtime)
        return
    from polydomain.distributed.engine import open_ray_engine

    validate_output_outlives_job(config.output)
    with open_ray_engine(config) as engine:
        if engine.is_cluster:
            _warn_of_local_tracking(config, emit)
            readable = list_readable_roots([catalog.location for catalog in catalogs.list_all()])
            output_parent = config.output and storage.get_parent(config.output)
            writable = list(filter(None, [output_parent, get_shared_cache(config, engine)]))
            engine.verify_storage_access(readable, writable, emit)
        yield engine


def _warn_of_local_tracking(config: Config, emit: EventCallback) -> None:
    """Only the driver uses MLflow, so SQLite works, but a submitted job's driver is on the head."""
    uri = resolve_tracking_uri(config.tracking)
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and uri.startswith("sqlite:"):
        emit(Notice(f"{uri} is on the cluster's disk. Set tracking.uri to a server to keep runs."))
