import html
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

import polydomain
from polydomain.cli.summaries import show_result
from polydomain.models.manifest import BranchStatus, Domain
from polydomain.models.serialization import read_manifest
from polydomain.pipeline.domain_status import HoldoutOutcomes, assign_statuses
from polydomain.pipeline.stages.plan_branches import BranchPlan
from polydomain.pipeline.summary import JobSummary
from polydomain.tracking.redaction import redact_summary
from tests.quick_jobs import INLINE_CPU_OVERRIDES, train, write_parquet
from tests.shapes import create_shapes_table, write_shapes

LABELLED = Domain(name="a")
FINETUNED = LABELLED.with_status(BranchStatus.FINETUNED, "", branch="0")
COLLAPSED = LABELLED.with_evidence("collapsed")
ACCURATE, RANDOM, ABSENT = [True] * 40, [True, True, False, False] * 10, []


@pytest.fixture
def assign(trained_model):
    """Two domains of 100 labelled samples each. The arguments describe the first."""
    empty_manifest = read_manifest(str(trained_model.directory))

    def run(
        domain=LABELLED,
        outcomes=ACCURATE,
        other_outcomes=ACCURATE,
        *,
        base=None,
        unlabelled=0,
        pending=range(0),
        is_complete=True,
        finetune_ids=(),
    ):
        fields = {"domains": [domain, Domain(name="b")], "holdout_failure": None}
        manifest = base or empty_manifest.model_copy(update=fields)
        indices = np.arange(200 + unlabelled)
        samples = SimpleNamespace(is_labelled=indices < 200, is_trainable=indices < 200)
        is_pending, no_labels = np.isin(indices, pending), np.full(len(indices), -1)
        plan = BranchPlan(manifest.domains, list(finetune_ids), [], is_pending, no_labels)
        is_correct = np.array([*outcomes, *other_outcomes], bool)
        rows = np.arange(len(is_correct))
        holdout = HoldoutOutcomes(rows % 2, is_correct, (rows >= len(outcomes)) * 1, is_complete)
        return assign_statuses(manifest, plan, samples, (indices // 100 == 1) * 1, holdout)

    return run


def get_statuses(manifest):
    return [domain.status for domain in manifest.domains]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "verified"),
        ({"domain": FINETUNED, "unlabelled": 5}, "verified"),
        ({"domain": FINETUNED, "unlabelled": 6}, "unverified"),
        ({"outcomes": ACCURATE[:18]}, "unverified"),
        ({"outcomes": ABSENT}, "unverified"),
        ({"outcomes": RANDOM}, "unreliable"),
        ({"pending": range(100)}, "unverified"),
        ({"domain": LABELLED.with_status(BranchStatus.ADAPTED, "", branch="0")}, "unverified"),
        ({"domain": COLLAPSED}, "unreliable"),
        ({"domain": COLLAPSED, "finetune_ids": [0]}, "verified"),
    ],
)
def test_status_follows_the_domains_own_evidence(assign, arguments, expected):
    assert get_statuses(assign(**arguments)) == [expected, "verified"]


@pytest.mark.parametrize("domain", [LABELLED, FINETUNED])
def test_unlabelled_images_need_a_passed_shift_check(assign, domain):
    unshifted = domain.with_fallback(BranchStatus.NO_SHIFT, "")
    shifted = domain.with_fallback(BranchStatus.FELL_BACK, "")
    assert get_statuses(assign(unshifted, unlabelled=80))[0] == "verified"
    assert get_statuses(assign(shifted, unlabelled=80))[0] == "unverified"
    with_later_images = assign(unshifted, unlabelled=80, pending=range(260, 280))
    assert get_statuses(with_later_images)[0] == "unverified"


@pytest.mark.parametrize(
    ("domain", "other_outcomes", "expected"),
    [
        (LABELLED, ABSENT, "verified"),
        (LABELLED, ACCURATE, "verified"),
        (COLLAPSED, ABSENT, "unreliable"),
    ],
)
def test_update_lifts_only_failures_of_the_holdout(assign, domain, other_outcomes, expected):
    base = assign(domain, RANDOM, other_outcomes)
    assert (base.holdout_failure is not None) == (other_outcomes == ABSENT)
    assert (get_statuses(base) == ["unreliable"] * 2) == (other_outcomes == ABSENT)
    updated = assign(base=base)
    assert get_statuses(updated) == [expected, "verified"] and updated.holdout_failure is None


@pytest.mark.parametrize("other_outcomes", [ACCURATE, ABSENT])
def test_update_without_the_holdout_images_keeps_the_statuses(assign, other_outcomes):
    base = assign(LABELLED, RANDOM, other_outcomes)
    assert assign(LABELLED, ABSENT, ABSENT, base=base, is_complete=False) == base


def test_update_without_the_holdout_images_still_sees_new_unlabelled_ones(assign):
    updated = assign(LABELLED, ABSENT, ABSENT, base=assign(), unlabelled=50, is_complete=False)
    assert get_statuses(updated) == ["unverified", "verified"]


def test_only_the_labelled_domain_is_verified(trained_model, tmp_path):
    overrides = ["discovery.mode=given", "data.holdout=0.3", "pretrain.steps=100"]
    overrides += [f"data.audit={trained_model.target}"]
    result = train(tmp_path / "model", trained_model.source, trained_model.target, *overrides)
    statuses = {domain["name"]: domain["status"] for domain in result.summary["domains"]}
    assert statuses == {"paper": "verified", "amber": "unverified", "steel": "unverified"}
    assert JobSummary(**result.summary).collect_metrics()["unreliable_domains"] == 0


def test_model_at_chance_is_unreliable_everywhere_and_says_so(tmp_path, capsys):
    table = create_shapes_table(["paper"], 300)
    labels = np.random.default_rng(0).permutation(table["label"].to_pylist())
    source = write_parquet(table.set_column(1, "label", pa.array(labels)), tmp_path / "s.parquet")
    target = write_shapes(tmp_path / "target.parquet", ["amber"], 30)
    result = train(tmp_path / "model", source, target, "discovery.mode=given", "data.holdout=0.3")
    summary = json.loads(Path(result.output, "summary.json").read_text())
    assert [domain["status"] for domain in summary["domains"]] == ["unreliable"] * 2
    assert "no better than chance" in summary["warnings"][0]
    assert JobSummary(**summary).collect_metrics()["unreliable_domains"] == 2

    reason = summary["domains"][0]["status_reason"]
    assert redact_summary(summary)["domains"][0]["status_reason"] == reason
    page = html.unescape(Path(result.output, "report.html").read_text())
    assert f"unreliable</span>: {reason}" in page
    show_result(result.output, summary)
    assert f"Unreliable (amber, paper): {reason}" in capsys.readouterr().out

    data = write_shapes(tmp_path / "new.parquet", ["amber", "moss"], 30, seed=1)
    rows = polydomain.predict(result.output, data, config=INLINE_CPU_OVERRIDES)
    assert rows["review"].to_numpy().all()
    assert "unreliable_domain" in rows["review_reason"].to_pylist()
    updated = polydomain.update(
        result.output, *INLINE_CPU_OVERRIDES, data={"target": data}, output=tmp_path / "updated"
    )
    assert [domain["status"] for domain in updated.summary["domains"]] == ["unreliable"] * 3
