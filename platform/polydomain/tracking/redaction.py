"""What MLflow receives unless `tracking.log_ids` is set: no image id and no data location.

Each filter is an allowlist, so a new key or file stays out of MLflow until it is listed here.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from polydomain.config.loading import flatten_config
from polydomain.config.schema import Config
from polydomain.models.serialization import MANIFEST, STATE, WEIGHTS
from polydomain.report.page import Report
from polydomain.tuning.trial_store import Trial

REDACTED = "(not logged: tracking.log_ids is false)"

# Prefixes of the config keys whose text is logged. Numbers and booleans are always logged.
_CONFIG_TEXT_KEYS = (
    *("model.", "augment.", "pretrain.", "adapt.", "discovery.", "decision.", "tune."),
    *("data.columns.", "data.positive_class", "data.metadata", "data.layout", "data.splits"),
    *("runtime.engine", "runtime.workers", "runtime.device", "runtime.precision"),
    *("tracking.experiment", "tracking.register_as"),
)

type Allowlist = Mapping[str, "Allowlist | None"]
"""Maps each allowed key to the allowlist of its value, or to None to allow the whole value."""

_SCORE_KEYS = dict.fromkeys(
    (
        *("images", "accuracy", "accuracy_interval", "balanced_accuracy"),
        *("balanced_accuracy_interval", "calibration_error", "per_class", "per_domain"),
        *("worst_domain", "confusion", "unknown_classes", "binary", "threshold", "novel_share"),
        *("unreadable", "unlabelled", "review"),
    )
)
_SUMMARY_KEYS: Allowlist = {
    **dict.fromkeys(
        (
            "classes",
            "clusters",
            "novel_images",
            "class_dependence",
            "parameters",
            "report",
            "text_prior",
            "target",
            "comparison",
        )
    ),
    "domains": dict.fromkeys(
        (
            *("name", "images", "labelled", "unlabelled", "spread", "distance_from_source"),
            *("branch", "branch_status", "verdict", "class_shares", "change"),
            *("status", "status_reason", "threshold"),
        )
    ),
    "holdout": dict.fromkeys(("images", "accuracy", "per_domain")),
    "audit": {
        **dict.fromkeys(("source_only", "adapted"), _SCORE_KEYS),
        **dict.fromkeys(("excluded", "by_found_domain")),
    },
    "tracking": {"run_id": None},
    "search": {
        **dict.fromkeys(("objective", "best", "pareto_front", "space")),
        "trials": dict.fromkeys(
            (
                *("number", "values", "state", "reason", "partition", "same_as", "metrics"),
                *("started", "seconds"),
            )
        ),
    },
}
_REPORT_DATA_KEYS: Allowlist = {
    **dict.fromkeys(("map", "considered")),
    "effects": dict.fromkeys(("changed", "thumbnails", "heatmaps")),
    "to_label": dict.fromkeys(("domain", "classes", "probabilities", "thumbnail")),
}


def find_redacted_keys(config: Config) -> list[str]:
    """The dotted keys of `config` whose values must not be logged."""
    defaults = flatten_config(Config())
    return [
        key
        for key, value in flatten_config(config).items()
        if not key.startswith(_CONFIG_TEXT_KEYS)
        and not isinstance(value, int | float)
        and value != defaults[key]
    ]


def redact_config(config: Config) -> dict[str, Any]:
    """The content of `config.json`, with the default value for each redacted key."""
    content, defaults = config.model_dump(mode="json"), flatten_config(Config())
    for key in find_redacted_keys(config):
        *section_names, name = key.split(".")
        section = content
        for section_name in section_names:
            section = section[section_name]
        section[name] = defaults[key]
    return content


def redact_summary(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Warnings and unreadable images are reduced to their counts."""
    redacted = _select_keys(summary, _SUMMARY_KEYS)
    for trial in redacted["search"]["trials"] if redacted.get("search") else ():
        trial["reason"] = _redact_reason(trial["state"], trial["reason"])
    warning_count = len(summary["warnings"])
    notice = f"Warnings in the model directory's own report: {warning_count:,} {REDACTED}."
    return {
        **redacted,
        "warnings": [notice] if warning_count else [],
        "unreadable": [{"id": None, "error": None} for _ in summary["unreadable"]],
    }


def redact_report(report: Report) -> Report:
    report_data = _select_keys(report.report_data, _REPORT_DATA_KEYS)
    return replace(report, summary=redact_summary(report.summary), report_data=report_data)


def redact_trial(trial: Trial) -> Trial:
    return trial.model_copy(update={"reason": _redact_reason(trial.state, trial.reason)})


def redact_error(error: BaseException) -> str:
    """Only the exception's type: any message may name a file."""
    return f"{type(error).__name__} {REDACTED}"


def is_id_free_file(relative_path: str) -> bool:
    """Whether a file of the model directory may be logged unchanged."""
    return relative_path in (MANIFEST, WEIGHTS) or relative_path.startswith(f"{STATE}/")


def _redact_reason(state: str, reason: str) -> str:
    """A failed trial's reason is an exception's message. Other reasons hold only numbers."""
    return REDACTED if state == "failed" else reason


def _select_keys(value: Any, allowlist: Allowlist | None) -> Any:
    """Applies `allowlist` to a mapping, or to each mapping in a list."""
    if allowlist is None or value is None:
        return value
    if isinstance(value, list):
        return [_select_keys(item, allowlist) for item in value]
    return {
        key: _select_keys(item, allowlist[key]) for key, item in value.items() if key in allowlist
    }
