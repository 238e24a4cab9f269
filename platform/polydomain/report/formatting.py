"""Selection and formatting of a summary's content, shared by the report and the console."""

from collections.abc import Mapping
from typing import Any

JsonObject = Mapping[str, Any]


def rank_trials(search: JsonObject) -> list[JsonObject]:
    """The published trial first, then the others by descending score."""
    return sorted(
        search["trials"],
        key=lambda t: (t["number"] != search["best"], -t["metrics"].get("score", -float("inf"))),
    )


def has_unverified_target(summary: JsonObject) -> bool:
    """Whether no labels measure the accuracy on some unlabelled images."""
    is_measured = summary["audit"] or (summary["target"] and summary["target"]["method"])
    return not is_measured and any(
        domain["unlabelled"] and domain["status"] != "verified" for domain in summary["domains"]
    )


def list_target_rates(target: JsonObject) -> dict[str, str]:
    """Return the title of each rate to show, by its key."""
    rows = target["per_domain"].values()
    return {"accuracy": "Accuracy (95% interval)"} | {
        key: key.upper() for key in ("apcer", "bpcer") if any(row[key] is not None for row in rows)
    }


def list_target_notes(target: JsonObject) -> list[str]:
    notes = []
    if target["method"] == "cross-validation":
        notes.append(
            "Labels without a purpose are cross-validated. That holds only if their images were "
            "drawn at random."
        )
    if 0 < target["measured_fraction"] < 1:
        notes.append(
            f"The labels measure {target['measured_fraction']:.0%} of the target. The overall "
            "interval allows any accuracy on the rest."
        )
    if count := target["labels_needed"]:
        notes.append(
            f"An interval {100 * target['interval_width']:g} points wide (report.interval_width) "
            f"needs about {count:,} more audit labels."
        )
    return notes


def list_comparisons(summary: JsonObject) -> list[tuple[str, str, JsonObject]]:
    """Return the source of the labels, the domain and the result of each comparison."""
    titles = {"labels": "data.labels", "audit": "data.audit", "holdout": "holdout"}
    return [
        (titles[key], name, row)
        for key, result in (summary["comparison"] or {}).items()
        if result
        for name, row in [*result["per_domain"].items(), ("all", result)]
    ]


def format_compact(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
