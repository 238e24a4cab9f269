"""What the benchmarks of target labels share: tasks, a simulated labeller, and predictions."""

import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch

import polydomain
from benchmarks.accuracy.photos import TASK_GROUPS
from benchmarks.harness import INLINE_OVERRIDES, BenchmarkContext
from polydomain.data.cache import HASH_DTYPE
from polydomain.inference.predictor import Predictor
from polydomain.inference.review import compute_review_reasons
from polydomain.models.hardware import select_hardware
from polydomain.models.serialization import load_model
from polydomain.pipeline.state import load_base_model, load_base_samples

PHOTO_TASKS = {
    f"{source} → {targets[0].partition('/')[2] if len(targets) == 1 else 'the others'}": (
        source,
        targets,
    )
    for group in TASK_GROUPS
    for source, targets in group.list_tasks()
}
HARD_TASKS = [name for name in PHOTO_TASKS if name.startswith(("blood", "plants", "nyud"))]


@dataclass
class Workspace:
    """A task's files, in a temporary directory. An image's id is its row in `target`."""

    directory: Path
    source: pa.Table
    target: pa.Table
    config: dict

    @cached_property
    def data(self) -> dict[str, str]:
        return {
            "source": self._write("source", self.source),
            "target": self._write("target", self.target.drop_columns("label")),
        }

    @cached_property
    def base_model(self) -> str:
        output = self.directory / "base"
        return polydomain.train(
            self.config, *INLINE_OVERRIDES, data=self.data, output=output
        ).output

    def select(self, count: int, seed: int) -> tuple[np.ndarray, list[str]]:
        """Return the rows that `select` lists, and their purposes."""
        table = polydomain.select(
            self.base_model, self.data["target"], count, config={"seed": seed}
        )
        return np.array(table["id"].to_pylist(), int), table["purpose"].to_pylist()

    def write_labels(self, rows: np.ndarray, purposes: Sequence[str]) -> str:
        table = self.target.select(["id", "label"]).take(rows).append_column("purpose", [purposes])
        pyarrow.csv.write_csv(table, path := self.directory / "labels.csv")
        return str(path)

    def write_other_rows(self, rows: np.ndarray) -> str:
        return self._write("audit", self.target.take(np.setdiff1d(range(len(self.target)), rows)))

    @contextmanager
    def update(self, rows: np.ndarray, purposes: Sequence[str], **data: str) -> Iterator:
        """Yield the result of updating the base model with the true labels of `rows`."""
        data |= {"target": self.data["target"], "labels": self.write_labels(rows, purposes)}
        with tempfile.TemporaryDirectory() as directory:
            output = f"{directory}/model"
            yield polydomain.update(self.base_model, *INLINE_OVERRIDES, data=data, output=output)

    @torch.no_grad()
    def predict_target(self, model_directory: str) -> dict:
        """Return what the model serves for each target row, from the features in its state."""
        hardware, samples = select_hardware("cpu"), load_base_samples(model_directory)[0]
        state = load_base_model(model_directory, hardware)
        digests = [
            hashlib.sha256(cell["bytes"]).digest() for cell in self.target["image"].to_pylist()
        ]
        ids = np.array(digests, HASH_DTYPE)
        indices = np.searchsorted(samples.sample_ids, ids).clip(max=len(samples) - 1)
        rows = np.flatnonzero(samples.sample_ids[indices] == ids)  # Exact copies have one sample.
        indices = indices[rows]
        features = torch.tensor(
            np.concatenate([load() for load, _ in state.feature_files])[indices]
        )
        predictor = Predictor(load_model(model_directory), hardware)
        domain_ids = predictor.route(state.points[indices], state.pixel_statistics[indices])
        probabilities, is_unknown = predictor.classify(features.float(), domain_ids)
        general = predictor.classify(features.float(), predictor.map_to_general(domain_ids))
        manifest = predictor.manifest
        reasons = compute_review_reasons(manifest, probabilities, domain_ids, is_unknown)
        return {
            "manifest": manifest.model_dump(mode="json"),
            "rows": rows.tolist(),
            "labels": list(
                map(manifest.classes.index, self.target["label"].take(rows).to_pylist())
            ),
            "domain_ids": domain_ids.tolist(),
            "probabilities": probabilities.tolist(),
            "general_probabilities": general.probabilities.tolist(),
            "review_reasons": reasons.tolist(),
            "has_train_label": samples.has_train_label[indices].tolist(),
        }

    def _write(self, name: str, table: pa.Table) -> str:
        pq.write_table(table, path := self.directory / f"{name}.parquet")
        return str(path)


@contextmanager
def open_workspace(source: pa.Table, target: pa.Table, config: dict) -> Iterator[Workspace]:
    ids = pa.array(map(str, range(len(target))))
    with tempfile.TemporaryDirectory() as directory:
        target = target.select(["image", "label"]).append_column("id", ids)
        yield Workspace(Path(directory), source, target, config)


def open_photo_task(context: BenchmarkContext, name: str):
    source, targets = PHOTO_TASKS[name]
    target = pa.concat_tables(map(context.read_table, targets))
    return open_workspace(context.read_table(source), target, {})
