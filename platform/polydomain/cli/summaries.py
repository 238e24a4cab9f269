"""Console output for the result of each verb."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from polydomain.cli.labels import show_label_results
from polydomain.cli.search import show_search
from polydomain.cli.text import format_percent, print_line, show_table
from polydomain.report.formatting import has_unverified_target

Report = Mapping[str, Any]

_MAX_CONFUSION_CLASSES = 12
_MAX_CLASSES = 50


def show_result(output: str, summary: Report) -> None:
    if search := summary.get("search"):
        show_search(search)
    domains = summary["domains"]
    change_keys = ["change"] if any(domain["change"] != "new" for domain in domains) else []
    keys = ["name", "labelled", "unlabelled", *change_keys, "status", "verdict"]
    header = ["Domain", "Labelled", "Unlabelled", *map(str.title, change_keys), "Status", "Branch"]
    show_table(header, ([domain[key] for key in keys] for domain in domains))
    _show_status_reasons(domains)
    _show_data_notes(summary)
    if text_prior := summary["text_prior"]:
        print_line(f"Class names were {text_prior}.")
    if holdout := summary["holdout"]:
        accuracy = format_percent(holdout["accuracy"])
        print_line(f"Accuracy on {holdout['images']:,} held-out source images: {accuracy}")
    if audit := summary["audit"]:
        source_only, adapted = audit["source_only"], audit["adapted"]
        domain_scores = [
            (name, source_only["per_domain"][name], row)
            for name, row in adapted["per_domain"].items()
        ]
        show_table(
            ["Audit domain", "Images", "Source-only", "Adapted"],
            (
                [
                    name,
                    adapted_scores["images"],
                    format_percent(source_scores["accuracy"]),
                    format_percent(adapted_scores["accuracy"]),
                ]
                for name, source_scores, adapted_scores in [
                    *domain_scores,
                    ("all", source_only, adapted),
                ]
            ),
        )
        _show_review(adapted["review"])
    show_label_results(summary)
    if has_unverified_target(summary):
        print_line(
            "Accuracy on the target is unverified. To measure and improve it, label the images "
            "that `polydomain select` lists, and pass them to `polydomain update` as data.labels."
        )
    print_line(f"Model:  {output}")
    if report := summary.get("report"):
        print_line(f"Report: {output}/{report}")
    if tracking := summary["tracking"]:
        uri = tracking["uri"]
        ui_access = (
            uri if uri.startswith("http") else f"mlflow ui --backend-store-uri {shlex.quote(uri)}"
        )
        print_line(f"MLflow: {ui_access}  (run {tracking['run_id']})")


def show_discovery(summary: Report) -> None:
    show_table(
        ["Domain", "Images", "Labelled", "Spread", "From source", "Examples"],
        (
            [
                *(domain[key] for key in ("name", "images", "labelled")),
                f"{domain['spread']:.2f}",
                "-" if (distance := domain["distance_from_source"]) is None else f"{distance:.2f}",
                ", ".join(domain["examples"][:3]),
            ]
            for domain in summary["domains"]
        ),
    )
    for column, overlap in summary["overlap"].items():
        print_line(f"Overlap with the column {column}: NMI {overlap['nmi']:.2f}")
        show_table(
            ["Domain", column],
            ([name, _format_counts(counts)] for name, counts in overlap["counts"].items()),
        )
    _show_data_notes(summary)


def show_evaluation(report: Report) -> None:
    print_line(f"Images: {report['images']:,}   (intervals are 95%)")
    print_line(f"Accuracy: {_format_rate(report, 'accuracy')}")
    print_line(f"Balanced accuracy: {_format_rate(report, 'balanced_accuracy')}")
    print_line(f"Calibration error: {format_percent(report['calibration_error'])}")
    if binary := report.get("binary"):
        auc = "-" if binary["auc"] is None else f"{binary['auc']:.4f}"
        print_line(f"AUC: {auc}   EER: {format_percent(binary['eer'])}")
        if binary["positive_class"] is not None:
            print_line(
                f"APCER: {_format_rate(binary, 'apcer')}   BPCER: {_format_rate(binary, 'bpcer')}"
            )
    if report["threshold"] is not None:
        print_line(f"Threshold: {report['threshold']!r}")
    _show_review(report["review"])
    for title, key in (("Class", "per_class"), ("Domain", "per_domain")):
        rows = (
            [name, row["images"], _format_rate(row, "accuracy")]
            for name, row in report[key].items()
        )
        show_table([title, "Images", "Accuracy"], rows)
    if worst_domain := report["worst_domain"]:
        print_line(
            f"Worst domain: {worst_domain['name']}, {_format_rate(worst_domain, 'accuracy')}"
        )
    labels, matrix = report["confusion"]["labels"], report["confusion"]["matrix"]
    if len(labels) <= _MAX_CONFUSION_CLASSES:
        rows = ([label, *counts] for label, counts in zip(labels, matrix, strict=True))
        show_table(["True \\ predicted", *labels], rows)
    else:
        print_line("The confusion matrix is too wide to print; --json has it.")
    if report["unknown_classes"]:
        print_line(
            f"Classes that the model lacks count as errors: {', '.join(report['unknown_classes'])}"
        )
    for reason in ("unreadable", "unlabelled"):
        if report[reason]:
            print_line(f"Left out as {reason}: {report[reason]:,}")


def show_check(report: Report) -> None:
    print_line(yaml.safe_dump(report["config"], sort_keys=False, allow_unicode=True))
    show_table(
        ["Data", "Images", "Unreadable", "Duplicates", "Classes", "Domains"],
        (
            [
                role,
                statistics["images"],
                *(statistics[key]["count"] for key in ("unreadable", "duplicates")),
                *(_format_counts(statistics[key]) for key in ("classes", "domains")),
            ]
            for role, statistics in report["roles"].items()
        ),
    )
    for warning in report["warnings"]:
        print_line(f"Warning: {warning}")
    print_line(f"Resources: {report['resources']['workers']} x {report['resources']['device']}")
    print_line(f"Tracking: {report['tracking']}")
    print_line(
        f"Output: {report['output']} can be written" if report["output"] else "Output: not set"
    )


def _show_status_reasons(domains: Sequence[Report]) -> None:
    names_by_explanation = defaultdict(list)
    for domain in domains:
        names_by_explanation[domain["status"], domain["status_reason"]].append(domain["name"])
    for (status, reason), names in names_by_explanation.items():
        print_line(f"{status.title()} ({', '.join(names)}): {reason}")


def _show_review(review: Report) -> None:
    reasons = ", ".join(
        f"{name}: {format_percent(fraction)}"
        for name, fraction in review["by_reason"].items()
        if fraction
    )
    print_line(
        f"Under review: {format_percent(review['fraction'])}" + (f" ({reasons})" if reasons else "")
    )
    print_line(
        f"Errors under review: {format_percent(review['error_recall'])}   "
        f"Accuracy outside review: {format_percent(review['unreviewed_accuracy'])}"
    )
    if review["unknown_class_recall"] is not None:
        print_line(
            f"Flagged unknown_class: {format_percent(review['unknown_class_recall'])} of unknown "
            f"classes, {format_percent(review['unknown_class_false_positive_rate'])} of known   "
            f"H-score: {format_percent(review['h_score'])}"
        )


def _show_data_notes(summary: Report) -> None:
    classes = summary["classes"]
    ellipsis = ", ..." if len(classes) > _MAX_CLASSES else ""
    print_line(f"Classes ({len(classes):,}): {', '.join(classes[:_MAX_CLASSES])}{ellipsis}")
    if count := summary["novel_images"]:
        print_line(f"Novel images, far from every domain and left to the general branch: {count:,}")
    if unreadable := summary["unreadable"]:
        print_line(f"Unreadable images, skipped: {len(unreadable):,}")
        for image in unreadable[:10]:
            print_line(f"  {image['id']}: {image['error']}")
    for warning in summary["warnings"]:
        print_line(f"Warning: {warning}")


def _format_rate(report: Report, name: str) -> str:
    return format_percent(report[name], report[f"{name}_interval"])


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in counts.items())
