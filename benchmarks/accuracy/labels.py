"""What a hundred labels gain, how often their interval is right, and how well `tune` uses them."""

import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np
import pyarrow.csv
import torch

import polydomain
from benchmarks.accuracy.label_tasks import HARD_TASKS, PHOTO_TASKS, Workspace, open_photo_task
from benchmarks.harness import (
    INLINE_OVERRIDES,
    BenchmarkContext,
    format_mean_std,
    load_or_compute_result,
    print_table,
)
from polydomain.labelling.selection import Pool, draw_audit_sample
from polydomain.metrics.intervals import compute_wilson_interval
from polydomain.models.manifest import Manifest
from polydomain.pipeline.sample_prediction import SamplePredictions
from polydomain.pipeline.target_accuracy import summarize_target

_LABEL_COUNT, _AUDIT_COUNT, _FEW_LABELS = 100, 30, 10
_SIMULATION_COUNT = 200
_INTERVAL_TASKS = [*HARD_TASKS, "office31/webcam → amazon", "pacs/photo → the others"]
_RULES = ("`select`", "Random, 70 train", "Random, 100 train", "`select`, 10 labels")
_SEARCH = {
    "adapt.method": {"choices": ["auto", "mcc", "none"]},
    "pretrain.text_prior": {"choices": [True, False]},
}


def run_draw(workspace: Workspace, seed: int, *, compares_rules: bool) -> dict:
    """Every rule is scored on the images that no rule selected."""
    rows, purposes = workspace.select(_LABEL_COUNT, seed)
    selections = [(rows, purposes)]
    if compares_rules:
        random_rows = np.random.default_rng(seed).permutation(len(workspace.target))[:_LABEL_COUNT]
        selections += [(random_rows, purposes), (random_rows, ["train"] * _LABEL_COUNT)]
        selections += [(rows[:_FEW_LABELS], purposes[:_FEW_LABELS])]
    audit = workspace.write_other_rows(np.concatenate([rows for rows, _ in selections]))
    result = {}
    for rule, selection in zip(_RULES, selections, strict=False):
        with workspace.update(*selection, audit=audit) as update:
            result[rule] = update.summary["comparison"]["audit"]
            if rule == _RULES[0] and seed == 0:
                result["updated"] = workspace.predict_target(update.output)
                result["base"] = workspace.predict_target(workspace.base_model)
    return result


def load_draws(context: BenchmarkContext, name: str, seeds: range) -> list[dict]:
    with open_photo_task(context, name) as workspace:
        run = partial(run_draw, workspace, compares_rules=name in HARD_TASKS)
        return [load_or_compute_result(f"labels-{name}-{s}", partial(run, s)) for s in seeds]


def benchmark_labels(context: BenchmarkContext) -> None:
    def get_scores(draws: list[dict], rule: str, key: str = "accuracy") -> np.ndarray:
        return np.array([100 * draw[rule][key] for draw in draws])

    scores = {}
    for name in HARD_TASKS:
        draws = load_draws(context, name, context.seeds)
        before = get_scores(draws, _RULES[0], "previous_accuracy")
        scores[name] = [before, *(get_scores(draws, rule) for rule in _RULES)]
    scores["Mean"] = np.mean(list(scores.values()), axis=0)
    print_table(
        ["Task", "No label", *_RULES],
        ([name, *map(format_mean_std, columns)] for name, columns in scores.items()),
    )

    def format_row(name: str) -> list[str]:
        draws = load_draws(context, name, context.seeds)
        before, after = (get_scores(draws, _RULES[0], k) for k in ("previous_accuracy", "accuracy"))
        return [name, *map(format_mean_std, (before, after)), f"{(after - before).mean():+.1f}"]

    other_tasks = [name for name in PHOTO_TASKS if name not in HARD_TASKS]
    print_table(["Task", "No label", "`select`", "Gain"], map(format_row, other_tasks))


