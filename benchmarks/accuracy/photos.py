"""The defaults on photos: accuracy, review and calibration, and meaningless class names."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np
import pyarrow as pa

from benchmarks.accuracy.linear_probe import PROBE_BACKBONES, get_probe_accuracy
from benchmarks.accuracy.task_generator import DOMAINS
from benchmarks.harness import (
    BenchmarkContext,
    format_mean_std,
    get_audit_score,
    get_or_create_parquet,
    load_or_train,
    print_table,
)


@dataclass(frozen=True)
class TaskGroup:
    title: str
    data_set: str
    image_size: int
    """The one that the defaults select, for the probe."""
    tasks: list[tuple[str, list[str]]]
    """Each task's source domain and target domains."""

    def list_tasks(self) -> list[tuple[str, list[str]]]:
        return [
            (f"{self.data_set}/{source}", [f"{self.data_set}/{name}" for name in targets])
            for source, targets in self.tasks
        ]


_PACS_TASKS = [(a, [b for b in DOMAINS["pacs"] if b != a]) for a in DOMAINS["pacs"]]
_OFFICE_TASKS = [(a, [b]) for a, b in permutations(DOMAINS["office31"], 2)]
OFFICE31 = TaskGroup("Office-31, six tasks", "office31", 224, _OFFICE_TASKS)
TASK_GROUPS = (
    TaskGroup("PACS, four mixed targets", "pacs", 160, _PACS_TASKS),
    OFFICE31,
    TaskGroup("PlantVillage → PlantDoc", "plants", 224, [("plantvillage", ["plantdoc"])]),
    TaskGroup(
        "Blood cells, three labs mixed",
        "blood-cells",
        224,
        [("barcelona", ["bccd", "jiangxi", "cellavision"])],
    ),
    TaskGroup("NYUD RGB → depth", "nyud-objects", 160, [("rgb", ["depth"])]),
)


def train_group(
    context: BenchmarkContext, group: TaskGroup, names: str = "real"
) -> list[list[dict]]:
    """Return a summary for each seed and task. `names` is real, off, shuffled or numbers."""

    def train(source: str, targets: list[str], seed: int) -> dict:
        def get_path(name: str) -> str:
            if names in ("real", "off"):
                return context.get_path(name)
            return get_or_create_parquet(
                f"{name}-{names}-{seed}",
                lambda: _rename_classes(context.read_table(name), names, seed),
            )

        return load_or_train(
            f"photos-{names}-{source}-{targets[0]}-seed{seed}",
            {"seed": seed, "pretrain.text_prior": names != "off"},
            source=get_path(source),
            target=[context.get_path(name) for name in targets],
            audit=[get_path(name) for name in targets],
        )

    return [[train(*task, seed) for task in group.list_tasks()] for seed in context.seeds]


def format_group_score(runs: list[list[dict]], model: str = "adapted") -> str:
    return format_mean_std(np.mean([get_audit_score(run, model) for run in row]) for row in runs)


def benchmark_photos(context: BenchmarkContext) -> None:
    def format_accuracy(group: TaskGroup) -> list[str]:
        runs, tasks = train_group(context, group), group.list_tasks()
        probe_scores = (
            np.mean([get_probe_accuracy(context, name, group.image_size, *task) for task in tasks])
            for name in PROBE_BACKBONES
        )
        scores = (format_group_score(runs, model) for model in ("source_only", "adapted"))
        return [group.title, *(f"{score:.1f}" for score in probe_scores), *scores]

    def format_review(title: str, groups: tuple[TaskGroup, ...]) -> list[str]:
        runs = [run for group in groups for row in train_group(context, group) for run in row]
        reports = [run["audit"]["adapted"] for run in runs]
        sizes = np.array([report["images"] for report in reports])
        error_counts = sizes * [1 - report["accuracy"] for report in reports]
        reviews = [report["review"] for report in reports]
        fractions = (
            np.average([review["fraction"] for review in reviews], weights=sizes),
            np.average([review["error_recall"] or 0 for review in reviews], weights=error_counts),
            max(review["by_reason"]["unknown_class"] for review in reviews),
            np.mean([report["calibration_error"] for report in reports]),
            max(report["calibration_error"] for report in reports),
        )
        return [title, *(f"{100 * fraction:.1f}" for fraction in fractions)]

    probe_titles = [f"`{name}` probe" for name in PROBE_BACKBONES]
    print_table(
        ["Task", *probe_titles, "Source-only", "Adapted"], map(format_accuracy, TASK_GROUPS)
    )
    header = ["Task", "Under review", "Errors under review", "`unknown_class`, worst run"]
    print_table(
        [*header, "Calibration error", "Worst run"],
        [*(format_review(g.title, (g,)) for g in TASK_GROUPS), format_review("All", TASK_GROUPS)],
    )


def benchmark_class_names(context: BenchmarkContext) -> None:
    def format_row(group: TaskGroup) -> list[str]:
        runs = [train_group(context, group, names) for names in ("off", "shuffled", "numbers")]
        scores = np.vectorize(get_audit_score)(np.array(runs)).mean(1)
        difference = np.abs(scores[1:] - scores[0]).max()
        return [group.title, *map(format_group_score, runs), f"{difference:.1f}"]

    header = ["Task", "No text", "Shuffled", "Numbers", "Largest difference in a task"]
    print_table(header, map(format_row, TASK_GROUPS))


def _rename_classes(table: pa.Table, names: str, seed: int) -> pa.Table:
    classes, indices = np.unique(table["label"].to_pylist(), return_inverse=True)
    if names == "numbers":
        replacements = np.arange(len(classes)).astype(str)
    else:
        replacements = np.random.default_rng(seed).permutation(classes)
    return table.drop_columns("label").append_column("label", pa.array(replacements[indices]))
