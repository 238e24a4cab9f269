"""Print benchmark tables. Results are cached in benchmarks/results; delete them to rerun."""

import argparse
from pathlib import Path

from benchmarks.accuracy.adaptation import (
    benchmark_digits,
    benchmark_modalities,
    benchmark_paper,
)
from benchmarks.accuracy.discovery import (
    benchmark_pacs,
    benchmark_single_domain,
    benchmark_true_domains,
)
from benchmarks.accuracy.forgeries import (
    benchmark_demo,
    benchmark_forgeries,
    benchmark_phone_photos,
)
from benchmarks.accuracy.forgery_baselines import benchmark_forgery_baselines
from benchmarks.accuracy.generated_tasks import benchmark_generated_tasks
from benchmarks.accuracy.hard_cases import benchmark_hard_cases
from benchmarks.accuracy.label_thresholds import benchmark_label_thresholds
from benchmarks.accuracy.labelled_mixtures import benchmark_mixes
from benchmarks.accuracy.labels import (
    benchmark_label_intervals,
    benchmark_label_tuning,
    benchmark_label_update_time,
    benchmark_labels,
)
from benchmarks.accuracy.open_set import benchmark_open_set
from benchmarks.accuracy.patch_ablation import benchmark_patch_ablation
from benchmarks.accuracy.photos import benchmark_class_names, benchmark_photos
from benchmarks.accuracy.restyled_digits import benchmark_restyled_digits
from benchmarks.accuracy.updates import benchmark_documents, benchmark_growth
from benchmarks.harness import BenchmarkContext

ADAPTATION = (
    benchmark_photos,
    benchmark_class_names,
    benchmark_generated_tasks,
    benchmark_open_set,
    benchmark_digits,
    benchmark_restyled_digits,
    benchmark_paper,
    benchmark_modalities,
    benchmark_hard_cases,
)
FORGERIES = (
    benchmark_forgeries,
    benchmark_forgery_baselines,
    benchmark_phone_photos,
    benchmark_patch_ablation,
    benchmark_demo,
)
DISCOVERY = (
    benchmark_pacs,
    benchmark_true_domains,
    benchmark_single_domain,
    benchmark_mixes,
    benchmark_growth,
    benchmark_documents,
)
LABELS = (
    benchmark_labels,
    benchmark_label_intervals,
    benchmark_label_thresholds,
    benchmark_label_tuning,
    benchmark_label_update_time,
)
TABLES = {
    table.__name__.removeprefix("benchmark_"): table
    for table in (*ADAPTATION, *FORGERIES, *DISCOVERY, *LABELS)
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tables", nargs="*", help=f"any of: {', '.join(TABLES)}; default: all")
parser.add_argument("--data", type=Path, default=Path("../shared/data"))
parser.add_argument("--seeds", type=int, default=3)
arguments = parser.parse_args()
if unknown_tables := set(arguments.tables) - set(TABLES):
    parser.error(f"unknown tables: {', '.join(unknown_tables)}")
for name in arguments.tables or TABLES:
    TABLES[name](BenchmarkContext(arguments.data.resolve(), range(arguments.seeds)))
