"""Short training tasks for one or two workers. As a script, runs one rank of two."""

import sys
from dataclasses import replace
from datetime import timedelta

import torch
from torch import distributed

from polydomain.methods.base import TrainLabels
from polydomain.methods.registry import METHODS
from polydomain.training.collectives import ProcessGroup
from polydomain.training.trainer import fit
from tests.problems import (
    copy_state,
    make_adaptation_task,
    make_labels,
    make_network,
    make_problem,
    make_supervised_task,
    make_worker,
)

GENERAL_BRANCH_MASKS = {"general": torch.ones(24, dtype=torch.bool)}


def run_task(task, worker):
    before = copy_state(task)
    fit(task, worker)
    gradients = {name: w.grad for name, w in task.named_parameters() if w.grad is not None}
    return {"before": before, "after": copy_state(task), "gradients": gradients}


def make_activation_task(worker):
    """Each half of the single batch activates a different branch. Branch 2 is never active."""
    network = make_network(worker, branch_point=-2)
    branch_masks = {name: torch.zeros(24, dtype=torch.bool) for name in ("0", "1", "2")}
    for name in branch_masks:
        network.add_branch(name)
    task = make_supervised_task(worker, network, branch_masks, steps=1, batch_size=4)
    uniform_samples = torch.rand(
        4, generator=worker.create_generator(task.stage, 0), dtype=torch.double
    )
    first, second = (24 * uniform_samples).long().split(2)
    assert not set(first.tolist()) & set(second.tolist())
    branch_masks["0"][first] = branch_masks["1"][second] = True
    branch_masks["2"] |= ~(branch_masks["0"] | branch_masks["1"])
    return task


def run_all_tasks(group):
    worker = make_worker(group=group)
    # An odd batch size gives the workers local batches of unequal size.
    tasks = {name: make_adaptation_task(name, make_problem(worker, steps=2)) for name in METHODS}
    problem = make_problem(worker, steps=2)
    labels = TrainLabels(problem.target, make_labels(), torch.arange(24) < 12)
    tasks["labels"] = make_adaptation_task("auto", replace(problem, train_labels=labels))
    lenet, small = (make_network(worker, name, branch_point=1) for name in ("lenet", "small"))
    tasks["pretrain"] = make_supervised_task(
        worker, lenet, GENERAL_BRANCH_MASKS, steps=3, batch_size=9
    )
    tasks["batch-norm"] = make_supervised_task(worker, small, GENERAL_BRANCH_MASKS, steps=1)
    tasks["activation"] = make_activation_task(worker)
    return {name: run_task(task, worker) for name, task in tasks.items()}


if __name__ == "__main__":
    rank, directory = int(sys.argv[1]), sys.argv[2]
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{directory}/store", timedelta(seconds=120), world_size=2, rank=rank
    )
    torch.save(run_all_tasks(ProcessGroup.from_default_group()), f"{directory}/{rank}.pt")
    distributed.destroy_process_group()
