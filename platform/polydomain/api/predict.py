"""`polydomain predict`"""

from collections.abc import Iterator
from contextlib import ExitStack
from os import PathLike
from typing import Any

import pyarrow as pa

from polydomain import storage
from polydomain.config.loading import ConfigLike, load_config
from polydomain.data.catalog import scan_location
from polydomain.data.table_writer import validate_table_location, write_table
from polydomain.driver.ingestion import list_readable_roots, validate_output_outlives_job
from polydomain.driver.model_loading import load_with_threshold, locate_model
from polydomain.driver.overwrite_guard import validate_overwrite
from polydomain.driver.prediction_notices import PredictionTally
from polydomain.events import EventCallback, Notice, Progress, ignore_event
from polydomain.inference.predictor import Predictor
from polydomain.inference.schema import PIXEL_HASH_COLUMN, predict_tables
from polydomain.models.hardware import select_hardware
from polydomain.pipeline.engine import get_cluster_address


def predict(
    model: str | PathLike[str],
    data: str | PathLike[str],
    output: str | PathLike[str] | None = None,
    *,
    probabilities: bool = False,
    threshold: float | None = None,
    config: ConfigLike | list[ConfigLike] = None,
    on_event: EventCallback = ignore_event,
) -> Any:
    """One row per image, in input order: returned as a pyarrow Table, or streamed to `output`.

    `config` may set `data.columns`, `decision.min_confidence` and `runtime`. With
    `runtime.address`, or in a Ray job, the cluster's workers decode and classify; otherwise this
    process does, without Ray.
    """
    model = storage.validate_location(model, "model")
    data = storage.validate_location(data, "data")
    settings = load_config(*config) if isinstance(config, list) else load_config(config)
    if output is not None:
        output = storage.make_absolute(storage.validate_location(output, "output"))
        validate_table_location(output)
        validate_output_outlives_job(output)
    is_cluster = get_cluster_address(settings.runtime) is not None
    model_directory = locate_model(model, settings.tracking)
    if output is not None:
        validate_overwrite(
            output, storage.make_absolute(data), model_directory, settings.data.columns
        )
    loaded_model = load_with_threshold(model_directory, threshold)
    loaded_model = loaded_model.with_min_confidence(settings.decision)
    domains_given = loaded_model.manifest.domains_given
    catalog = scan_location(
        data, settings.data, usage="prediction", labels=False, domains=domains_given
    )
    for notice in catalog.notices:
        on_event(Notice(notice))
    with ExitStack() as stack:
        if is_cluster:
            from polydomain.distributed.predict import predict_on_cluster

            roots = list_readable_roots([catalog.location])
            tables = stack.enter_context(
                predict_on_cluster(loaded_model, catalog, roots, settings, on_event, probabilities)
            )
        else:
            hardware = select_hardware(settings.runtime.device, settings.runtime.precision)
            predictor = Predictor(loaded_model, hardware)
            tables = predict_tables(predictor, catalog, with_probabilities=probabilities)
        tables = _report_progress(tables, len(catalog), model_directory, on_event)
        return pa.concat_tables(tables) if output is None else write_table(tables, output)


def _report_progress(
    tables: Iterator[pa.Table], total_rows: int, model_directory: str, emit: EventCallback
) -> Iterator[pa.Table]:
    tally = PredictionTally()
    for table in tables:
        yield table.drop_columns(PIXEL_HASH_COLUMN)
        tally.add_rows(table)
        emit(Progress("predict", tally.row_count, total_rows))
    for notice in tally.format_notices(model_directory):
        emit(Notice(notice))
