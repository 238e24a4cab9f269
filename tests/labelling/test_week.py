"""A user's week through the command line, with a real MLflow store."""

import json

import pytest

from polydomain.cli import main
from polydomain.tracking.store import connect
from tests.labelling.label_tables import (
    SWAPPED_CLASSES,
    create_rows,
    fill_labels,
    read_rows,
    write_rows,
)
from tests.quick_jobs import write_directory_tree
from tests.shapes import QUICK_OVERRIDES, create_shapes_table, write_shapes

CHAMPION = "models:/bars@champion"


def test_train_select_label_update_compare_and_roll_back(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        captured = capsys.readouterr()
        assert exit_info.value.code == 0, captured.err
        return captured.out

    def get_champion_version():
        return int(client.get_model_version_by_alias("bars", "champion").version)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    common = ["runtime.engine=inline", "runtime.device=cpu", "tracking.register_as=bars@champion"]
    source = f"data.source={write_shapes(tmp_path / 'source.parquet', ['paper'])}"
    run("train", *QUICK_OVERRIDES, *common, "adapt.steps=50", source, "output=v1")
    client = connect(uri)

    # The new country calls two classes by each other's names.
    table = create_shapes_table(["moss"])
    write_directory_tree(table, tmp_path / "inbox", "{row}.png")
    truth = [{"image": f"inbox/{i}.png", "label": SWAPPED_CLASSES[i % 3]} for i in range(150)]
    write_rows("truth.csv", truth)
    assert "data.labels=todo.csv" in run("select", "v1", "inbox", "--count=80", "--output=todo.csv")
    rows = read_rows("todo.csv")
    assert list(rows[0])[:6] == ["id", "label", "purpose", "predicted", "domain", "path"]
    assert {row["label"] for row in rows} == {""} and len({row["id"] for row in rows}) == 80
    fill_labels("todo.csv", SWAPPED_CLASSES)

    output = run(
        "update", "v1", *common, source, "data.target=inbox", "data.labels=todo.csv", "output=v2"
    )
    assert "Previous model" in output and "more audit labels" in output
    summary = json.loads((tmp_path / "v2/summary.json").read_text())
    accuracies = [
        json.loads(run("evaluate", m, "truth.csv", "--json"))["accuracy"]
        for m in ("models:/bars/1", CHAMPION)
    ]
    low, high = summary["target"]["accuracy_interval"]
    assert accuracies[0] < low <= accuracies[1] <= high
    assert client.get_run(summary["tracking"]["run_id"]).data.metrics["target/accuracy_low"] == low
    assert "Accuracy on the target</h2>" in (tmp_path / "v2/report.html").read_text()

    # Wrong train labels replace every audit label, so only data.audit shows the loss.
    more = create_shapes_table(["moss"], 60, seed=1)
    write_directory_tree(more, tmp_path / "held-out", "{row}.png")
    write_rows(
        "audit.csv",
        [row | {"image": row["image"].replace("inbox", "held-out")} for row in truth[:60]],
    )
    write_rows(
        "wrong.csv",
        [row | {"id": row["id"][5:]} for row in create_rows("moss", range(150), "train")],
    )
    output = run(
        "update", "v2", *common, "data.labels=wrong.csv", "data.audit=audit.csv", "output=v3"
    )
    assert "the alias champion has not moved" in output
    assert (get_champion_version(), len(client.search_model_versions("name = 'bars'"))) == (2, 3)

    client.set_registered_model_alias("bars", "champion", 1)
    assert json.loads(run("evaluate", CHAMPION, "truth.csv", "--json"))["accuracy"] == accuracies[0]
