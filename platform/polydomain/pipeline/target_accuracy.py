"""The `target` of `summary.json`: accuracy and error rates with intervals, from target labels."""

from typing import Any, Literal

import numpy as np

from polydomain.metrics.estimation import (
    AccuracySample,
    Estimate,
    count_labels_needed,
    estimate_accuracy,
    estimate_stratified_accuracy,
    is_proportional,
)
from polydomain.models.manifest import Manifest
from polydomain.pipeline.sample_prediction import SamplePredictions
from polydomain.settings import Settings


class TargetAccuracy(Settings):
    images: int
    train_labels: int
    audit_labels: int
    method: Literal["audit", "cross-validation"] | None = None
    """Cross-validation assumes that the labelled images are a random sample."""
    accuracy: float | None = None
    accuracy_interval: list[float] | None = None
    apcer: float | None = None
    apcer_interval: list[float] | None = None
    bpcer: float | None = None
    bpcer_interval: list[float] | None = None
    labels_needed: int
    """How many more audit labels give an accuracy interval of `interval_width`."""

    def collect_metrics(self, prefix: str) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name in ("accuracy", "apcer", "bpcer"):
            if (rate := getattr(self, name)) is not None:
                low, high = getattr(self, f"{name}_interval")
                metrics |= {name: rate, f"{name}_low": low, f"{name}_high": high}
        return {f"{prefix}/{name}": value for name, value in metrics.items()}


class TargetSummary(TargetAccuracy):
    interval_width: float
    measured_fraction: float
    """Of the images, those in domains with labels. The interval allows any accuracy on the rest."""
    per_domain: dict[str, TargetAccuracy]


def summarize_target(
    manifest: Manifest,
    target: SamplePredictions,
    scored: SamplePredictions,
    has_train_label: np.ndarray,
    has_audit_label: np.ndarray,
    image_count: int,
    interval_width: float,
) -> TargetSummary:
    """`target` has every labelled target sample, and a uniform sample of the `image_count` ones.
    `scored` has the predictions that did not train on their own labels. The masks are over all
    of the job's samples."""
    is_correct = _select_classes_leaving_one_out(manifest, scored) == scored.labels
    is_audit, is_train = has_audit_label[scored.indices], has_train_label[target.indices]
    is_unlabelled = ~is_train & ~has_audit_label[target.indices]
    unlabelled_weight = (image_count - (~is_unlabelled).sum()) / max(1, is_unlabelled.sum())
    weights = np.where(is_unlabelled, unlabelled_weight, 1)

    def build_stratum(domain_id: int) -> AccuracySample:
        mask, rows = target.domain_ids == domain_id, scored.domain_ids == domain_id
        size, confidences = float(weights[mask].sum()), scored.probabilities[rows].max(1)
        if not (rows.any() and is_audit[rows].all()):
            # Out-of-fold confidences are not those of the served branch.
            return AccuracySample(is_correct[rows], 0 * confidences, size, 0)
        mask &= ~is_train
        mean_confidence = np.average(target.probabilities[mask].max(1), weights=weights[mask])
        return AccuracySample(is_correct[rows], confidences, size, float(mean_confidence))

    def describe(ids: list[int], estimate: Estimate | None, has_rates: bool) -> dict[str, Any]:
        mask, rows = np.isin(target.domain_ids, ids), np.isin(scored.domain_ids, ids)
        fields: dict[str, Any] = {
            "images": round(weights[mask].sum()),
            "train_labels": int(is_train[mask].sum()),
            "audit_labels": (audit_count := int(is_audit[rows].sum())),
            "labels_needed": count_labels_needed(estimate, interval_width),
        }
        estimates = {"accuracy": estimate} if estimate else {}
        if estimate:
            fields["method"] = "audit" if audit_count == rows.sum() else "cross-validation"
        if has_rates:
            estimates |= _estimate_error_rates(manifest, scored.labels[rows], is_correct[rows])
        for name, value in estimates.items():
            fields |= {name: value.rate, f"{name}_interval": value.interval}
        return fields

    domain_ids = np.unique(target.domain_ids)
    strata = list(map(build_stratum, domain_ids))
    per_domain = {
        name: TargetAccuracy(
            **describe([domain_id], estimate_accuracy(stratum) if len(stratum) else None, True)
        )
        for name, domain_id, stratum in zip(
            manifest.get_domain_names(domain_ids), domain_ids, strata, strict=True
        )
    }
    estimate = estimate_stratified_accuracy(strata) if len(scored) else None
    return TargetSummary(
        **describe(domain_ids.tolist(), estimate, is_proportional(strata)),
        interval_width=interval_width,
        measured_fraction=estimate.measured_fraction if estimate else 0,
        per_domain=per_domain,
    )


def _select_classes_leaving_one_out(manifest: Manifest, scored: SamplePredictions) -> np.ndarray:
    """The bona fide image whose score is a domain's threshold would be rejected by a threshold that
    was fitted without it. No other image's own label changes its prediction."""
    classes = manifest.select_classes(scored.probabilities, scored.domain_ids)
    for domain_id, domain in enumerate(manifest.domains):
        if domain.threshold and domain.threshold.basis == "audit":
            positive = manifest.classes.index(str(manifest.positive_class))
            is_bona_fide = (scored.domain_ids == domain_id) & (scored.labels == 1 - positive)
            is_at_threshold = scored.probabilities[:, positive] == domain.threshold.value
            classes[np.flatnonzero(is_bona_fide & is_at_threshold)[:1]] = positive
    return classes


def _estimate_error_rates(
    manifest: Manifest, labels: np.ndarray, is_correct: np.ndarray
) -> dict[str, Estimate]:
    if manifest.positive_class is None:
        return {}
    positive = manifest.classes.index(manifest.positive_class)
    masks = {"apcer": labels == positive, "bpcer": labels == 1 - positive}
    return {
        name: Estimate(float(np.mean(~is_correct[mask])), int(mask.sum()))
        for name, mask in masks.items()
        if mask.any()
    }
