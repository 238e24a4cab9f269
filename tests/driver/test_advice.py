"""Following a piece of advice changes something."""

import json
import re
import shutil
from collections import Counter

import pyarrow as pa
import pytest

import polydomain
from polydomain.events import Notice
from tests.quick_jobs import INLINE_CPU_OVERRIDES, get_majority_domain, write_parquet
from tests.shapes import create_shapes_table, write_shapes

UPDATE_ADVICE = "`polydomain update`"


def predict(model, data):
    events = []
    rows = polydomain.predict(model, data, config=INLINE_CPU_OVERRIDES, on_event=events.append)
    return rows, " ".join(event.text for event in events if isinstance(event, Notice))


def update(model, output, *overrides, **data):
    return polydomain.update(model, *INLINE_CPU_OVERRIDES, *overrides, data=data, output=output)


def test_predict_counts_the_images_under_review_by_reason(trained_model, tmp_path):
    table = create_shapes_table(["paper", "amber", "moss"], 10, seed=2)
    contents = [image["bytes"] for image in table["image"].to_pylist()]
    data = write_parquet(pa.table({"image": [*contents, b"text"]}), tmp_path / "data.parquet")
    rows, notices = predict(trained_model.directory, data)
    reviewed = rows.filter(rows["review"])
    assert f"Images under review: {len(reviewed)} of 31 (" in notices
    expected = Counter(reason or "unreadable" for reason in reviewed["review_reason"].to_pylist())
    details = re.search(r"\((.*)\)", notices)[1]
    assert {name: int(count) for name, count in re.findall(r"(\w+): (\d+)", details)} == expected


def test_advised_update_adds_a_domain(trained_model, tmp_path):
    data = write_shapes(tmp_path / "moss.parquet", ["moss"], 70)
    assert UPDATE_ADVICE in predict(trained_model.directory, data)[1]
    result = update(trained_model.directory, tmp_path / "model", target=data)
    assert result.summary["domains"][-1]["change"] == "new"
    assert UPDATE_ADVICE not in predict(result.output, data)[1]


@pytest.mark.parametrize("case", ["too few", "copies", "no state", "seen"])
def test_no_update_is_advised_that_would_train_nothing(trained_model, tmp_path, case):
    model = shutil.copytree(trained_model.directory, tmp_path / "model")
    table = create_shapes_table(["moss"], 40 if case in ("too few", "copies") else 70)
    data = write_parquet(
        pa.concat_tables([table] * (1 + (case == "copies"))), tmp_path / "d.parquet"
    )
    if case == "no state":
        shutil.rmtree(model / "state")
    if case == "seen":
        model = update(model, tmp_path / "seen", "discovery.min_support=100", target=data).output
        shutil.copy(trained_model.directory / "config.json", model)  # Restores min_support.
    rows, notices = predict(model, data)
    assert rows["novel"].to_numpy().mean() > 0.8 and UPDATE_ADVICE not in notices


def test_min_support_source_images_train_a_domain_and_fewer_get_a_warning(trained_model, tmp_path):
    config = json.loads((trained_model.directory / "config.json").read_text())
    label_count = config["discovery"]["min_support"]
    table = create_shapes_table(["amber"])
    rows, _ = predict(trained_model.directory, write_parquet(table, tmp_path / "amber.parquet"))
    name = get_majority_domain(rows)
    table = table.filter(rows["domain"].to_numpy() == name)
    for count, expected in ((label_count, "retrained"), (label_count - 1, "unchanged")):
        source = write_parquet(table[:count], tmp_path / f"{count}.parquet")
        summary = update(trained_model.directory, tmp_path / str(count), source=source).summary
        assert {d["name"]: d["change"] for d in summary["domains"]}[name] == expected
        assert ("trained no branch" in " ".join(summary["warnings"])) == (expected == "unchanged")
