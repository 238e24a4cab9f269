"""The default job and `predict` on photos, beside a plain linear probe."""

import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import BenchmarkContext, load_or_compute_result, print_table
from benchmarks.speed.command_timing import time_command

_PROBE_COMMAND = (sys.executable, str(Path(__file__).with_name("plain_probe.py")))


def benchmark_probe(context: BenchmarkContext) -> None:
    source, target = (context.get_path(f"office31/{name}") for name in ("webcam", "dslr"))

    def measure_commands() -> dict:
        with tempfile.TemporaryDirectory() as home:
            time_ours = partial(time_command, home, measure_memory=True)
            time_probe = partial(time_ours, program=_PROBE_COMMAND)
            data = (f"data.source={source}", f"data.target={target}")
            return {
                "train": [
                    time_probe("train", source, target, f"{home}/probe"),
                    time_ours("train", *data, f"output={home}/model"),
                ],
                "predict": [
                    time_probe("predict", target, f"{home}/probe"),
                    time_ours("predict", f"{home}/model", target, "--output", f"{home}/rows.csv"),
                ],
            }

    result = load_or_compute_result("probe", measure_commands, "speed")
    rows = (
        [f"`{verb}`", *(f"{run[key]:,.0f}" for key in ("seconds", "mebibytes") for run in runs)]
        for verb, runs in result.items()
        if verb != "seconds"
    )
    print_table(["", "Probe, seconds", "Ours", "Probe, MiB", "Ours"], rows)
