"""Forgery detection with the defaults, on SIDTD and on the demo's cards."""

import itertools
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sklearn.metrics import normalized_mutual_info_score

import polydomain
from benchmarks.accuracy.sidtd import (
    DOCUMENT_TYPES,
    convert_to_photos,
    decode_images,
    get_forged_mask,
    measure_detection,
    split_by_group,
)
from benchmarks.harness import (
    INLINE_OVERRIDES,
    BenchmarkContext,
    format_mean_std,
    load_or_compute_result,
    print_table,
)
from polydomain.inference.predictor import Predictor
from polydomain.models.hardware import select_hardware
from polydomain.models.serialization import load_model
from polydomain.synthetic import write_specimens

_MIN_EDIT_DIFFERENCE = 40
_CARDS_PER_DOMAIN = 100

type Tables = tuple[pa.Table, pa.Table, pa.Table]
"""The source, the target and the test documents."""


def benchmark_forgeries(context: BenchmarkContext) -> None:
    """One job has one type's pool as its source and the other's as its target, and is tested on
    both types. The pool with few forgeries runs on one seed."""

    def build_tables(name: str, forged_fraction: float | None, seed: int) -> Tables:
        (other_name,) = set(DOCUMENT_TYPES) - {name}
        pool, test = split_by_group(context, name, seed)
        source, source_test = split_by_group(context, other_name, seed)
        if forged_fraction is not None:
            is_forged = get_forged_mask(pool)
            count = round((~is_forged).sum() * forged_fraction / (1 - forged_fraction))
            pool = pool.filter(~is_forged | (is_forged.cumsum() <= count))
        return source, pool, pa.concat_tables([test, source_test])

    def run_seeds(name: str, forged_fraction: float | None) -> list[dict]:
        key = f"forgeries-{name}-{forged_fraction or 'all'}"
        seeds = context.seeds[:1] if forged_fraction else context.seeds
        return _run_seeds(seeds, key, partial(build_tables, name, forged_fraction), explains=True)

    def list_rows() -> itertools.chain[list[str]]:
        pairs = list(zip(DOCUMENT_TYPES, DOCUMENT_TYPES[::-1], strict=True))
        return itertools.chain(
            (_format_row(f"{a}, no labels", a, run_seeds(a, None)) for a, _ in pairs),
            (_format_row(f"{a}, labelled", a, run_seeds(b, None)) for a, b in pairs),
            (_format_row(f"{a}, no labels, 2% forged", a, run_seeds(a, 0.02)) for a, _ in pairs),
        )

    print_table([*_HEADER, "Top region on the edit"], list_rows())


def benchmark_phone_photos(context: BenchmarkContext) -> None:
    """The source is the demo's. The target mixes photos of both types and of the demo's cards."""

    def build_tables(seed: int) -> Tables:
        with tempfile.TemporaryDirectory() as directory:
            files = write_specimens(Path(directory), seed=seed, per_domain=_CARDS_PER_DOMAIN)
            source, cards = map(_read_cards, (files.source, files.audit))
        pools, tests = zip(*(split_by_group(context, n, seed) for n in DOCUMENT_TYPES), strict=True)
        rng, middle = np.random.default_rng(seed), len(cards) // 2
        target, test = (
            convert_to_photos(pa.concat_tables(tables, promote_options="default"), rng)
            for tables in ([*pools, cards[:middle]], [*tests, cards[middle:]])
        )
        return source, target, test

    runs = _run_seeds(context.seeds, "phone-photos", build_tables, explains=False)
    print_table(_HEADER, (_format_row(name, name, runs) for name in sorted(runs[0]["types"])))
    summary = [
        format_mean_std((run[key] for run in runs), 3) for key in ("nmi", "novel", "domains")
    ]
    print_table(["NMI", "Novel", "Domains"], [summary])


def benchmark_demo(context: BenchmarkContext) -> None:
    def run_demo(precision: str, seed: int) -> dict:
        with tempfile.TemporaryDirectory() as directory:
            overrides = f"seed={seed}", f"runtime.precision={precision}"
            return polydomain.demo(*overrides, *INLINE_OVERRIDES, folder=directory).summary["audit"]

    def format_row(precision: str, seed: int) -> list[object]:
        audit = load_or_compute_result(
            f"demo-{precision}-seed{seed}", partial(run_demo, precision, seed)
        )
        accuracies = [f"{100 * d['accuracy']:.1f}" for d in audit["adapted"]["per_domain"].values()]
        return [
            precision,
            seed,
            f"{100 * audit['source_only']['accuracy']:.1f}",
            ", ".join(accuracies),
        ]

    cases = itertools.product(("bf16", "fp32"), context.seeds)
    print_table(
        ["Precision", "Seed", "Source-only", "Each domain"], itertools.starmap(format_row, cases)
    )


