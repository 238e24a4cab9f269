"""Jobs with `data.labels`, on a network from random weights and on a frozen linear head."""

from pathlib import Path

import numpy as np
import pytest

import polydomain
from polydomain import PolydomainError
from polydomain.events import Progress
from polydomain.models.serialization import read_manifest
from polydomain.pipeline.state import load_base_samples
from tests.labelling.label_tables import (
    SWAPPED_CLASSES,
    create_rows,
    fill_labels,
    get_label,
    read_rows,
    write_rows,
)
from tests.quick_jobs import (
    INLINE_CPU_OVERRIDES,
    are_tensors_equal,
    load_weights,
    read_files,
    train,
    train_on_shapes,
)
from tests.shapes import CLASSES, write_shapes

LONGER_ADAPTATION = ("adapt.steps=50", "adapt.batch_size=16", "adapt.checks=true")


@pytest.fixture(scope="module")
def frozen_model(tmp_path_factory):
    """Its branches train on stored feature vectors."""
    directory = tmp_path_factory.mktemp("frozen")
    return train_on_shapes(directory, "model.finetune=frozen", "pretrain.learning_rate=0.01")


def update(model, output, rows, *overrides, **data):
    labels = rows if isinstance(rows, str) else write_rows(f"{output}.csv", rows)
    data = {"labels": labels, **data}
    return polydomain.update(model, *INLINE_CPU_OVERRIDES, *overrides, data=data, output=output)


def measure_accuracy(model, data, classes=CLASSES, domain="amber"):
    rows = polydomain.predict(model, data).to_pylist()
    return np.mean([r["label"] == get_label(r["id"], classes) for r in rows if domain in r["id"]])


def list_stored_labels(model):
    samples, classes = load_base_samples(str(model))[0], read_manifest(str(model)).classes
    return sorted(classes[label] for label in samples.target_labels[samples.has_train_label])


@pytest.mark.parametrize("method", ["auto", "adda", "none"])
def test_train_labels_overrule_the_source(trained_model, tmp_path, method):
    rows = create_rows("amber", range(18), "train", SWAPPED_CLASSES)
    overrides = (*LONGER_ADAPTATION, f"adapt.method={method}")
    result = update(trained_model.directory, tmp_path / "new", rows, *overrides)
    assert measure_accuracy(trained_model.directory, trained_model.target, SWAPPED_CLASSES) < 0.5
    assert measure_accuracy(result.output, trained_model.target, SWAPPED_CLASSES) > 0.7
    changes = [domain["change"] for domain in result.summary["domains"]]
    assert changes.count("retrained") == 1
    assert result.summary["target"]["accuracy"] is None


def test_linear_head_learns_from_labels_without_any_image(tiny_towers, tmp_path):
    source = write_shapes(tmp_path / "source.parquet", ["paper"], 60)
    target = write_shapes(tmp_path / "target.parquet", ["amber"], 90)
    model = train(tmp_path / "v1", source, target, "model.backbone=dinov2", "discovery.mode=off")
    polydomain.select(model.output, target, 30, selection := tmp_path / "selection.csv")
    moved_target = Path(target).rename(tmp_path / "moved.parquet")
    Path(source).unlink()
    labels = fill_labels(selection, ["plus"])
    result = update(model.output, tmp_path / "v2", labels, *LONGER_ADAPTATION)
    assert measure_accuracy(result.output, moved_target, ["plus"]) > 0.9
    assert (result.summary["target"]["train_labels"], result.summary["target"]["accuracy"]) == (
        21,
        1,
    )


def test_one_label_changes_the_model(frozen_model, tmp_path):
    result = update(frozen_model.directory, tmp_path / "new", create_rows("amber", [0], "train"))
    before, after = (load_weights(d, "network.") for d in (frozen_model.directory, result.output))
    assert not are_tensors_equal(before, after)


def test_audit_labels_change_the_accuracy_and_no_weight(frozen_model, tmp_path):
    results = []
    for name, classes in (("true", CLASSES), ("wrong", ["plus", "other", "down"])):
        rows = create_rows("amber", range(6), "train")
        rows += create_rows("amber", range(6, 66), "audit", classes)
        labels = f"data.labels={write_rows(tmp_path / f'{name}.csv', rows)}"
        overrides = (labels, "model.finetune=frozen", "discovery.mode=off", "pretrain.steps=50")
        results.append(train(tmp_path / name, frozen_model.source, frozen_model.target, *overrides))
    assert are_tensors_equal(*(load_weights(result.output) for result in results))
    true_summary, wrong_summary = (result.summary for result in results)
    assert true_summary["target"]["accuracy"] > wrong_summary["target"]["accuracy"]
    assert wrong_summary["classes"] == CLASSES
    assert any(
        "'other'" in text and "count as errors" in text for text in wrong_summary["warnings"]
    )


