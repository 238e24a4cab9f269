"""Console output about target labels: a selection, and what its labels show."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from polydomain.cli.text import format_percent, print_line, show_table
from polydomain.report.formatting import list_comparisons, list_target_notes, list_target_rates

Report = Mapping[str, Any]


def show_selection(rows: Sequence[Report], model: str, data: str, output: str) -> None:
    counts = Counter((row["domain"], row["purpose"]) for row in rows)
    domains = sorted({domain for domain, _ in counts})
    show_table(
        ["Domain", "Train", "Audit"],
        ([name, counts[name, "train"], counts[name, "audit"]] for name in domains),
    )
    arguments = [model, f"data.target={data}", f"data.labels={output}", "output=NEW"]
    print_line(f"Fill in the label column of {output}, from the top. Then run:")
    print_line(f"  polydomain update {shlex.join(arguments)}")


def show_label_results(summary: Report) -> None:
    if target := summary["target"]:
        rates = list_target_rates(target)
        show_table(
            ["Target domain", "Train labels", "Audit labels", *rates.values()],
            (
                [
                    *(name, row["train_labels"], row["audit_labels"]),
                    *(format_percent(row[key], row[f"{key}_interval"]) for key in rates),
                ]
                for name, row in [*target["per_domain"].items(), ("all", target)]
            ),
        )
        for note in list_target_notes(target):
            print_line(note)
    for domain in summary["domains"]:
        if threshold := domain["threshold"]:
            print_line(
                f"Threshold ({domain['name']}): {threshold['value']:.4g}; {threshold['message']}"
            )
    if comparisons := list_comparisons(summary):
        show_table(
            ["Compared on", "Domain", "Images", "Previous model", "This model"],
            (
                [
                    *(title, name, row["images"]),
                    *map(format_percent, (row["previous_accuracy"], row["accuracy"])),
                ]
                for title, name, row in comparisons
            ),
        )