def simulate_intervals(base: dict, judged: dict) -> list[float]:
    """Draw audit samples by the `base` model's predictions, and estimate the `judged` one's
    accuracy. Return the true accuracy, the coverage, the mean width, and that of Wilson's."""
    columns = {key: np.array(value) for key, value in judged.items() if key != "manifest"}
    indices, has_train_label = np.arange(len(columns["rows"])), columns["has_train_label"]
    target = SamplePredictions(
        indices, columns["labels"], columns["domain_ids"], columns["probabilities"]
    )
    pool = Pool(
        np.array(base["probabilities"]),
        np.array(base["domain_ids"]),
        torch.empty(0),
        has_train_label,
    )
    is_correct = target.is_top_class_correct[~has_train_label]
    manifest, generator = Manifest(**judged["manifest"]), np.random.default_rng(0)
    intervals = []
    for _ in range(_SIMULATION_COUNT):
        is_audit = np.isin(indices, draw_audit_sample(pool, _AUDIT_COUNT, generator))
        summary = summarize_target(
            manifest,
            target,
            target.select_rows(is_audit),
            has_train_label,
            is_audit,
            len(indices),
            1,
        )
        intervals.append(summary.accuracy_interval)
    (low, high), accuracy = np.transpose(intervals), is_correct.mean()
    rates = generator.binomial(_AUDIT_COUNT, accuracy, 20_000) / _AUDIT_COUNT
    wilson_width = np.mean([np.ptp(compute_wilson_interval(rate, _AUDIT_COUNT)) for rate in rates])
    return [
        accuracy,
        np.mean((low <= accuracy) & (accuracy <= high)),
        np.mean(high - low),
        wilson_width,
    ]


def benchmark_label_intervals(context: BenchmarkContext) -> None:
    draws = {name: load_draws(context, name, range(1))[0] for name in _INTERVAL_TASKS}
    print_table(
        ["Task", "Model", "Accuracy", "Coverage", "Mean width", "Wilson's"],
        (
            [
                name,
                model,
                *(f"{100 * x:.1f}" for x in simulate_intervals(draw["base"], draw[model])),
            ]
            for name, draw in draws.items()
            for model in ("base", "updated")
        ),
    )


def run_search(workspace: Workspace, seed: int) -> dict:
    rows, purposes = workspace.select(_LABEL_COUNT, seed)
    data = {
        "labels": workspace.write_labels(rows, purposes),
        "audit": workspace.write_other_rows(rows),
    }
    with tempfile.TemporaryDirectory() as directory:
        return polydomain.tune(
            *INLINE_OVERRIDES,
            data=workspace.data | data,
            tune={"trials": 12, "search": _SEARCH},
            seed=seed,
            output=f"{directory}/model",
        ).summary["search"]


def benchmark_label_tuning(context: BenchmarkContext) -> None:
    def format_row(name: str) -> list[str]:
        scores = []
        with open_photo_task(context, name) as workspace:
            for seed in context.seeds:
                run = partial(run_search, workspace, seed)
                search = load_or_compute_result(f"label-tuning-{name}-{seed}", run)
                oracle = [
                    100 * t["metrics"].get("oracle/accuracy", np.nan) for t in search["trials"]
                ]
                scores.append(
                    [oracle[0], oracle[search["best"]], np.nanmax(oracle), np.nanmin(oracle)]
                )
        return [name, *map(format_mean_std, np.transpose(scores))]

    print_table(
        ["Task", "Defaults", "Chosen", "Best trial", "Worst trial"], map(format_row, HARD_TASKS)
    )


def benchmark_label_update_time(context: BenchmarkContext) -> None:
    """Time an update as a user runs it, on Ray and with MLflow. Nothing is cached as a result."""

    def format_row(name: str) -> list[str]:
        with open_photo_task(context, name) as workspace:
            labels = workspace.directory / "selection.csv"
            table = polydomain.select(workspace.base_model, workspace.data["target"], _LABEL_COUNT)
            true_labels = workspace.target["label"].take(list(map(int, table["id"].to_pylist())))
            pyarrow.csv.write_csv(table.set_column(1, "label", true_labels), labels)
            command = [sys.executable, "-m", "polydomain", "update", workspace.base_model]
            command += [f"data.labels={labels}", f"output={workspace.directory}/new"]
            command += [f"tracking.uri=sqlite:///{workspace.directory}/mlflow.db"]
            start_time = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            return [name, f"{time.perf_counter() - start_time:.1f}"]

    print_table(["Task", "Seconds"], map(format_row, HARD_TASKS))