def test_audit_labels_verify_a_domain_and_bound_its_accuracy(trained_model, tmp_path):
    rows = create_rows("amber", range(60), "audit")
    summary = update(trained_model.directory, tmp_path / "new", rows).summary
    name, row = max(
        summary["target"]["per_domain"].items(), key=lambda item: item[1]["audit_labels"]
    )
    low, high = row["accuracy_interval"]
    assert low <= measure_accuracy(tmp_path / "new", trained_model.target) <= high
    assert next(d["status"] for d in summary["domains"] if d["name"] == name) == "verified"
    assert summary["target"]["measured_fraction"] == pytest.approx(0.5, abs=0.1)
    assert summary["target"]["accuracy_interval"][0] < 0.55


def test_labels_accumulate_and_can_be_corrected(frozen_model, tmp_path):
    update(frozen_model.directory, tmp_path / "v2", create_rows("amber", [0, 1], "train"))
    rows = create_rows("amber", [1, 2], "train", ["plus"]) + create_rows("amber", [0], "audit")
    summary = update(tmp_path / "v2", tmp_path / "v3", rows).summary
    assert list_stored_labels(tmp_path / "v3") == ["across", "plus", "plus"]
    assert any("stay train labels" in text for text in summary["warnings"])
    summary = update(tmp_path / "v3", tmp_path / "v4", rows).summary
    assert {domain["change"] for domain in summary["domains"]} == {"unchanged"}
    assert not any(b"amber/" in content for content in read_files(tmp_path / "v4/state").values())


def test_label_adds_a_class_and_leaves_other_domains_alone(trained_model, tmp_path):
    classes = ["across", "down", "cross"]
    rows = create_rows("amber", range(24), "train", classes)
    result = update(trained_model.directory, tmp_path / "new", rows, *LONGER_ADAPTATION)
    assert result.summary["classes"] == [*CLASSES, "cross"]
    assert measure_accuracy(result.output, trained_model.target, classes) > 0.8
    before, after = (
        polydomain.predict(model, trained_model.source)["confidence"].to_numpy()
        for model in (trained_model.directory, result.output)
    )
    assert after == pytest.approx(before, abs=1e-3)
    moss = write_shapes(tmp_path / "moss.parquet", ["moss"])
    polydomain.update(
        result.output, *INLINE_CPU_OVERRIDES, data={"target": moss}, output=tmp_path / "v3"
    )


def test_third_class_is_refused_beside_a_positive_class(tmp_path):
    data = write_shapes(tmp_path / "data.parquet", ["paper"], 20, classes=CLASSES[:2])
    target = write_shapes(tmp_path / "target.parquet", ["amber"], 20, classes=CLASSES[:2])
    labels = write_rows(tmp_path / "labels.csv", create_rows("amber", [2], "train"))
    with pytest.raises(PolydomainError, match="line 2: 'plus' would be a third class"):
        train(tmp_path / "model", data, target, f"data.labels={labels}", "data.positive_class=down")


def test_table_without_purposes_trains_and_is_cross_validated(frozen_model, tmp_path):
    generator = np.random.default_rng(0)
    rows = [{"id": f"amber/{i}.png", "label": generator.choice(CLASSES)} for i in range(45)]
    target = update(frozen_model.directory, tmp_path / "new", rows).summary["target"]
    assert (target["train_labels"], target["method"]) == (45, "cross-validation")
    assert target["accuracy"] < 0.6  # The labels are noise, which only an in-sample score fits.


def test_update_keeps_the_branch_that_the_audit_labels_favor(trained_model, tmp_path):
    rows = create_rows("amber", range(18), "train", SWAPPED_CLASSES)
    rows += create_rows("amber", range(18, 48), "audit")
    result = update(trained_model.directory, tmp_path / "new", rows, *LONGER_ADAPTATION)
    weights = (load_weights(d, "network.") for d in (trained_model.directory, result.output))
    assert are_tensors_equal(*weights)
    assert any("kept the previous branch" in d["verdict"] for d in result.summary["domains"])
    assert result.summary["comparison"]["labels"]["lost"] == 0


