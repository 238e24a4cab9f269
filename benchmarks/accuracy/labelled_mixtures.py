"""Labelled domain mixtures: one shared model, one model per domain, and a branched model."""

from benchmarks.accuracy.discovery import DIGIT_DOMAINS, PACS_DOMAINS, get_pacs_split
from benchmarks.harness import (
    BenchmarkContext,
    format_mean_std,
    get_audit_score,
    get_or_create_parquet,
    get_recipe_path,
    print_table,
    shuffle_rows,
)

DomainPaths = dict[str, tuple[str, str]]
"""Maps each domain to its (training, test) paths."""


def _get_digit_files(context: BenchmarkContext) -> DomainPaths:
    def get_sample_path(name: str) -> str:
        table_name = f"digits/{name}-train"
        return get_or_create_parquet(
            f"{name}-2500", lambda: shuffle_rows(context.read_table(table_name))[:2500]
        )

    return {
        name: (get_sample_path(name), context.get_path(f"digits/{name}-test"))
        for name in DIGIT_DOMAINS
    }


def benchmark_mixes(context: BenchmarkContext) -> None:
    def format_row(mixture: str, files: DomainPaths, *config: object) -> list[str]:
        def train_on_domains(name: str, domains: list[str], mode: str) -> list[dict]:
            source, audit = zip(*(files[domain] for domain in domains), strict=True)
            overrides = (*config, f"discovery.mode={mode}")
            return context.train_all_seeds(
                f"mix-{mixture}-{name}", *overrides, source=source, target=None, audit=audit
            )

        shared = train_on_domains("shared", list(files), "off")
        branched = train_on_domains("ours", list(files), "auto")
        separate = list(
            zip(*(train_on_domains(domain, [domain], "off") for domain in files), strict=True)
        )
        cells = []
        for runs_by_seed in ([[run] for run in shared], separate, [[run] for run in branched]):
            accuracy = format_mean_std(
                sum(map(get_audit_score, runs)) / len(runs) for runs in runs_by_seed
            )
            parameter_count = max(sum(run["parameters"] for run in runs) for runs in runs_by_seed)
            cells.append(f"{accuracy} ({parameter_count / 1e6:.2f} M)")
        return [mixture, *cells]

    def generate_rows():
        pacs_files = {
            d: (get_pacs_split(context, d, "seen"), get_pacs_split(context, d, "unseen"))
            for d in PACS_DOMAINS
        }
        yield format_row("PACS", pacs_files, get_recipe_path("pacs"))
        yield format_row("Digits", _get_digit_files(context))

    print_table(["Mix", "One shared model", "One model per domain", "Branches"], generate_rows())
