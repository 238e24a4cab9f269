"""`polydomain evaluate`"""

from os import PathLike
from typing import Any

from polydomain import storage
from polydomain.config.loading import ConfigLike, load_config
from polydomain.data.catalog import scan_location
from polydomain.data.class_spellings import apply_spellings, select_spellings
from polydomain.driver.model_loading import load_with_threshold, locate_model
from polydomain.driver.scoring import score_predictions
from polydomain.errors import PolydomainError
from polydomain.events import EventCallback, Notice, Progress, ignore_event
from polydomain.inference.batch_prediction import Predictions, predict_catalog
from polydomain.inference.predictor import Predictor
from polydomain.models.hardware import select_hardware


def evaluate(
    model: str | PathLike[str],
    data: str | PathLike[str],
    *,
    source_only: bool = False,
    threshold: float | None = None,
    bpcer: float | None = None,
    config: ConfigLike | list[ConfigLike] = None,
    on_event: EventCallback = ignore_event,
) -> dict[str, Any]:
    """Score `model` on labelled images.

    `source_only` uses the general branch for all of them. `bpcer` first sets the threshold that
    gives this rate on these images. `config` is as for `predict`.
    """
    location = storage.validate_location(data, "data")
    settings = load_config(*config) if isinstance(config, list) else load_config(config)
    loaded_model = load_with_threshold(locate_model(model, settings.tracking), threshold)
    loaded_model = loaded_model.with_min_confidence(settings.decision)
    if source_only:  # The domains' thresholds were fitted to their own branches.
        loaded_model = loaded_model.with_threshold(loaded_model.manifest.threshold)
    manifest = loaded_model.manifest
    if bpcer is not None and (manifest.positive_class is None or threshold is not None):
        raise PolydomainError("A BPCER needs a model with data.positive_class, and no threshold.")
    hardware = select_hardware(settings.runtime.device, settings.runtime.precision)
    predictor = Predictor(loaded_model, hardware)
    catalog = scan_location(location, settings.data, usage="evaluation", labels=True, domains=True)
    catalog = apply_spellings(catalog, select_spellings([], [catalog], manifest.classes))
    for notice in catalog.notices:
        on_event(Notice(f"Warning: {notice}"))
    chunks, row_count = [], 0
    for chunk in predict_catalog(predictor, catalog, source_only=source_only):
        chunks.append(chunk)
        on_event(Progress("evaluate", row_count := row_count + len(chunk.errors), len(catalog)))
    report = score_predictions(manifest, [catalog], Predictions.concatenate(chunks), bpcer)
    return report | {"warnings": catalog.notices}
