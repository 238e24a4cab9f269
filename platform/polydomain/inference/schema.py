"""The table that `predict` and a served model return."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from polydomain.data.catalog_types import Catalog
from polydomain.inference.batch_prediction import Predictions, predict_catalog
from polydomain.inference.predictor import Predictor
from polydomain.inference.review import NO_REVIEW, get_reason_names
from polydomain.models.manifest import Manifest
from polydomain.models.router import NOVEL

PIXEL_HASH_COLUMN = "pixel_hash"


def predict_tables(
    predictor: Predictor, catalog: Catalog, *, with_probabilities: bool
) -> Iterator[pa.Table]:
    """Each table also has PIXEL_HASH_COLUMN, which is not part of the output."""
    offset = 0
    for predictions in predict_catalog(predictor, catalog):
        ids = catalog.ids[offset : (offset := offset + len(predictions.errors))]
        table = build_prediction_table(
            predictor.manifest, ids, predictions, with_probabilities=with_probabilities
        )
        hashes = pa.array(predictions.pixel_hashes.tolist(), pa.binary())
        yield table.append_column(PIXEL_HASH_COLUMN, hashes)


def build_prediction_table(
    manifest: Manifest, ids: Sequence[str], predictions: Predictions, *, with_probabilities: bool
) -> pa.Table:
    """Return one row per image. The row of an unreadable image has `id`, `error` and `review`."""
    probabilities, domain_ids = predictions.probabilities, predictions.domain_ids
    class_indices = manifest.select_classes(probabilities, domain_ids)
    labels = manifest.select_labels(probabilities, domain_ids)
    has_error = np.array([error is not None for error in predictions.errors], bool)
    columns = {
        "id": pa.array(ids, pa.string()),
        "label": pa.array(labels, pa.string(), mask=has_error),
        "confidence": pa.array(probabilities[np.arange(len(ids)), class_indices], mask=has_error),
        "domain": pa.array(manifest.get_domain_names(domain_ids), pa.string(), mask=has_error),
        "novel": pa.array(domain_ids == NOVEL, mask=has_error),
        "error": pa.array(predictions.errors, pa.string()),
    }
    for index, name in enumerate(manifest.classes if with_probabilities else ()):
        columns[f"probability_{name}"] = pa.array(probabilities[:, index], mask=has_error)
    # These come last, so that no other column's index depends on them.
    reasons = predictions.review_reasons
    columns["review"] = pa.array(has_error | (reasons != NO_REVIEW))
    columns["review_reason"] = pa.array(get_reason_names(reasons), pa.string(), mask=has_error)
    return pa.table(columns)
