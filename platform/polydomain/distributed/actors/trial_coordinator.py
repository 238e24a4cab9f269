"""The actor that coordinates all trials of a search. It does not import PyTorch."""

import ray

from polydomain.distributed.actors.startup import start_actor_on_current_node
from polydomain.tuning.coordinator import Coordinator, TrialCoordinator


class _TrialCoordinatorActor:
    def __init__(self) -> None:
        self._coordinator = TrialCoordinator({}, {})

    def set_coordinator(self, coordinator: TrialCoordinator) -> None:
        self._coordinator = coordinator

    def claim_partition(self, number: int, partition: str, signature: str) -> int:
        return self._coordinator.claim_partition(number, partition, signature)

    def get_pruning_reason(self, number: int, metric: str, value: float) -> str | None:
        return self._coordinator.get_pruning_reason(number, metric, value)


class RemoteTrialCoordinator(Coordinator):
    """A picklable handle. After an actor restart, a partition may be trained twice."""

    def __init__(self, coordinator: TrialCoordinator) -> None:
        self._actor = start_actor_on_current_node(_TrialCoordinatorActor, max_task_retries=-1)
        ray.get(self._actor.set_coordinator.remote(coordinator))

    def claim_partition(self, number: int, partition: str, signature: str) -> int:
        return ray.get(self._actor.claim_partition.remote(number, partition, signature))

    def get_pruning_reason(self, number: int, metric: str, value: float) -> str | None:
        return ray.get(self._actor.get_pruning_reason.remote(number, metric, value))

    def close(self) -> None:
        ray.kill(self._actor)
