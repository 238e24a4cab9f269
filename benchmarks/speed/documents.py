"""`predict` with the patch head, beside a plain loop over the same layers."""

import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import polydomain
from benchmarks.accuracy.phone_photos import simulate_photo
from benchmarks.harness import (
    INLINE_OVERRIDES,
    BenchmarkContext,
    load_or_compute_result,
    print_table,
)
from benchmarks.speed.prediction import measure_seconds
from benchmarks.speed.processes import create_process_pool
from polydomain.models.patch_scorer import PatchScorer

_BRIEF_TRAINING = (
    "model.head=patch",
    "data.positive_class=forged",
    "pretrain.steps=1",
    "adapt.steps=1",
)
_SOURCE_COUNT, _PHOTO_COUNT = 40, 64


@torch.inference_mode()
def run_plain_loop(directory: Path) -> None:
    """It does not align the documents."""
    scorer = PatchScorer().eval()
    dataset, worker_count = ImageFolder(directory, ToTensor()), min(8, os.cpu_count() or 1)
    for images, _ in DataLoader(
        dataset, 8, num_workers=worker_count, multiprocessing_context="fork"
    ):
        scorer.compute_logits(scorer.extract_features(images)).flatten(1).topk(6).values.mean(1)


def benchmark_documents(context: BenchmarkContext) -> None:
    table, rng = context.read_table("sidtd/lva_passport"), np.random.default_rng(0)
    scans = [image["bytes"] for image in table["image"].to_pylist()]
    photos = [simulate_photo(scan, rng) for scan in scans[:_PHOTO_COUNT]]

    def measure_throughput(contents: list[bytes], image_size: int) -> dict:
        with tempfile.TemporaryDirectory() as root, create_process_pool() as pool:
            (directory := Path(root, "data", "images")).mkdir(parents=True)
            for index, content in enumerate(contents):
                (directory / f"{index}.jpg").write_bytes(content)
            pq.write_table(table[:_SOURCE_COUNT], source := f"{root}/source.parquet")
            overrides = f"data.source={source}", f"model.image_size={image_size}"
            model = polydomain.train(
                *_BRIEF_TRAINING, *INLINE_OVERRIDES, *overrides, output=f"{root}/model"
            ).output
            runs = {
                "plain": lambda: pool.submit(run_plain_loop, directory.parent).result(),
                "auto": partial(polydomain.predict, model, directory),
                "fp32": partial(
                    polydomain.predict, model, directory, config="runtime.precision=fp32"
                ),
            }
            times = [{name: measure_seconds(run) for name, run in runs.items()} for _ in range(2)]
        return {
            name: len(contents) / min(repetition[name] for repetition in times) for name in runs
        }

    def format_row(title: str, contents: list[bytes], image_size: int) -> list[str]:
        measure = partial(measure_throughput, contents, image_size)
        rates = load_or_compute_result(f"documents-{title}", measure, "speed")
        ours = (
            f"{rates[name]:.0f} ({rates[name] / rates['plain']:.1f}×)" for name in ("auto", "fp32")
        )
        return [f"{len(contents)} {title}", f"{rates['plain']:.0f}", *ours]

    cases = [("scans", scans, 640), ("photos", photos, 864)]
    header = ["Documents per second", "Plain loop", "`predict`", "In fp32"]
    print_table(header, (format_row(*case) for case in cases))
