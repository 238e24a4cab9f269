"""`polydomain explain`"""

from collections.abc import Iterator
from os import PathLike

from polydomain import storage
from polydomain.config.loading import ConfigLike, load_config
from polydomain.data.catalog import scan_location
from polydomain.data.pieces import UnreadableImage
from polydomain.data.table_writer import validate_table_location
from polydomain.driver.ingestion import validate_output_outlives_job
from polydomain.driver.model_loading import locate_model
from polydomain.events import EventCallback, Notice, Progress, ignore_event
from polydomain.explanation.explainer import Explanation, explain_catalog
from polydomain.explanation.output import (
    REGIONS_FILE,
    UNREADABLE_FILE,
    list_existing_output,
    write_explanations,
)
from polydomain.inference.predictor import Predictor
from polydomain.models.hardware import select_hardware
from polydomain.models.serialization import load_model


def explain(
    model: str | PathLike[str],
    data: str | PathLike[str],
    output: str | PathLike[str],
    *,
    config: ConfigLike | list[ConfigLike] = None,
    on_event: EventCallback = ignore_event,
) -> None:
    """Write a heatmap for each image, and `regions.csv`, to the directory `output`.

    `config` may set `data.columns`, `runtime.device` and `runtime.precision`.
    """
    data = storage.validate_location(data, "data")
    settings = load_config(*config) if isinstance(config, list) else load_config(config)
    output = storage.make_absolute(storage.validate_location(output, "output"))
    validate_table_location(storage.join(output, REGIONS_FILE))
    validate_output_outlives_job(output)
    hardware = select_hardware(settings.runtime.device, settings.runtime.precision)
    predictor = Predictor(load_model(locate_model(model, settings.tracking)), hardware)
    domains_given = predictor.manifest.domains_given
    catalog = scan_location(
        data, settings.data, usage="prediction", labels=False, domains=domains_given
    )
    for notice in catalog.notices:
        on_event(Notice(notice))
    for location in list_existing_output(output, catalog):
        storage.remove_file(location)

    def iterate_results() -> Iterator[tuple[str, Explanation | UnreadableImage]]:
        for index, result in enumerate(explain_catalog(predictor, catalog)):
            yield catalog.ids[index], result
            on_event(Progress("explain", index + 1, len(catalog)))

    if error_count := write_explanations(iterate_results(), output):
        on_event(Notice(f"Unreadable images: {error_count:,}. {UNREADABLE_FILE} has the reasons."))
