"""Adding a domain with `update`, and domain discovery on real document photos."""

import tempfile
from functools import partial

import polydomain
from benchmarks.harness import (
    INLINE_OVERRIDES,
    BenchmarkContext,
    format_mean_std,
    get_audit_score,
    get_recipe_path,
    load_or_compute_result,
    print_table,
)


def _train_and_update(source: str, paths: list[str], config: list[object], seed: int) -> dict:
    """Train on all but the last of `paths`, then add the last with `update`."""
    data = {"source": source, "target": paths[:-1], "audit": paths}
    with tempfile.TemporaryDirectory() as directory:
        base_result = polydomain.train(
            *config, *INLINE_OVERRIDES, data=data, output=f"{directory}/1", seed=seed
        )
        novel_fraction = (
            polydomain.predict(base_result.output, paths[-1])["novel"].to_numpy().mean()
        )
        update_data = {"target": paths[-1], "audit": paths}
        updated_result = polydomain.update(
            base_result.output, *INLINE_OVERRIDES, data=update_data, output=f"{directory}/2"
        )
    return {
        "novel": float(novel_fraction),
        "before": base_result.summary,
        "after": updated_result.summary,
    }


def benchmark_growth(context: BenchmarkContext) -> None:
    def format_row(source: str, paths: dict[str, str], config: list[object]) -> list[str]:
        *existing_domains, new_domain = paths
        runs = [
            load_or_compute_result(
                f"growth-{new_domain}-seed{seed}",
                partial(_train_and_update, source, [*paths.values()], config, seed),
            )
            for seed in context.seeds
        ]

        def get_accuracy(run: dict, phase: str, domain: str) -> float:
            return 100 * run[phase]["audit"]["adapted"]["per_domain"][domain]["accuracy"]

        def count_new_branches(run: dict) -> int:
            domains = run["after"]["domains"]
            return sum(d["change"] == "new" and d["branch"] != "general" for d in domains)

        worst_changes = (
            min(
                get_accuracy(r, "after", d) - get_accuracy(r, "before", d) for d in existing_domains
            )
            for r in runs
        )
        return [
            new_domain,
            format_mean_std(100 * run["novel"] for run in runs),
            format_mean_std(map(count_new_branches, runs)),
            *(
                format_mean_std(get_accuracy(run, phase, new_domain) for run in runs)
                for phase in ("before", "after")
            ),
            format_mean_std(worst_changes),
        ]

    header = [
        "Arriving",
        "Novel before, %",
        "New branches",
        "Before",
        "After",
        "Old domains, worst",
    ]

    def generate_rows():
        for order in (["art_painting", "cartoon", "sketch"], ["art_painting", "sketch", "cartoon"]):
            paths = {domain: context.get_path(f"pacs/{domain}") for domain in order}
            yield format_row(context.get_path("pacs/photo"), paths, [get_recipe_path("pacs")])

    print_table(header, generate_rows())


def benchmark_documents(context: BenchmarkContext) -> None:
    """MIDV-500: one template per document type is labelled, and phone frames are not."""
    photos = [context.get_path(f"midv500-sample/{name}") for name in ("frame", "rectified")]
    source = context.get_path("midv500-sample/template")
    runs = context.train_all_seeds("documents", source=source, target=photos, audit=photos)
    scores = (
        format_mean_std(get_audit_score(run, model) for run in runs)
        for model in ("source_only", "adapted")
    )
    print_table(["MIDV-500 sample", "Source-only", "Adapted"], [["template → photos", *scores]])
    discovery_result = load_or_compute_result(
        "documents-domains",
        partial(polydomain.discover, *INLINE_OVERRIDES, data={"source": source, "target": photos}),
    )
    print_table(["Domain", "Images"], discovery_result["overlap"]["domain"]["counts"].items())
