"""Single-target adaptation: digits, the ADDA paper's protocol, and RGB to thermal."""

import numpy as np

from benchmarks.harness import (
    BenchmarkContext,
    format_calibration_error,
    format_mean_std,
    get_audit_score,
    get_or_create_parquet,
    get_recipe_path,
    load_or_train,
    print_table,
    shuffle_rows,
)

MODELS = ("source_only", "adapted")


def benchmark_digits(context: BenchmarkContext) -> None:
    def format_row(source: str, target: str) -> list[str]:
        runs = context.train_all_seeds(
            f"digits-{source}-{target}",
            get_recipe_path("digits"),
            source=context.get_path(f"digits/{source}-train"),
            target=context.get_path(f"digits/{target}-train"),
            audit=context.get_path(f"digits/{target}-test"),
        )
        scores = (
            format_mean_std((get_audit_score(run, model) for run in runs), 2) for model in MODELS
        )
        return [f"{source} → {target}", *scores, format_calibration_error(runs)]

    tasks = [("mnist", "usps"), ("svhn", "mnist"), ("usps", "mnist"), ("mnist", "mnistm")]
    print_table(
        ["Task", "Source-only", "Adapted", "Calibration error"],
        (format_row(*task) for task in tasks),
    )


PUBLISHED_ACCURACY = {
    "none": (75.2, 57.1, 60.1),
    "adda": (89.4, 90.1, 76.0),
    "gradient-reversal": (77.1, 73.0, 73.9),
    "domain-confusion": (79.1, 66.5, 68.1),
    "cogan": (91.2, 89.1, "did not converge"),
}


# These cost two to four times ADDA's time per image.
_SHORT_RUN_OVERRIDES = {
    "gradient-reversal": {"adapt.steps": 400},
    "domain-confusion": {"adapt.steps": 400},
    "cogan": {"adapt.steps": 500, "adapt.batch_size": 32},
}


def benchmark_paper(context: BenchmarkContext) -> None:
    def get_sample_path(name: str, seed: int) -> str:
        count = {"mnist": 2000, "usps": 1800}[name]
        table_name = f"digits/{name}-train"
        return get_or_create_parquet(
            f"{name}-{count}-{seed}",
            lambda: shuffle_rows(context.read_table(table_name), seed)[:count],
        )

    def compute_score(method: str, source: str, target: str, seed: int) -> float:
        if source == "svhn":
            paths = [
                context.get_path(f"digits/{n}") for n in ("svhn-train", "mnist-train", "mnist-test")
            ]
        else:
            paths = [get_sample_path(name, seed) for name in (source, target, target)]
        # Source-only is the general branch of the ADDA run.
        trained_method = "adda" if method == "none" else method
        run = load_or_train(
            f"paper-{trained_method}-{source}-{target}-seed{seed}",
            get_recipe_path("adda-paper"),
            {"adapt.method": trained_method, "seed": seed},
            {"pretrain.steps": 1200, "adapt.steps": 500} if source == "svhn" else None,
            _SHORT_RUN_OVERRIDES.get(method),
            **dict(zip(("source", "target", "audit"), paths, strict=True)),
        )
        return get_audit_score(run, "source_only" if method == "none" else "adapted")

    tasks = [("mnist", "usps"), ("usps", "mnist"), ("svhn", "mnist")]

    def format_row(method: str) -> list[str]:
        measured_scores = (
            format_mean_std(compute_score(method, *task, seed) for seed in context.seeds)
            for task in tasks
        )
        cells = (
            f"{measured} ({published})"
            for measured, published in zip(measured_scores, PUBLISHED_ACCURACY[method], strict=True)
        )
        return ["source-only" if method == "none" else f"`{method}`", *cells]

    print_table(["Method", *(f"{a} → {b}" for a, b in tasks)], map(format_row, PUBLISHED_ACCURACY))


def benchmark_modalities(context: BenchmarkContext) -> None:
    def get_frame_numbers(name: str) -> np.ndarray:
        images = context.read_table(f"msrs-objects/{name}")["image"].to_pylist()
        return np.array([int(image["path"].rpartition("/")[2][:5]) for image in images])

    def get_split_path(name: str, period: str) -> str:
        is_early = get_frame_numbers(name) <= np.median(get_frame_numbers("rgb"))
        table = context.read_table(f"msrs-objects/{name}").filter(is_early == (period == "early"))
        return get_or_create_parquet(f"msrs-{name}-{period}", lambda: table)

    thermal = get_split_path("thermal", "late")
    runs = context.train_all_seeds(
        "modalities",
        get_recipe_path("rgb-to-thermal"),
        source=get_split_path("rgb", "early"),
        target=thermal,
        audit=thermal,
    )
    rows = (
        [
            metric,
            *(
                format_mean_std(get_audit_score(run, model, metric) for run in runs)
                for model in MODELS
            ),
        ]
        for metric in ("balanced_accuracy", "accuracy")
    )
    print_table(["RGB → thermal", "Source-only", "Adapted"], rows)
