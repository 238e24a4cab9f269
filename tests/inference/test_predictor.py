"""Training, reporting and serving all predict through one `Predictor`."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch

import polydomain
from polydomain.inference.predictor import Predictor
from polydomain.metrics.thresholds import threshold_for_bpcer
from polydomain.models.hardware import select_hardware
from polydomain.models.network import Network
from polydomain.models.serialization import load_model
from polydomain.pipeline import report_data
from polydomain.pipeline.state import load_base_samples
from tests.pipeline.test_sample_identity import hash_files
from tests.quick_jobs import INLINE_CPU_OVERRIDES, train, write_parquet
from tests.shapes import DOMAINS, create_shapes_table

HARDWARE = select_hardware("cpu", "fp32")


def decode_shapes(model, domains):
    images = create_shapes_table(domains, 4, seed=3)["image"].to_pylist()
    return np.stack([model.manifest.preprocessor(image["bytes"]) for image in images])


@pytest.fixture(scope="module")
def binary_job(tmp_path_factory):
    """A model with a novelty detector, and a source with a few outliers that it rejects."""
    root, classes = tmp_path_factory.mktemp("binary"), ["across", "down"]
    parts = [
        create_shapes_table(["paper", "amber"], 200, classes=classes),
        create_shapes_table(["moss"], 6, classes=classes),
    ]
    table = pa.concat_tables(parts)
    source = write_parquet(table, root / "source.parquet")
    overrides = ["discovery.embedding=features", "model.finetune=frozen", "data.holdout=0.5"]
    overrides += ["data.positive_class=down", "decision.bpcer=0.1", "discovery.min_support=64"]
    return train(root / "model", source, None, *overrides, "pretrain.steps=50"), table, source


def test_threshold_and_holdout_accuracy_use_the_routing_of_serving(binary_job):
    result, table, source = binary_job
    samples = load_base_samples(result.output)[0]
    is_holdout = np.isin(hash_files(table), samples.sample_ids[samples.is_holdout])
    rows = polydomain.predict(
        result.output, source, probabilities=True, config=INLINE_CPU_OVERRIDES
    )
    assert (
        rows["novel"].to_numpy().sum() > result.summary["novel_images"]
    )  # Those are the router's.
    rows, labels = rows.filter(is_holdout), table["label"].to_numpy()[is_holdout]
    model = load_model(result.output)
    assert rows["novel"].to_numpy().any()

    routed_counts = {
        name: row["images"] for name, row in result.summary["holdout"]["per_domain"].items()
    }
    domains = rows["domain"].to_pylist()
    assert routed_counts == {name: domains.count(name) for name in set(domains) - {"general"}}
    bona_fide_scores = rows["probability_down"].to_numpy()[labels == "across"]
    expected_threshold = threshold_for_bpcer(bona_fide_scores, 0.1)
    assert model.manifest.threshold == pytest.approx(expected_threshold, abs=1e-3)


def test_exported_graph_matches_eager_prediction(binary_job, trained_model):
    for directory in (binary_job[0].output, str(trained_model.directory)):
        model = load_model(directory)
        predictor, pixels = Predictor(model, HARDWARE), torch.tensor(decode_shapes(model, DOMAINS))
        expected = predictor(pixels)
        assert expected.is_novel.any() and not expected.is_novel.all()
        exported = torch.export.export(predictor, (torch.zeros_like(pixels),)).module()
        torch.testing.assert_close(tuple(exported(pixels)), tuple(expected))


def test_threads_share_one_copy_of_the_network(trained_model, monkeypatch):
    model, deepcopy, copies = load_model(str(trained_model.directory)), copy.deepcopy, []

    def count_copies(value, *args):
        copies.extend([value] * isinstance(value, Network))
        return deepcopy(value, *args)

    monkeypatch.setattr(copy, "deepcopy", count_copies)
    predictor, pixels = Predictor(model, HARDWARE), decode_shapes(model, ["amber"])
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(predictor.predict, [pixels] * 8))
    assert len(copies) == 1
    assert all(torch.equal(output.probabilities, outputs[0].probabilities) for output in outputs)


def test_report_runs_an_unadapted_domain_once_and_shows_no_change(
    trained_model, tmp_path, monkeypatch
):
    run_branch, calls, reports = report_data.run_branch, [], []
    monkeypatch.setattr(
        report_data, "run_branch", lambda *args: calls.append(args) or run_branch(*args)
    )
    monkeypatch.setattr(
        "polydomain.driver.publishing.render_report", lambda *args: reports.append(args[2])
    )
    train(
        tmp_path / "model",
        trained_model.source,
        trained_model.target,
        "adapt.method=none",
        "runtime.precision=bf16",
    )
    assert len(calls) == 1
    assert {effect["changed"] for effect in reports[0]["effects"]} == {0}
