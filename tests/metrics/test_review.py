import numpy as np
import pytest

from polydomain.inference.review import REASON_NAMES
from polydomain.metrics.review import compute_review_metrics

ROWS = [
    ("a", "a", None, "x"),
    ("a", "a", None, "x"),
    ("a", "a", "unknown_class", "x"),
    ("a", "b", "low_confidence", "x"),
    ("b", "b", "novel_domain", "y"),
    ("ring", "a", "unknown_class", "y"),
    ("ring", "b", "low_confidence", "y"),
    ("star", "b", None, "y"),
]


def compute_metrics(rows):
    return compute_review_metrics(*np.array(rows, object).T, ["a", "b", "absent"], REASON_NAMES)


def test_metrics_match_a_manual_calculation():
    metrics = compute_metrics(ROWS)
    per_domain = metrics.pop("per_domain")
    assert metrics.pop("by_reason") == {
        "unknown_class": 2 / 8,
        "novel_domain": 1 / 8,
        "unreliable_domain": 0,
        "low_confidence": 2 / 8,
    }
    known_accuracy = (2 / 4 + 1) / 2
    assert metrics == pytest.approx(
        {
            "fraction": 5 / 8,
            "error_recall": 3 / 4,
            "unreviewed_accuracy": 2 / 3,
            "unknown_class_recall": 1 / 3,
            "unknown_class_false_positive_rate": 1 / 5,
            "h_score": 2 / (1 / known_accuracy + 3),
        }
    )
    assert (per_domain["x"]["fraction"], per_domain["x"]["h_score"]) == (0.5, None)
    assert per_domain["y"]["h_score"] == pytest.approx(0.5)


def test_undefined_metrics_are_none():
    without_errors = compute_metrics(ROWS[:2])
    assert without_errors["error_recall"] is without_errors["unknown_class_recall"] is None
    only_unknown = compute_metrics(ROWS[5:7])
    assert only_unknown["unreviewed_accuracy"] is only_unknown["h_score"] is None


def test_h_score_is_zero_when_both_terms_are():
    assert compute_metrics([ROWS[3], ROWS[7]])["h_score"] == 0
