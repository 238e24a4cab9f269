"""Running jobs through the public API, caching results and printing tables."""

import json
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import polydomain

ROOT = Path(__file__).parents[1]
RESULTS_DIRECTORY = ROOT / "benchmarks" / "results"
INLINE_OVERRIDES = ("runtime.engine=inline", "tracking.uri=off")


@dataclass(frozen=True)
class BenchmarkContext:
    data_directory: Path
    seeds: range
    device: str = "cpu"

    def get_path(self, name: str) -> str:
        return str(self.data_directory / f"{name}.parquet")

    def read_table(self, name: str) -> pa.Table:
        return pq.read_table(self.get_path(name))

    def read_labels(self, name: str) -> np.ndarray:
        return np.array(pq.read_table(self.get_path(name), columns=["label"])["label"].to_pylist())

    def train_all_seeds(self, name: str, *config: object, **data: object) -> list[dict]:
        """Return one training summary per seed."""
        return [
            load_or_train(f"{name}-seed{seed}", *config, f"seed={seed}", **data)
            for seed in self.seeds
        ]


def get_recipe_path(name: str) -> Path:
    return ROOT / "jobs" / "recipes" / f"{name}.yaml"


def load_or_compute_result(
    name: str, compute: Callable[[], dict], category: str = "accuracy"
) -> dict:
    """Return the cached result `name`, running and timing `compute` if there is none."""
    path = RESULTS_DIRECTORY / category / (re.sub(r"[^\w.=-]+", "_", name) + ".json")
    if not path.exists():
        start_time = time.perf_counter()
        result = compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result | {"seconds": time.perf_counter() - start_time}))
    return json.loads(path.read_text())


def load_or_train(name: str, *config: object, **data: object) -> dict:
    def run_training() -> dict:
        with tempfile.TemporaryDirectory() as directory:
            return polydomain.train(
                *config, *INLINE_OVERRIDES, data=data, output=f"{directory}/model"
            ).summary

    return load_or_compute_result(name, run_training)


def get_or_create_parquet(name: str, build: Callable[[], pa.Table]) -> str:
    """Return the path of the cached Parquet file `name`, calling `build` if there is none."""
    path = RESULTS_DIRECTORY / "data" / (re.sub(r"[^\w.=-]+", "_", name) + ".parquet")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(build(), path)
    return str(path)


def shuffle_rows(table: pa.Table, seed: int = 0) -> pa.Table:
    return table.take(np.random.default_rng(seed).permutation(len(table)))


def get_audit_score(summary: dict, model: str = "adapted", metric: str = "accuracy") -> float:
    """Return an audit metric in percent, averaged over the audit data's domains."""
    domains = summary["audit"][model]["per_domain"].values()
    return 100 * statistics.mean(domain[metric] for domain in domains)


def format_calibration_error(summaries: Iterable[dict]) -> str:
    return format_mean_std(100 * run["audit"]["adapted"]["calibration_error"] for run in summaries)


def format_mean_std(values: Iterable[float], decimals: int = 1) -> str:
    """Format `values` as mean ± standard deviation."""
    values = list(values)
    std_suffix = f" ± {statistics.stdev(values):.{decimals}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{decimals}f}{std_suffix}"


def format_task_scores(task_scores: Sequence[Sequence[float]]) -> list[str]:
    """Format mean ± standard deviation over seeds, for each task and for the mean of tasks."""
    return [
        *map(format_mean_std, task_scores),
        format_mean_std(np.mean(task_scores, axis=0).tolist()),
    ]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, flushing each row when it is available."""
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
