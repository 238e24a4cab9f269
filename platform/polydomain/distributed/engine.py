"""The engine that runs a job on Ray: a cluster's, the caller's, or an embedded one."""

import logging
import os
import signal
import socket
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray.exceptions import RayError

from polydomain.config.schema import Config
from polydomain.config.secrets import redact_secrets
from polydomain.distributed.all_nodes import run_on_all_nodes
from polydomain.distributed.capacity import get_current_capacity, get_max_capacity
from polydomain.distributed.embedded import override_environment, start_embedded_ray
from polydomain.distributed.failures import get_first_line, translate_ray_error
from polydomain.distributed.parallel_map import map_with_actor_pool, map_with_tasks
from polydomain.distributed.placement import Placement, allocate_workers
from polydomain.distributed.ray_internals import suppress_driver_output
from polydomain.distributed.storage_access import verify_storage_access
from polydomain.distributed.working_directory import leave_runtime_working_directory
from polydomain.errors import PolydomainError
from polydomain.events import EventCallback
from polydomain.pipeline.engine import get_cluster_address
from polydomain.pipeline.job import Job
from polydomain.training.worker import Worker

_MAX_THREAD_ITEM_COUNT = 8
"""On one machine, threads decode this many pieces in less time than Ray Data takes to start."""
_RAY_ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",  # A job would otherwise end up to 2 s late.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
_SINGLE_NODE_ENVIRONMENT = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # It is a process of its own.
    "RAY_worker_niceness": "0",  # At Ray's 15, workers starve beside any other busy program.
    # Threads that spin for long make a step tens of times slower while another program is busy.
    "GOMP_SPINCOUNT": "5000",
}


class RayEngine:
    def __init__(self, placement: Placement, *, is_cluster: bool = False) -> None:
        self.placement, self.is_cluster = placement, is_cluster
        self.gpu, self.max_workers = placement.gpu, placement.max_workers
        self.min_workers = placement.min_workers

    def verify_storage_access(
        self, readable: Sequence[str], writable: Sequence[str], emit: EventCallback
    ) -> None:
        if self.is_cluster:
            verify_storage_access(readable, writable, self.placement, emit)

    def map[T](self, function: Callable[[Any], T], items: list[Any]) -> Iterable[T]:
        if not self.is_cluster and len(items) <= _MAX_THREAD_ITEM_COUNT:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                yield from pool.map(function, items)
            return
        with _suppress_logging("ray.data"):
            yield from map_with_tasks(function, items)

    def map_on_workers[T](self, function: Callable[[Any], T], items: list[Any]) -> Iterable[T]:
        with _suppress_logging("ray.data"):
            yield from map_with_actor_pool(function, items, self.placement)

    def run_on_nodes(self, function: Callable[[], None]) -> None:
        if self.is_cluster:
            run_on_all_nodes(function)

    def run[T](self, function: Callable[[Job, Worker], T], job: Job, emit: EventCallback) -> T:
        with _suppress_logging("ray.train"):
            from polydomain.distributed.train import run_on_workers

            return run_on_workers(function, job, self.placement, emit)


@contextmanager
def open_ray_engine(config: Config, *, one_worker_per_node: bool = False) -> Iterator[RayEngine]:
    """`one_worker_per_node` is as for `allocate_workers`."""
    address = get_cluster_address(config.runtime)
    is_embedded = not (address or ray.is_initialized())
    default_variables = (
        _RAY_ENVIRONMENT | _SINGLE_NODE_ENVIRONMENT if is_embedded else _RAY_ENVIRONMENT
    )
    with ExitStack() as stack:
        stack.enter_context(
            override_environment(
                {k: v for k, v in default_variables.items() if k not in os.environ}
            )
        )
        if not ray.is_initialized():
            stack.enter_context(suppress_driver_output())
            sigterm_handler = signal.getsignal(signal.SIGTERM)
            stack.enter_context(_connect_to_cluster(address) if address else start_embedded_ray())
            # Ray's own handler aborts, which would leave the MLflow run open.
            if (
                sigterm_handler is not None
                and threading.current_thread() is threading.main_thread()
            ):
                signal.signal(signal.SIGTERM, sigterm_handler)
        leave_runtime_working_directory()
        try:
            capacity = get_current_capacity() if is_embedded else get_max_capacity()
            placement = allocate_workers(
                config.runtime, capacity, one_worker_per_node=one_worker_per_node
            )
            yield RayEngine(placement, is_cluster=bool(address) or len(capacity.node_groups) > 1)
        except RayError as error:
            raise translate_ray_error("Ray could not finish the job", error) from error


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[None]:
    if "://" in address:
        raise PolydomainError(
            redact_secrets(f"{address} is not the host:port of a Ray head. ")
            + "To run a job from outside the cluster, use polydomain submit."
        )
    host, _, port = address.rpartition(":")
    try:
        if port.isdigit():  # Ray itself would keep trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, OverflowError, ValueError, RuntimeError, RayError) as error:
        message = f"Cannot reach Ray at {address}: {get_first_line(error)}."
        raise PolydomainError(redact_secrets(message)) from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _suppress_logging(library: str) -> Iterator[None]:
    """Ray's libraries set up their own logging when imported. Its log files keep everything."""
    __import__(library)
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
