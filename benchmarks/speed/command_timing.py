"""Timing a CLI command in a new process, from start to exit."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

POLYDOMAIN_COMMAND = (sys.executable, "-m", "polydomain")


def build_environment(home_directory: str) -> dict[str, str]:
    """Return an environment with the cache and the MLflow store under `home_directory`."""
    return os.environ | {
        "POLYDOMAIN_CACHE": f"{home_directory}/cache",
        "XDG_DATA_HOME": f"{home_directory}/data",
    }


def time_command(
    home_directory: str,
    *arguments: object,
    measure_memory: bool = False,
    program: Sequence[str] = POLYDOMAIN_COMMAND,
) -> dict[str, float]:
    """Return the wall time, and with `measure_memory` the peak PSS summed over all processes."""
    with tempfile.TemporaryFile() as log_file:
        start_time, peak_bytes = time.perf_counter(), 0
        process = psutil.Popen(
            [*program, *map(str, arguments)],
            env=build_environment(home_directory),
            stdout=log_file,
            stderr=log_file,
        )
        while measure_memory and process.poll() is None:
            peak_bytes = max(peak_bytes, _get_total_pss(process))
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                process.wait(1)
        if process.wait():
            log_file.seek(0)
            raise RuntimeError(log_file.read().decode())
    return {"seconds": time.perf_counter() - start_time, "mebibytes": peak_bytes / 2**20}


def _get_total_pss(process: psutil.Process) -> int:
    total_bytes = 0
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            total_bytes += member.memory_full_info().pss
    return total_bytes
