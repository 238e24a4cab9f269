"""The gain over source-only on generated tasks. Seeds 0 to 1,499 served to develop the defaults."""

from functools import cache

import numpy as np

from benchmarks.accuracy.task_generator import BACKBONES, generate_task
from benchmarks.harness import (
    BenchmarkContext,
    get_audit_score,
    get_or_create_parquet,
    load_or_train,
    print_table,
)

_DRAWS = {"First draw": range(3000, 3060), "Second draw": range(4000, 4060)}
_GAIN_EDGES = (-np.inf, -2, 0, 2, 5, 10, np.inf)


def train_generated_task(context: BenchmarkContext, seed: int) -> dict:
    task = generate_task(seed, cache(context.read_labels))

    def get_path(domain: str, indices: np.ndarray) -> str:
        name = f"{task.data_set}/{domain}"
        return get_or_create_parquet(
            f"generated-{seed}-{domain}", lambda: context.read_table(name).take(indices)
        )

    target = get_path(task.target, task.target_indices)
    overrides = {"seed": seed, "model.backbone": task.backbone}
    if task.backbone.startswith("resnet"):
        overrides["model.image_size"] = 128
    source = get_path(task.source, task.source_indices)
    return load_or_train(f"generated-{seed}", overrides, source=source, target=target, audit=target)


def benchmark_generated_tasks(context: BenchmarkContext) -> None:
    seeds = np.concatenate([*_DRAWS.values()])
    runs = [train_generated_task(context, seed) for seed in seeds.tolist()]
    source_only, adapted = (
        np.array([get_audit_score(run, model) for run in runs])
        for model in ("source_only", "adapted")
    )
    backbones = np.array(BACKBONES)[seeds % len(BACKBONES)]

    def format_row(title: str, mask: np.ndarray) -> list[object]:
        gains = (adapted - source_only)[mask]
        statistics = (f"{value:+.1f}" for value in (gains.mean(), np.median(gains), gains.min()))
        counts = np.histogram(gains, _GAIN_EDGES)[0]
        return [title, f"{source_only[mask].mean():.1f}", *statistics, *counts]

    rows = [format_row(title, np.isin(seeds, draw)) for title, draw in _DRAWS.items()]
    rows += [format_row(f"`{name}`", backbones == name) for name in BACKBONES]
    bins = ["Under -2", "-2 to 0", "0 to 2", "2 to 5", "5 to 10", "Over 10"]
    print_table(
        ["Tasks", "Source-only", "Mean gain", "Median", "Worst", *bins],
        [*rows, format_row("All", np.ones(len(runs), bool))],
    )
