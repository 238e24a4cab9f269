"""The file of `select` after a spreadsheet or Label Studio, and tables that people write."""

import json

import openpyxl
import pyarrow as pa
import pytest

import polydomain
from polydomain import PolydomainError
from polydomain.config.loading import load_config
from polydomain.driver.ingestion import scan_all_locations
from polydomain.driver.job_context import open_job
from polydomain.driver.planning import plan_job
from polydomain.events import ignore_event
from tests.labelling.label_tables import read_rows, write_rows
from tests.quick_jobs import BRIEF_OVERRIDES, write_parquet
from tests.shapes import CLASSES, create_shapes_table, write_shapes

IDS = ["007", "123456789012345678", "=1+1", "@name", "a;b, c", "2024-01-02", "null", "Ünï", "1e5"]
LABELS = {name: CLASSES[index % 3] for index, name in enumerate(IDS)}
SPREADSHEET_IDS = {"007": "7", IDS[1]: "1.23457E+17", "2024-01-02": "1/2/2024", "1e5": "100000"}


@pytest.fixture
def target(tmp_path):
    table = create_shapes_table(["amber"], len(IDS)).append_column("id", pa.array(IDS))
    return write_parquet(table, tmp_path / "target.parquet")


@pytest.fixture
def select(trained_model, target, tmp_path):
    def write_selection(name):
        table = polydomain.select(trained_model.directory, target, 20, tmp_path / name)
        return tmp_path / name, [LABELS[image_id] for image_id in table["id"].to_pylist()]

    return write_selection


@pytest.fixture
def read_labels(target, tmp_path):
    """Return the class of each id, and the warnings."""
    source = write_shapes(tmp_path / "source.parquet", ["paper"], 6)

    def plan_labels(location):
        data = {"source": source, "target": target, "labels": location}
        config = load_config(*BRIEF_OVERRIDES, data=data)
        with open_job(config, scan_all_locations(config), ignore_event, publishes=False) as context:
            plan = plan_job(context)
        samples = plan.job.samples
        indices = samples.purposes.nonzero()[0]
        names = [plan.job.classes[label] for label in samples.target_labels[indices]]
        return dict(
            zip(samples.get_image_ids(indices), names, strict=True)
        ), plan.data.label_warnings

    return plan_labels


def test_selection_has_no_formula_and_survives_a_spreadsheet(select, read_labels, tmp_path):
    path, labels = select("selection.csv")
    rows = read_rows(path)
    assert not any(cell.startswith(("=", "@")) for row in rows for cell in row.values())
    assert [row["purpose"] for row in rows].count("audit") == 3
    workbook = openpyxl.Workbook()
    workbook.active.append(list(rows[0]))
    for row, label in zip(rows, labels, strict=True):
        row |= {"id": SPREADSHEET_IDS.get(row["id"], row["id"]), "label": f" {label.title()}"}
        workbook.active.append(list(row.values()))
    workbook.save(tmp_path / "filled.xlsx")
    assert read_labels(tmp_path / "filled.xlsx") == (LABELS, [])
    assert read_labels(write_rows(path, rows)) == (LABELS, [])


def test_selection_survives_label_studio(select, read_labels, tmp_path):
    path, labels = select("tasks.json")
    tasks, rows = json.loads(path.read_text()), []
    for number, (task, label) in enumerate(zip(tasks, labels, strict=True)):
        result = {"from_name": "kind", "type": "choices", "value": {"choices": [label]}}
        task |= {"id": number, "annotations": [{"result": [result]}]}
        rows.append(
            task["data"] | {"id": number, "kind": label, "annotator": 1, "annotation_id": 1}
        )
    path.write_text(json.dumps(tasks))
    assert (
        read_labels(path)[0] == read_labels(write_rows(tmp_path / "export.csv", rows))[0] == LABELS
    )


def test_plain_table_is_matched_by_ids_that_a_spreadsheet_rewrote(read_labels, tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text(
        "ID;Class\n7;across\n1,23457E+17;down\n'=1+1;plus\n@name;\nÜnï;?\n", "utf-8-sig"
    )
    assert read_labels(path)[0] == {name: LABELS[name] for name in IDS[:3]}


def test_partly_filled_selection_warns_and_is_not_overwritten(select, read_labels):
    select("selection.csv")
    path, labels = select("selection.csv")
    assert "has no labels" in read_labels(path)[1][0]
    first_row, *other_rows = read_rows(path)
    write_rows(path, [first_row | {"label": labels[0]}, *other_rows])
    found_labels, (warning,) = read_labels(path)
    assert list(found_labels.values()) == labels[:1] and "Audit rows without a label" in warning
    with pytest.raises(PolydomainError, match="may hold labels"):
        select("selection.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,label\n8,down", "line 2: '8' is not a readable target image"),
        (f"id,label,image_hash\n007,down,sha256-{'1' * 32}", "'007' is not a readable target"),
        ("id,label\n,down", "line 2: the label 'down' has no id"),
        ("id,label,purpose\n007,down,test", "line 2: the purpose is 'test'"),
        (
            "id,label\n007,down\n7,plus",
            "line 3: the label is 'plus', but the same image has 'down'",
        ),
        ("id,note\n007,down", "has no label column"),
        ("id,label\n007,0\n@name,1", "are numbers"),
    ],
)
def test_bad_table_is_refused_with_its_cause(read_labels, tmp_path, content, message):
    (path := tmp_path / "labels.csv").write_text(content)
    with pytest.raises(PolydomainError, match=message):
        read_labels(path)


def test_misspelled_class_is_named_with_a_suggestion(read_labels, tmp_path):
    (path := tmp_path / "labels.csv").write_text("id,label\n007,acros")
    assert "is added to the model (labels: 1). Did you mean across?" in read_labels(path)[1][0]
