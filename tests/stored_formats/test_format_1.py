"""Everything that commit 6ced887 writes must open in every later release.

The archives in `format-1/` were written by that commit. Never rewrite them. Each holds the
predictions that the same commit made on `images/probe.parquet`.
"""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import polydomain
from polydomain.events import Progress
from polydomain.tracking.pyfunc import _load_pyfunc
from tests.labelling.label_tables import write_rows
from tests.quick_jobs import INLINE_CPU_OVERRIDES

ARCHIVE_DIRECTORY = Path(__file__).parent / "format-1"
BACKBONES = ["test_resnet", "test_convnext", "test_vit", "test_efficientnet"]
PROBE_IMAGES = "images/probe.parquet"
SERVING_TOLERANCE = 0.05  # A served model selects bf16 where the CPU has it; the fixtures are fp32.


def extract_archive(name):
    with tarfile.open(ARCHIVE_DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(filter="data")


def predict_probe_images(model):
    return polydomain.predict(
        model, PROBE_IMAGES, probabilities=True, config=INLINE_CPU_OVERRIDES
    ).to_pylist()


def assert_stored_predictions(actual_rows, fixture_name, tolerance=1e-3):
    expected_rows = json.loads(Path(fixture_name, "predictions.json").read_text())
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=tolerance)


@pytest.fixture(autouse=True)
def extracted_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    extract_archive("images")


@pytest.mark.parametrize("backbone", BACKBONES)
def test_timm_model_gives_stored_predictions(backbone):
    extract_archive(backbone)
    assert_stored_predictions(predict_probe_images(f"{backbone}/model"), backbone)


def test_timm_model_learns_a_new_class_from_selected_labels():
    extract_archive("test_resnet")
    model, target = "test_resnet/model", "images/target.parquet"
    rows = polydomain.select(model, target, 20, audit_fraction=0).to_pylist()
    labels = write_rows("labels.csv", [row | {"label": "new"} for row in rows])
    data = {"source": "images/source.parquet", "target": target, "labels": labels}
    polydomain.update(model, *INLINE_CPU_OVERRIDES, data=data, output="updated")
    predictions = polydomain.predict("updated", target)["label"].to_numpy()
    assert (predictions == "new").mean() > 0.5


@pytest.mark.parametrize("backbone", BACKBONES)
def test_timm_model_updates_and_recognizes_its_training_images(backbone):
    extract_archive(backbone)
    data = {
        "source": "images/source.parquet",
        "target": ["images/target.parquet", "images/new.parquet"],
    }
    model = f"{backbone}/model"
    result = polydomain.update(
        model, *INLINE_CPU_OVERRIDES, "adapt.steps=2", data=data, output="updated"
    )
    base_summary = json.loads(Path(model, "summary.json").read_text())

    def count_images(summary):
        return summary["novel_images"] + sum(domain["images"] for domain in summary["domains"])

    assert count_images(result.summary) == count_images(base_summary) + 70
    base_names = [domain["name"] for domain in base_summary["domains"]]
    assert [domain["name"] for domain in result.summary["domains"]][: len(base_names)] == base_names
    assert all(row["label"] for row in predict_probe_images("updated"))


def test_logged_mlflow_model_opens_with_current_code():
    import pandas

    extract_archive("mlflow")
    assert "polydomain.tracking.pyfunc" in Path("mlflow/model/MLmodel").read_text()
    images = pq.read_table(PROBE_IMAGES)["image"].to_pylist()
    request = pandas.DataFrame([{"id": image["path"], "image": image["bytes"]} for image in images])
    served_model = _load_pyfunc("mlflow/model/data/polydomain")
    response = served_model.predict(request, {"probabilities": True})
    assert_stored_predictions(response.to_dict("records"), "mlflow", SERVING_TOLERANCE)

    data = {"target": "images/new.parquet"}
    polydomain.update(
        "mlflow/model/data/polydomain", *INLINE_CPU_OVERRIDES, data=data, output="updated"
    )
    assert all(row["label"] for row in predict_probe_images("updated"))


def test_logged_mlflow_model_runs_its_bundled_code():
    extract_archive("mlflow")
    script = (
        "import json, mlflow.pyfunc, pandas, pyarrow.parquet as pq;"
        f"images = pq.read_table({PROBE_IMAGES!r})['image'].to_pylist();"
        "rows = [{'id': image['path'], 'image': image['bytes']} for image in images];"
        "model = mlflow.pyfunc.load_model('mlflow/model');"
        "response = model.predict(pandas.DataFrame(rows), {'probabilities': True});"
        "print(json.dumps(response.to_dict('records')))"
    )
    rows = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert_stored_predictions(rows, "mlflow", SERVING_TOLERANCE)


@pytest.mark.parametrize("stage", ["pretraining", "adaptation", "update", "search"])
def test_interrupted_job_resumes_from_its_checkpoints(stage):
    fixture_name = f"interrupted-{stage}"
    extract_archive(fixture_name)
    if stage == "update":
        extract_archive("test_resnet")
    job = json.loads(Path(fixture_name, "job.json").read_text())
    events = []
    getattr(polydomain, job["verb"])(*job["arguments"], on_event=events.append)

    first_steps = {}
    for event in events:
        if isinstance(event, Progress) and event.stage.startswith(
            ("pretrain", "activate", "adapt", "search")
        ):
            first_steps.setdefault(event.stage, event.done)
    assert first_steps == job["resumed_at"]
    # The remaining steps round differently on other processors.
    assert_stored_predictions(predict_probe_images(f"{fixture_name}/model"), fixture_name, 0.02)