_HEADER = ["Test documents", "Source-only AUC", "AUC", "EER", "Accuracy", "BPCER", "Under review"]


def _format_row(title: str, name: str, runs: list[dict]) -> list[str]:
    results = [run["types"][name] for run in runs]
    rates = [key for key in ("eer", "accuracy", "bpcer", "review", "overlap") if key in results[0]]
    return [
        title,
        *(format_mean_std((r[key] for r in results), 3) for key in ("source_only_auc", "auc")),
        *(format_mean_std(100 * result[key] for result in results) for key in rates),
    ]


def _read_cards(path: Path) -> pa.Table:
    table = pq.read_table(path)
    labels = ["forged" if label == "tampered" else label for label in table["label"].to_pylist()]
    return table.select(["image", "domain"]).append_column("label", pa.array(labels))


def _run_seeds(
    seeds: range, key: str, build_tables: Callable[[int], Tables], *, explains: bool
) -> list[dict]:
    def run_job(seed: int) -> dict:
        with tempfile.TemporaryDirectory() as directory:
            return _train_and_test(build_tables(seed), Path(directory), seed, explains=explains)

    return [load_or_compute_result(f"{key}-seed{s}", partial(run_job, s)) for s in seeds]


def _train_and_test(tables: Tables, directory: Path, seed: int, *, explains: bool) -> dict:
    source, target, test = tables
    test = test.append_column("id", pa.array(map(str, range(len(test)))))
    data = {role: directory / f"{role}.parquet" for role in ("source", "target", "audit")}
    for table, path in zip((source, target.select(["image"]), test), data.values(), strict=True):
        pq.write_table(table, path)
    test_path = data.pop("audit")
    model, start_time = directory / "model", time.process_time()
    summary = polydomain.train(
        *INLINE_OVERRIDES, data=data | {"positive_class": "forged"}, output=model, seed=seed
    ).summary
    cpu_seconds = time.process_time() - start_time
    predictions = polydomain.predict(model, test_path, probabilities=True).to_pandas()
    is_forged, names = get_forged_mask(test), np.array(test["domain"].to_pylist())
    is_rejected = (predictions["label"] == "forged").to_numpy()
    is_hit = _locate_edits(model, test, is_forged & is_rejected, directory) if explains else None

    source_only_scores = _score_with_general_branch(model, test)

    def measure_type(name: str) -> dict[str, float]:
        mask = names == name
        metrics = measure_detection(is_forged[mask], predictions["probability_forged"][mask]) | {
            "source_only_auc": measure_detection(is_forged[mask], source_only_scores[mask])["auc"],
            "accuracy": np.mean((is_rejected == is_forged)[mask]),
            "bpcer": is_rejected[mask & ~is_forged].mean(),
            "review": predictions["review"][mask].mean(),
        }
        if is_hit is not None:
            metrics["overlap"] = is_hit[mask & is_forged & is_rejected].mean()
        return metrics

    return {
        "types": {name: measure_type(name) for name in set(names.tolist())},
        "nmi": normalized_mutual_info_score(names, predictions["domain"]),
        "novel": float(predictions["novel"].mean()),
        "domains": len(summary["domains"]),
        "training_cpu_seconds": cpu_seconds,
    }


def _score_with_general_branch(model: Path, test: pa.Table) -> np.ndarray:
    """Return logits, since the general branch's probabilities saturate on another type."""
    predictor = Predictor(load_model(str(model)), select_hardware())
    scores = []
    for image in test["image"].to_pylist():
        pixels = torch.from_numpy(predictor.manifest.preprocessor(image["bytes"]))[None]
        with torch.no_grad(), predictor.hardware.autocast():
            logits = predictor.network.general(predictor.encode(pixels).features)
        scores.append(float(logits[0, predictor.manifest.classes.index("forged")]))
    return np.array(scores)


def _locate_edits(model: Path, test: pa.Table, mask: np.ndarray, directory: Path) -> np.ndarray:
    """Return whether the top region of each image in `mask` has a pixel that differs from the
    genuine document of its group."""
    pq.write_table(test.filter(mask), directory / "detected.parquet")
    polydomain.explain(model, directory / "detected.parquet", directory / "heatmaps")
    regions = pd.read_csv(directory / "heatmaps" / "regions.csv").drop_duplicates("id")
    images, groups = decode_images(test), test["group"].to_pylist()
    originals = {groups[index]: images[index] for index in np.flatnonzero(~get_forged_mask(test))}
    is_hit = np.zeros(len(test), bool)
    for index, x, y, width, height in regions[["id", "x", "y", "width", "height"]].to_numpy():
        difference = np.abs(images[index].astype(int) - originals[groups[index]]).mean(2)
        is_hit[index] = difference[y : y + height, x : x + width].max() > _MIN_EDIT_DIFFERENCE
    return is_hit
