"""Score predictions against the labels of their catalogs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from polydomain.data.catalog_types import Catalog
from polydomain.data.diagnostics import IngestedCatalog
from polydomain.data.sample_building import concatenate_column, concatenate_pixel_hashes
from polydomain.driver.data_report import find_labelled_rows
from polydomain.errors import PolydomainError
from polydomain.inference.batch_prediction import Predictions
from polydomain.inference.review import (
    REASON_NAMES,
    ReviewReason,
    compute_review_reasons,
    get_reason_names,
)
from polydomain.metrics.review import compute_review_metrics
from polydomain.metrics.thresholds import threshold_for_bpcer
from polydomain.models.manifest import Manifest
from polydomain.models.router import NOVEL
from polydomain.pipeline.comparison import Comparison, compare_outcomes
from polydomain.pipeline.stages.audit import AuditPredictions
from polydomain.pipeline.summary import AuditSummary, compute_domain_accuracies


def score_predictions(
    manifest: Manifest,
    catalogs: Sequence[Catalog],
    predictions: Predictions,
    bpcer: float | None = None,
    is_excluded: np.ndarray | None = None,
) -> dict[str, Any]:
    """Return an evaluation report. Its domains are the data's if it has any, else the model's."""
    from polydomain.metrics.evaluation import compute_metrics  # scikit-learn is slow to import.

    labels = np.array([label or "" for c in catalogs for label in c.labels], object)
    domains = np.array([domain or "" for c in catalogs for domain in c.domains], object)
    if any(domains):
        domains = np.where(domains != "", domains, "(none)")
    else:
        domains = manifest.get_domain_names(predictions.domain_ids)
    is_readable, has_label = np.array([error is None for error in predictions.errors]), labels != ""
    is_scored = is_readable & has_label
    if is_excluded is not None:
        is_scored &= ~is_excluded
    if not is_scored.any():
        raise PolydomainError("None of the labelled images is readable.")
    labels, probabilities = labels[is_scored], predictions.probabilities[is_scored]
    domain_ids, reasons = predictions.domain_ids[is_scored], predictions.review_reasons[is_scored]

    if bpcer is not None and manifest.positive_class is not None:
        positive = manifest.classes.index(manifest.positive_class)
        bona_fide_scores = probabilities[labels == manifest.classes[1 - positive], positive]
        threshold = threshold_for_bpcer(bona_fide_scores, bpcer)
        manifest = manifest.with_threshold(threshold)
        is_unknown_class = reasons == ReviewReason.UNKNOWN_CLASS
        reasons = _compute_reasons(manifest, probabilities, domain_ids, is_unknown_class)
    predicted, domains = manifest.select_labels(probabilities, domain_ids), domains[is_scored]
    report = compute_metrics(
        labels.tolist(),
        predicted.tolist(),
        probabilities,
        manifest.classes,
        domains.tolist(),
        manifest.positive_class,
    )
    return report | {
        "threshold": manifest.threshold,
        "novel_share": float((domain_ids == NOVEL).mean()),
        "unreadable": int((~is_readable).sum()),
        "unlabelled": int((is_readable & ~has_label).sum()),
        "review": compute_review_metrics(
            labels, predicted, get_reason_names(reasons), domains, manifest.classes, REASON_NAMES
        ),
    }


def summarize_audit(
    manifest: Manifest,
    parts: Sequence[IngestedCatalog],
    predictions: AuditPredictions,
    is_excluded: np.ndarray,
) -> AuditSummary:
    catalogs, labels = [catalog for catalog, _ in parts], concatenate_column(parts, "labels")
    errors = [error for _, shards in parts for shard in shards for error in shard.errors]
    is_scored = find_labelled_rows(parts) & ~is_excluded
    general_manifest = manifest.with_threshold(manifest.threshold)

    def score(
        manifest: Manifest, probabilities: np.ndarray, is_unknown_class: np.ndarray
    ) -> dict[str, Any]:
        domain_ids = predictions.domain_ids
        reasons = _compute_reasons(manifest, probabilities, domain_ids, is_unknown_class)
        rows = Predictions(
            probabilities, domain_ids, reasons, concatenate_pixel_hashes(parts), errors
        )
        return score_predictions(manifest, catalogs, rows, is_excluded=is_excluded)

    is_correct, is_general_correct = (
        (thresholds.select_labels(probabilities, predictions.domain_ids) == labels)[is_scored]
        for thresholds, probabilities in (
            (manifest, predictions.adapted),
            (general_manifest, predictions.source_only),
        )
    )
    return AuditSummary(
        source_only=score(
            general_manifest, predictions.source_only, predictions.is_unknown_source_only
        ),
        adapted=score(manifest, predictions.adapted, predictions.is_unknown_adapted),
        excluded=int(is_excluded.sum()),
        by_found_domain=compute_domain_accuracies(
            manifest, predictions.domain_ids[is_scored], is_correct, is_general_correct
        ),
    )


def compare_on_audit(
    manifest: Manifest,
    parts: Sequence[IngestedCatalog],
    predictions: AuditPredictions,
    is_excluded: np.ndarray,
) -> Comparison | None:
    is_scored = find_labelled_rows(parts) & ~is_excluded
    classes, labels = np.array(manifest.classes, object), concatenate_column(parts, "labels")
    was_correct, is_correct = (
        (classes[probabilities.argmax(1)] == labels)[is_scored]
        for probabilities in (predictions.previous, predictions.adapted)
    )
    names = manifest.get_domain_names(predictions.domain_ids[is_scored])
    return compare_outcomes(was_correct, is_correct, names)


def _compute_reasons(
    manifest: Manifest,
    probabilities: np.ndarray,
    domain_ids: np.ndarray,
    is_unknown_class: np.ndarray,
) -> np.ndarray:
    tensors = map(torch.tensor, (probabilities, domain_ids, is_unknown_class))
    return compute_review_reasons(manifest, *tensors).numpy()
