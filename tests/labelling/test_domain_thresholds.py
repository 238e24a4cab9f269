import numpy as np
import pytest
from scipy.special import expit

import polydomain
from polydomain.metrics.thresholds import fit_confident_threshold
from polydomain.pipeline.domain_thresholds import ThresholdEvidence, fit_domain_threshold
from tests.labelling.label_tables import create_rows, write_rows
from tests.quick_jobs import INLINE_CPU_OVERRIDES, train
from tests.shapes import CLASSES, write_shapes

TWO_CLASSES = CLASSES[:2]


def fit_without_labels(bona_fide_mean, attack_mean):
    """Return the threshold, and its BPCER."""
    generator = np.random.default_rng(0)
    scores = expit(generator.normal([[bona_fide_mean], [attack_mean]], 1, (2, 500)))
    evidence = ThresholdEvidence(np.empty(0), 0, False, scores.ravel(), scores.ravel)
    threshold = fit_domain_threshold(evidence, 0.01, 0.05, 0.95)
    return threshold, (scores[0] > threshold.value).mean()


@pytest.mark.parametrize("count", [59, 100, 400])
def test_threshold_holds_the_rate_at_its_confidence_and_no_further(count):
    draws = np.random.default_rng(0).random((2000, count))
    rates = 1 - np.array([fit_confident_threshold(scores, 0.05, 0.95) for scores in draws])
    assert 0.94 <= (rates <= 0.05).mean() <= 0.98


def test_separated_scores_establish_a_threshold_without_labels():
    threshold, bpcer = fit_without_labels(-4, 4)
    assert bpcer == pytest.approx(0.05, abs=0.01)
    assert (threshold.reviews_rejections, threshold.labels_needed) == (False, 59)


@pytest.mark.parametrize("means", [(-0.5, 0.5), (2, 10), (-3, -3)])
def test_overlapping_or_shifted_scores_put_rejections_under_review(means):
    assert fit_without_labels(*means)[0].reviews_rejections


def test_each_domain_serves_its_own_threshold(tmp_path):
    source = write_shapes(tmp_path / "source.parquet", ["paper"], classes=TWO_CLASSES)
    target = write_shapes(tmp_path / "target.parquet", ["moss"], 300, classes=TWO_CLASSES)
    overrides = ["data.positive_class=down", "decision.bpcer=0.1", "data.holdout=0.3"]
    overrides += ["discovery.mode=given", "model.finetune=frozen", "decision.min_confidence=0"]
    summary = train(tmp_path / "v1", source, target, *overrides).summary
    assert [d["threshold"]["basis"] for d in summary["domains"]] == ["scores", "holdout"]
    assert "needs 29 more bona fide audit labels" in summary["domains"][0]["threshold"]["message"]
    rows = polydomain.predict(tmp_path / "v1", target).to_pylist()
    assert {row["review"] for row in rows if row["label"] == "down"} == {True}

    labels = write_rows(
        tmp_path / "labels.csv", create_rows("moss", range(120), "audit", TWO_CLASSES)
    )
    summary = polydomain.update(
        tmp_path / "v1", *INLINE_CPU_OVERRIDES, data={"labels": labels}, output=tmp_path / "v2"
    ).summary
    threshold, rates = summary["domains"][0]["threshold"], summary["target"]["per_domain"]["moss"]
    assert (threshold["basis"], threshold["reviews_rejections"]) == ("audit", False)
    assert rates["bpcer"] == 2 / 60  # One score exceeds the threshold, and one is equal to it.
    served = polydomain.evaluate(tmp_path / "v2", target)["binary"]
    assert served["bpcer"] <= 0.1
    assert rates["apcer_interval"][0] <= served["apcer"] <= rates["apcer_interval"][1]
    assert polydomain.evaluate(tmp_path / "v2", target, threshold=0)["binary"]["bpcer"] == 1