@pytest.mark.exhaustive
def test_interrupted_job_with_labels_resumes_to_the_same_model(trained_model, tmp_path):
    labels = write_rows(tmp_path / "labels.csv", create_rows("amber", range(9), ""))
    overrides = [*INLINE_CPU_OVERRIDES, f"data.labels={labels}", "runtime.checkpoint_seconds=0"]
    overrides += ["adapt.steps=51", "adapt.batch_size=4", "adapt.checks=true"]

    def interrupt(event):
        if isinstance(event, Progress) and event.stage.startswith("adapt") and event.done == 50:
            raise KeyboardInterrupt

    model = trained_model.directory
    expected = polydomain.update(model, *overrides, output=tmp_path / "expected")
    with pytest.raises(KeyboardInterrupt):
        polydomain.update(model, *overrides, output=tmp_path / "resumed", on_event=interrupt)
    resumed = polydomain.update(model, *overrides, output=tmp_path / "resumed")
    assert are_tensors_equal(load_weights(expected.output), load_weights(resumed.output))
    assert resumed.summary["target"] == expected.summary["target"]


def test_search_scores_trials_by_cross_validated_labels(frozen_model, tmp_path):
    rows = create_rows("amber", range(18), "train") + create_rows("amber", range(18, 28), "audit")
    search = polydomain.tune(
        *INLINE_CPU_OVERRIDES,
        *("model.finetune=frozen", "pretrain.steps=20", "adapt.steps=5", "discovery.mode=off"),
        "adapt.checks=false",
        data={
            "source": frozen_model.source,
            "target": frozen_model.target,
            "labels": write_rows(tmp_path / "labels.csv", rows),
        },
        tune={"trials": 3, "search": {"adapt.learning_rate": {"choices": [100]}}},
        output=tmp_path / "model",
    ).summary["search"]
    assert search["objective"] == "cross-validated score"
    assert [trial["state"] for trial in search["trials"]] == ["trained", "trained", "repeat"]
    scores = [trial["metrics"]["score"] for trial in search["trials"]]
    first, second = (trial["metrics"]["default_agreement"] for trial in search["trials"][:2])
    assert first > second
    assert search["best"] == np.argmax(scores) and 0 < min(scores) <= max(scores) < 1


def test_model_of_class_names_alone_learns_a_new_class(tiny_towers, tmp_path):
    target = write_shapes(tmp_path / "target.parquet", ["amber"], 60)
    labels = write_rows(tmp_path / "labels.csv", create_rows("amber", range(20), "train", ["new"]))
    overrides = ("model.backbone=siglip2", "data.class_descriptions=[across, down]")
    result = train(tmp_path / "model", None, target, f"data.labels={labels}", *overrides)
    assert result.summary["classes"] == ["across", "down", "new"]
    assert measure_accuracy(result.output, target, ["new"]) > 0.9


def test_given_domain_below_min_support_is_refitted(frozen_model, tmp_path):
    overrides = ("discovery.mode=given", "model.finetune=frozen")
    model = train(tmp_path / "v1", frozen_model.source, None, *overrides).output
    moss = write_shapes(tmp_path / "moss.parquet", ["moss"], 15)
    assert set(polydomain.select(model, moss, 5)["id"].to_pylist()) < {
        f"moss/{i}.png" for i in range(15)
    }
    rows = create_rows("moss", range(8), "train", ["plus"])
    result = update(model, tmp_path / "v2", rows, target=moss)
    assert [d["branch_status"] for d in result.summary["domains"]] == ["pretrained", "refitted"]
    assert measure_accuracy(result.output, moss, ["plus"], "moss") == 1


@pytest.mark.exhaustive
def test_two_workers_select_and_update_as_one_does(frozen_model, tmp_path):
    model, two_workers = frozen_model.directory, ["runtime.workers=2", "runtime.engine=ray"]
    ids = [
        polydomain.select(model, frozen_model.target, 40, tmp_path / "rows.csv", config=config)[
            "id"
        ]
        for config in ([*INLINE_CPU_OVERRIDES, *two_workers], INLINE_CPU_OVERRIDES)
    ]
    assert ids[0] == ids[1]
    rows = read_rows(fill_labels(tmp_path / "rows.csv", SWAPPED_CLASSES))
    labels = write_rows(tmp_path / "rows.csv", [row | {"purpose": ""} for row in rows])
    first, second = (
        update(model, tmp_path / name, labels, *LONGER_ADAPTATION, *overrides).summary["target"]
        for name, overrides in (("one", []), ("two", two_workers))
    )
    assert first["accuracy"] == pytest.approx(second["accuracy"], abs=0.06)
