import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import polydomain
from tests.quick_jobs import INLINE_CPU_OVERRIDES, write_directory_tree, write_parquet
from tests.shapes import CLASSES, create_shapes_table, write_shapes

COLUMNS = ["id", "label", "confidence", "domain", "novel", "error", "review", "review_reason"]
IMAGES = create_shapes_table(["steel", "moss", "paper", "amber"], 6, seed=4)


@pytest.fixture
def predict(trained_model):
    def run_predict(data, output=None, **options):
        overrides = ["runtime.precision=fp32", "runtime.device=cpu"]
        return polydomain.predict(
            trained_model.directory, data, output, config=overrides, **options
        )

    return run_predict


def test_columns_and_probabilities(predict, tmp_path):
    data = write_parquet(IMAGES, tmp_path / "data.parquet")
    assert predict(data).column_names == COLUMNS
    rows = predict(data, probabilities=True)
    names = [f"probability_{name}" for name in CLASSES]
    assert rows.column_names == COLUMNS[:6] + names + COLUMNS[6:]
    probabilities = np.column_stack([rows[name].to_numpy() for name in names])
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    assert rows["label"].to_pylist() == [CLASSES[index] for index in probabilities.argmax(1)]
    assert rows["confidence"].to_pylist() == probabilities.max(1).tolist()
    assert rows["id"].to_pylist() == [image["path"] for image in IMAGES["image"].to_pylist()]
    assert rows["novel"].to_pylist() == [name == "general" for name in rows["domain"].to_pylist()]


def assert_same_predictions(actual, expected):
    columns = ["label", "domain", "novel"]
    assert actual.select(columns).to_pylist() == expected.select(columns).to_pylist()
    np.testing.assert_allclose(actual["confidence"], expected["confidence"], atol=1e-3)


def test_prediction_is_independent_of_other_rows(predict, tmp_path):
    expected = predict(write_parquet(IMAGES, tmp_path / "all.parquet"))
    for name, rows in (("one", [7]), ("many", np.random.default_rng(0).integers(24, size=1100))):
        actual = predict(write_parquet(IMAGES.take(rows), tmp_path / f"{name}.parquet"))
        assert_same_predictions(actual, expected.take(rows))


def test_every_source_format_gives_the_same_predictions(predict, tmp_path):
    expected = predict(write_parquet(IMAGES, tmp_path / "struct.parquet"))
    write_directory_tree(IMAGES, tmp_path / "flat", "{row:02}.png")
    write_directory_tree(IMAGES, tmp_path / "nested", "{row:02}/{label}/x.PNG")
    paths = [f"flat/{row:02}.png" for row in range(24)]
    manifests = {
        "list.csv": "image,label\n" + "".join(f"{path},x\n" for path in paths),
        "list.tsv": "note\tfile_name\n" + "".join(f"x\t{path}\n" for path in paths),
        "list.jsonl": "".join(json.dumps({"path": path}) + "\n" for path in paths),
        "list.txt": "".join(f"{path} 0\n" for path in paths),
    }
    for name, text in manifests.items():
        (tmp_path / name).write_text(text)
    write_parquet(pa.table({"path": paths}), tmp_path / "paths.parquet")
    contents = [image["bytes"] for image in IMAGES["image"].to_pylist()]
    write_parquet(pa.table({"image": contents}), tmp_path / "bytes.parquet")
    for location in ["flat", "flat/*.png", "nested", "paths.parquet", "bytes.parquet", *manifests]:
        assert_same_predictions(predict(tmp_path / location), expected)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_an_unreadable_image_keeps_its_row_in_every_format(predict, suffix, tmp_path):
    valid_image = IMAGES["image"][0]["bytes"].as_py()
    ids = ["007", "=1+1", "é", "last"]
    data = pa.table({"id": ids, "image": [valid_image, b"", valid_image[:40], valid_image]})
    output, events = tmp_path / f"rows.{suffix}", []
    predict(write_parquet(data, tmp_path / "data.parquet"), output, on_event=events.append)
    if suffix == "parquet":
        rows = pq.read_table(output).to_pylist()
    else:
        lines = output.read_text(encoding="utf-8").splitlines()
        rows = list(csv.DictReader(lines) if suffix == "csv" else map(json.loads, lines))
    assert list(rows[0]) == COLUMNS
    assert [row["id"] for row in rows] == ["007", "'=1+1" if suffix == "csv" else "=1+1", *ids[2:]]
    assert [bool(row["error"]) for row in rows] == [False, True, True, False]
    assert all(row[name] in ("", None) for row in rows[1:3] for name in COLUMNS[1:5])
    assert all(row["review"] in (True, "true") and not row["review_reason"] for row in rows[1:3])
    assert rows[0]["label"] == rows[3]["label"] in CLASSES
    assert "Unreadable images: 2" in events[-1].text


def test_all_unreadable_input_gives_error_rows(predict, tmp_path):
    Path(tmp_path, "empty.png").touch()
    (row,) = predict(tmp_path).to_pylist()
    assert (row["id"], row["label"]) == ("empty.png", None)
    assert row["error"]


def test_predictions_are_independent_of_thread_count_which_is_restored(trained_model, tmp_path):
    data = write_shapes(tmp_path / "many.parquet", ["paper", "amber", "steel"], 700)
    original_thread_count, tables = torch.get_num_threads(), []
    for thread_count in (3, original_thread_count):
        torch.set_num_threads(thread_count)
        tables.append(
            polydomain.predict(trained_model.directory, data, config=INLINE_CPU_OVERRIDES)
        )
        assert torch.get_num_threads() == thread_count
    assert tables[0].equals(tables[1])
    assert tables[0]["id"][-1].as_py() == "steel/699.png"
