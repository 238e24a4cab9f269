"""Office-31 with classes that only the source has, and classes that only the target has."""

import numpy as np

from benchmarks.accuracy.photos import OFFICE31
from benchmarks.harness import (
    BenchmarkContext,
    format_task_scores,
    get_or_create_parquet,
    print_table,
)

_CALTECH_CLASSES = [
    *("back_pack", "bike", "calculator", "headphones", "keyboard"),
    *("laptop_computer", "monitor", "mouse", "mug", "projector"),
]


def benchmark_open_set(context: BenchmarkContext) -> None:
    """The first 10 classes of an order are shared, the next 10 are the source's, and the last 11
    are the target's. The usual order starts with the classes that Caltech-256 has too."""
    classes = sorted(set(context.read_labels("office31/dslr")))
    orders = {
        "usual": [*_CALTECH_CLASSES, *(c for c in classes if c not in _CALTECH_CLASSES)],
        "alphabetical": classes,
    }

    def get_path(name: str, key: str, selected: list[str]) -> str:
        is_selected = np.isin(context.read_labels(name), selected)
        return get_or_create_parquet(
            f"open-set-{name}-{key}", lambda: context.read_table(name).filter(is_selected)
        )

    def format_row(order: str, training_target: str) -> list[str]:
        shared, scores = orders[order][:10], []
        for source, (target,) in OFFICE31.list_tasks():
            audit = get_path(target, f"{order}-target", [*shared, *orders[order][20:]])
            known = get_path(target, f"{order}-shared", shared)
            runs = context.train_all_seeds(
                f"open-set-{order}-{training_target}-{source}-{target}",
                source=get_path(source, f"{order}-source", orders[order][:20]),
                target=audit if training_target == "all" else known,
                audit=audit,
            )
            scores.append([100 * run["audit"]["adapted"]["review"]["h_score"] for run in runs])
        return [order, training_target, *format_task_scores(scores)]

    names = [f"{source[0]}→{target[0]}".upper() for source, (target,) in OFFICE31.tasks]
    cases = [("usual", "all"), ("alphabetical", "all"), ("usual", "shared")]
    print_table(
        ["Class order", "Target classes in training", *names, "Mean"],
        (format_row(*case) for case in cases),
    )
