"""Each domain's threshold for `decision.bpcer=0.05` on two-class tasks, with and without labels."""

from functools import partial

import numpy as np
import pyarrow as pa
import torch

from benchmarks.accuracy.label_tasks import open_workspace
from benchmarks.harness import BenchmarkContext, load_or_compute_result, print_table
from polydomain.inference.review import NO_REVIEW
from polydomain.labelling.selection import Pool, draw_audit_sample
from polydomain.metrics.thresholds import count_required_labels, fit_confident_threshold
from polydomain.models.manifest import Manifest

_BPCER, _CONFIDENCE = 0.05, 0.95
_LABEL_COUNT, _AUDIT_COUNT, _SIMULATION_COUNT = 200, 140, 200
_ATTACK = 0
_TASKS = (
    ("pacs/photo", "pacs/sketch", "dog", "horse"),
    ("pacs/photo", "pacs/cartoon", "dog", "horse"),
    ("pacs/art_painting", "pacs/sketch", "elephant", "giraffe"),
    ("pacs/sketch", "pacs/art_painting", "dog", "person"),
    ("pacs/cartoon", "pacs/sketch", "horse", "giraffe"),
    ("blood-cells/barcelona", "blood-cells/bccd", "neutrophil", ""),
    ("blood-cells/barcelona", "blood-cells/jiangxi", "neutrophil", ""),
    ("plants/plantvillage", "plants/plantdoc", "healthy", ""),
    ("nyud-objects/rgb", "nyud-objects/depth", "b", ""),
    ("office31/webcam", "office31/amazon", "er", ""),
)
"""The source, the target, and text in the names of the bona fide classes and of the attack ones."""


def run_task(context: BenchmarkContext, source: str, target: str, *patterns: str) -> dict:
    def read_table(name: str) -> pa.Table:
        table = context.read_table(name)
        is_bona_fide, is_attack = (
            np.char.find(context.read_labels(name), p) >= 0 for p in patterns
        )
        labels = pa.array(np.where(is_bona_fide, "bona fide", "attack"))
        return (
            table.select(["image"]).append_column("label", labels).filter(is_bona_fide | is_attack)
        )

    config = {
        "data": {"positive_class": "attack", "holdout": 0.3},
        "decision": {"bpcer": _BPCER},
        "pretrain": {"text_prior": False},
        "model": {"image_size": 160 if source.startswith(("pacs", "nyud")) else 224},
    }
    with open_workspace(read_table(source), read_table(target), config) as workspace:
        rows, purposes = workspace.select(_LABEL_COUNT, seed=0)
        with workspace.update(rows, purposes) as update:
            return {
                "base": workspace.predict_target(workspace.base_model),
                "updated": workspace.predict_target(update.output),
                "selected_rows": rows.tolist(),
            }


def measure_rates(predictions: dict, excluded_rows: list[int]) -> list[float]:
    """Return BPCER, the fraction of bona fide images rejected without review, APCER, the fraction
    of attacks accepted without review, and the fraction under review."""
    mask = ~np.isin(predictions["rows"], excluded_rows)
    labels, probabilities, domain_ids, reasons = (
        np.array(predictions[key])[mask]
        for key in ("labels", "probabilities", "domain_ids", "review_reasons")
    )
    is_wrong = (
        Manifest(**predictions["manifest"]).select_classes(probabilities, domain_ids) != labels
    )
    is_silent = is_wrong & (reasons == NO_REVIEW)
    masks = (labels != _ATTACK, labels == _ATTACK)
    return [
        *(x[m].mean() for m in masks for x in (is_wrong, is_silent)),
        np.mean(reasons != NO_REVIEW),
    ]


def simulate_thresholds(base: dict, updated: dict) -> list[float]:
    """Redraw the audit sample for the updated model. Return the fractions of the draws in which the
    domains with enough labels hold the BPCER on their other images, in which they do not, and in
    which no domain has enough."""
    labels, domain_ids, has_train_label = (
        np.array(updated[key]) for key in ("labels", "domain_ids", "has_train_label")
    )
    scores, generator = np.array(updated["probabilities"])[:, _ATTACK], np.random.default_rng(0)
    pool = Pool(
        np.array(base["probabilities"]),
        np.array(base["domain_ids"]),
        torch.empty(0),
        has_train_label,
    )
    outcomes = []
    for _ in range(_SIMULATION_COUNT):
        is_audit = np.isin(range(len(labels)), draw_audit_sample(pool, _AUDIT_COUNT, generator))
        is_rejected = []
        for domain_id in np.unique(domain_ids[domain_ids >= 0]):
            mask = (domain_ids == domain_id) & (labels != _ATTACK) & ~has_train_label
            if (mask & is_audit).sum() >= count_required_labels(_BPCER, _CONFIDENCE):
                threshold = fit_confident_threshold(scores[mask & is_audit], _BPCER, _CONFIDENCE)
                is_rejected += list(scores[mask & ~is_audit] > threshold)
        outcomes.append(int(np.mean(is_rejected) > _BPCER) if is_rejected else 2)
    return list(np.bincount(outcomes, minlength=3) / _SIMULATION_COUNT)


def benchmark_label_thresholds(context: BenchmarkContext) -> None:
    results = {
        f"{task[0]} → {task[1].partition('/')[2]}": load_or_compute_result(
            f"label-thresholds-{'-'.join(task)}", partial(run_task, context, *task)
        )
        for task in _TASKS
    }

    def format_row(name: str, fractions: list[float]) -> list[str]:
        return [name, *(f"{100 * fraction:.1f}" for fraction in fractions)]

    header = ["BPCER", "not reviewed", "APCER", "not reviewed", "Under review"]
    print_table(
        ["No label", *header],
        (format_row(name, measure_rates(result["base"], [])) for name, result in results.items()),
    )
    print_table(
        ["200 labels", *header, "Draws that hold", "exceed", "ask for labels"],
        (
            format_row(
                name,
                measure_rates(result["updated"], result["selected_rows"])
                + simulate_thresholds(result["base"], result["updated"]),
            )
            for name, result in results.items()
        ),
    )
