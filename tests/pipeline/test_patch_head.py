"""The patch head through the public verbs, on specimen cards."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import polydomain
from polydomain.documents.fields import Box
from polydomain.errors import PolydomainError
from polydomain.events import Notice, Progress
from polydomain.synthetic import artwork
from polydomain.synthetic.designs import OSTRAVANE, QUILMARA, VELDORIA
from tests.quick_jobs import INLINE_CPU_OVERRIDES, are_tensors_equal, load_weights
from tests.specimens import render_cards, take_photo, write_cards, write_images

BRIEF_OVERRIDES = [
    "pretrain.steps=2",
    "adapt.steps=2",
    "pretrain.batch_size=8",
    "adapt.batch_size=8",
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("cards")
    return {
        "source": write_cards(root / "source.parquet", VELDORIA, 18),
        "target": write_cards(root / "target.parquet", OSTRAVANE, 36),
        "positive_class": "tampered",
    }


def train(data, output, *overrides, **options):
    config = [*INLINE_CPU_OVERRIDES, *BRIEF_OVERRIDES, "model.head=patch", {"data": data}]
    return polydomain.train(*config, *overrides, output=output, **options)


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    overrides = ["adapt.steps=150", "adapt.batch_size=16", "report.thumbnails=true"]
    return train(data, tmp_path_factory.mktemp("patch") / "model", *overrides)


def test_each_type_is_one_domain_with_its_own_branch(trained):
    domains = trained.summary["domains"]
    assert sorted((d["labelled"], d["unlabelled"], d["branch_status"]) for d in domains) == [
        (0, 36, "adapted"),
        (18, 0, "finetuned"),
    ]
    assert {domain["branch"] for domain in domains} == {"0", "1"}
    assert Path(trained.output, "report.html").read_text().count('class="heatmap"') == 6


def test_forgeries_of_the_unlabelled_type_are_detected(trained, tmp_path):
    cards = write_cards(tmp_path / "test.parquet", OSTRAVANE, 45, seed=1)
    scores = polydomain.predict(trained.output, cards, probabilities=True)["probability_tampered"]
    assert roc_auc_score(np.arange(45) % 3 == 0, scores) > 0.85


def test_an_image_that_cannot_be_aligned_is_under_review(trained, tmp_path):
    images = [
        *render_cards(QUILMARA, 2),
        np.zeros((7, 900, 3), np.uint8),
        *render_cards(OSTRAVANE, 1),
    ]
    predictions = polydomain.predict(trained.output, write_images(tmp_path / "mix.parquet", images))
    assert predictions["novel"].to_pylist() == [True, True, True, False]
    assert predictions["review_reason"].to_pylist()[:3] == ["novel_domain"] * 3


def test_explain_locates_the_edit_in_a_turned_photo(trained, tmp_path):
    card, field = (
        render_cards(OSTRAVANE, 1, seed=5)[0],
        Box(*artwork.get_field_position(OSTRAVANE, 3), 110, 23),
    )
    card[field.slices] = card[field.shift(-4, 4).slices].copy()
    mark = np.zeros_like(card)
    mark[field.slices] = 255
    photo, marked, blank = (
        take_photo(p, np.random.default_rng(0), 1)[0] for p in (card, mark, mark * 0)
    )
    polydomain.explain(
        trained.output, write_images(tmp_path / "photo.parquet", [photo]), tmp_path / "out"
    )
    region = pd.read_csv(tmp_path / "out" / "regions.csv").iloc[0]
    is_edited = (marked != blank).any(2)
    assert is_edited[Box(region.x, region.y, region.width, region.height).slices].mean() > 0.3


def test_an_update_adds_a_type_and_leaves_the_other_branches(trained, tmp_path):
    new_cards = write_cards(tmp_path / "new.parquet", QUILMARA, 18)
    overrides = [*INLINE_CPU_OVERRIDES, *BRIEF_OVERRIDES, f"data.target={new_cards}"]
    updated = polydomain.update(trained.output, *overrides, output=tmp_path / "model")
    assert [d["change"] for d in updated.summary["domains"]] == ["unchanged", "unchanged", "new"]
    for prefix in ("network.branches.0.", "network.branches.1.", "network.templates.0"):
        assert are_tensors_equal(*(load_weights(r.output, prefix) for r in (trained, updated)))
    assert set(polydomain.predict(updated.output, new_cards)["domain"].to_pylist()) == {"domain-2"}


def test_selected_labels_train_their_type(trained, data, tmp_path):
    rows = polydomain.select(trained.output, data["target"], 9, audit_fraction=1 / 3).to_pylist()
    with (tmp_path / "labels.csv").open("w") as file:
        csv.writer(file).writerows(
            [["id", "purpose", "label"]]
            + [
                [r["id"], r["purpose"], "genuine" if int(r["id"][7:]) % 3 else "tampered"]
                for r in rows
            ]
        )
    overrides = [*INLINE_CPU_OVERRIDES, *BRIEF_OVERRIDES, f"data.labels={tmp_path / 'labels.csv'}"]
    summary = polydomain.update(trained.output, *overrides, output=tmp_path / "model").summary
    (retrained,) = (domain for domain in summary["domains"] if domain["change"] == "retrained")
    assert retrained["verdict"].startswith("trained on 36 documents (6 labelled)")
    assert summary["target"]["accuracy_interval"]


def test_an_interrupted_job_resumes_to_the_same_weights(data, tmp_path):
    data, steps = data | {"target": []}, []
    overrides = ["adapt.steps=60", "runtime.checkpoint_seconds=0"]

    def interrupt_once(event):
        if isinstance(event, Progress) and event.stage == "adapt/0":
            steps.append(event.done)
            if steps == [0, 50]:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "resumed", *overrides, on_event=interrupt_once)
    train(data, tmp_path / "resumed", *overrides, on_event=interrupt_once)
    train(data, tmp_path / "reference", *overrides)
    assert steps == [0, 50, 50, 60]
    assert are_tensors_equal(*(load_weights(tmp_path / name) for name in ("resumed", "reference")))


def test_given_domains_name_the_types_and_an_untrained_branch_is_unreliable(data, tmp_path):
    domains = train(data, tmp_path / "model", "discovery.mode=given").summary["domains"]
    assert {(d["name"], d["status"]) for d in domains} == {
        ("Veldoria", "unreliable"),
        ("Ostravane", "unreliable"),
    }


def test_without_adaptation_only_the_labelled_type_gets_a_branch(data, tmp_path):
    domains = train(data, tmp_path / "model", "adapt.method=none").summary["domains"]
    assert {(d["labelled"], d["branch_status"]) for d in domains} == {
        (18, "finetuned"),
        (0, "disabled"),
    }


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.positive_class=null", "without data.positive_class"),
        ("model.backbone=small", "with model.backbone=small"),
        ("adapt.method=adda", "with adapt.method=adda"),
        ("model.image_size=64", "at least 96 px"),
        ("discovery.min_support=100", "found no document type"),
    ],
)
def test_an_unusable_setting_is_refused_by_name(data, tmp_path, override, message):
    with pytest.raises(PolydomainError, match=message):
        train(data, tmp_path / "model", override)


@pytest.mark.parametrize(("cue", "expected_head"), [("local", "patch"), ("global", "auto")])
def test_auto_takes_the_head_that_validates_better(
    cue, expected_head, tiny_towers, tmp_path, monkeypatch
):
    from polydomain.driver.patches import validation

    monkeypatch.setattr(
        validation, "_SCHEDULE", validation._SCHEDULE._replace(steps=100, batch_size=16)
    )
    source = write_cards(tmp_path / "source.parquet", OSTRAVANE, 60)
    if cue == "global":
        cards = [card // (1 + index % 2) for index, card in enumerate(render_cards(OSTRAVANE, 30))]
        source = write_images(tmp_path / "dim.parquet", cards, label=["genuine", "tampered"] * 15)
    events, data = [], {"source": source, "positive_class": "Tampered"}
    report = polydomain.check(*INLINE_CPU_OVERRIDES, data=data, on_event=events.append)
    assert report["config"]["model"]["head"] == expected_head
    assert any(isinstance(event, Notice) and "head's AUC" in event.text for event in events)
