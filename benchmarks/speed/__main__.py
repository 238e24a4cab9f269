"""Print benchmark tables. Results are cached in benchmarks/results; delete them to rerun."""

import argparse
import pkgutil
from pathlib import Path

from benchmarks.harness import BenchmarkContext

# Imported lazily, because `steps` and `predict` must run with only PyTorch and timm installed.
TABLE_MODULES = {
    "steps": "steps",
    "predict": "prediction",
    "documents": "documents",
    "probe": "probe",
    **dict.fromkeys(("cold", "overhead", "workers"), "jobs"),
    **dict.fromkeys(("verbs", "serving"), "scaling"),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tables", nargs="*", help=f"any of: {', '.join(TABLE_MODULES)}; default: all")
parser.add_argument("--data", type=Path, default=Path("../shared/data"))
parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="for steps and predict")
arguments = parser.parse_args()
if unknown_tables := set(arguments.tables) - set(TABLE_MODULES):
    parser.error(f"unknown tables: {', '.join(unknown_tables)}")
for name in arguments.tables or TABLE_MODULES:
    run_benchmark = pkgutil.resolve_name(f"benchmarks.speed.{TABLE_MODULES[name]}:benchmark_{name}")
    run_benchmark(BenchmarkContext(arguments.data.resolve(), range(1), arguments.device))
