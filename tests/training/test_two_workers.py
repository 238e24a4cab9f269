"""Two workers match one within rounding.

BatchNorm is the exception, and only in pretraining: each worker normalises its local batch, and the
running statistics are averaged. In adaptation they are frozen.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from polydomain.methods.registry import METHODS
from polydomain.training.collectives import ProcessGroup
from tests.quick_jobs import are_tensors_equal
from tests.training.worker_cases import run_all_tasks


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Return the results of a single worker, then those of ranks 0 and 1 of two workers."""
    directory = tmp_path_factory.mktemp("workers")
    command = [sys.executable, "-m", "tests.training.worker_cases"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    workers = [
        subprocess.Popen(
            [*command, rank, directory], cwd=Path(__file__).parents[2], env=environment
        )
        for rank in "01"
    ]
    try:
        single_worker = run_all_tasks(ProcessGroup())
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    return single_worker, *(torch.load(directory / f"{rank}.pt") for rank in "01")


def flatten_tensors(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def select_tensors(tensors, substring):
    matches = {name: tensor for name, tensor in tensors.items() if substring in name}
    assert matches
    return matches


@pytest.mark.parametrize("case", [*METHODS, "labels", "pretrain", "activation"])
def test_two_workers_match_one(runs, case):
    single_worker, first, second = (run[case] for run in runs)
    assert are_tensors_equal(first["after"], second["after"])
    update_norm = (
        flatten_tensors(single_worker["after"]) - flatten_tensors(single_worker["before"])
    ).norm()
    assert (
        flatten_tensors(first["after"]) - flatten_tensors(single_worker["after"])
    ).norm() < 0.02 * update_norm
    # Adam's update is invariant to gradient scale, so compare the gradients too.
    assert first["gradients"].keys() == single_worker["gradients"].keys()
    for name, expected in single_worker["gradients"].items():
        assert (first["gradients"][name] - expected).norm() <= 0.02 * expected.norm() + 1e-6, name


@pytest.mark.parametrize("name", METHODS)
def test_adaptation_freezes_batch_norm(runs, name):
    result = runs[1][name]
    assert are_tensors_equal(
        select_tensors(result["after"], "running_"), select_tensors(result["before"], "running_")
    )


def test_pretraining_averages_batch_norm_statistics_across_workers(runs):
    single_worker, first, second = (run["batch-norm"]["after"] for run in runs)
    assert are_tensors_equal(first, second)
    trunk = select_tensors(single_worker, "trunk.")  # Its inputs do not depend on the worker count.
    (mean,), (variance,) = (
        select_tensors(trunk, "running_mean"),
        select_tensors(trunk, "running_var"),
    )
    torch.testing.assert_close(first[mean], single_worker[mean])
    assert not torch.equal(first[variance], single_worker[variance])


def test_only_branches_active_on_some_worker_are_updated(runs):
    for run in runs:
        before, after = run["activation"]["before"], run["activation"]["after"]
        is_unchanged = [
            are_tensors_equal(*(select_tensors(s, f"branches.{i}.") for s in (before, after)))
            for i in range(3)
        ]
        assert is_unchanged == [False, False, True]
