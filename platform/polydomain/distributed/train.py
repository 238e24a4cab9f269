"""Running a job's stages on Ray Train workers, all in one `fit()`."""

import pickle
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, suppress
from typing import Any

import ray
import torch
from ray.exceptions import RayError
from ray.train import TrainingFailedError
from ray.train.torch import get_device
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig

from polydomain.distributed.actors.event_queue import EventQueue
from polydomain.distributed.cluster_actor import RemoteClusterStream
from polydomain.distributed.failures import translate_ray_error
from polydomain.distributed.placement import PendingWorkersNotifier, Placement, limit_workers
from polydomain.distributed.process_group import join_process_group
from polydomain.distributed.storage_access import AccessRequirements, create_access_requirements
from polydomain.distributed.trainer import (
    ConsecutiveFailurePolicy,
    ControllerStarted,
    LifecycleEventCallback,
    ManualProcessGroupConfig,
    MinimalTrainer,
    WorkersStarted,
    WorkersStopped,
)
from polydomain.errors import PolydomainError, UnreachableError
from polydomain.events import EventCallback, Notice, ignore_event
from polydomain.garbage_collection import raise_gc_threshold
from polydomain.models.hardware import select_hardware
from polydomain.pipeline.engine import create_worker
from polydomain.pipeline.job import Job
from polydomain.training.worker import Worker

_POLL_INTERVAL_SECONDS = 0.2


def run_on_workers[T](
    function: Callable[[Job, Worker], T], job: Job, placement: Placement, emit: EventCallback
) -> T:
    """Ray Train restarts lost workers, which then resume from the job's own checkpoints."""
    placement = limit_workers(placement, job.config.max_workers, emit)
    max_failures = job.config.runtime.max_failures
    with ExitStack() as stack:
        event_queue = stack.enter_context(closing(EventQueue()))
        stream = None
        if placement.max_workers > 1:
            stream = stack.enter_context(closing(RemoteClusterStream.start()))
        storage_requirements = stack.enter_context(
            create_access_requirements(
                [job.base_model_directory] if job.base_model_directory else [],
                [job.work_directory] if job.work_directory else [],
            )
        )
        payload = (function, job, placement, storage_requirements, event_queue, stream)
        min_workers, max_workers = placement.min_workers, placement.max_workers
        failure_config = FailureConfig(max_failures=max_failures)
        trainer = MinimalTrainer(
            _run_worker,
            # Passed by reference: deserialising it would import PyTorch in the controller.
            train_loop_config={"payload_refs": [ray.put(payload)]},
            failure_policy=ConsecutiveFailurePolicy(failure_config, event_queue.get_max_progress),
            backend_config=ManualProcessGroupConfig(),
            scaling_config=ScalingConfig(
                num_workers=(min_workers, max_workers)
                if min_workers < max_workers
                else max_workers,
                use_gpu=placement.gpu,
                resources_per_worker={"CPU": placement.cpus_per_worker},
            ),
            run_config=RunConfig(
                # Only the controller, on this node, uses it: workers report no checkpoints.
                storage_path=stack.enter_context(tempfile.TemporaryDirectory()),
                failure_config=failure_config,
                callbacks=[LifecycleEventCallback(event_queue)],  # type: ignore[list-item]
            ),
        )
        try:
            return pickle.loads(_TrainingMonitor(event_queue, placement, emit).fit(trainer))
        except TrainingFailedError as error:
            summary = f"Training failed with runtime.max_failures={max_failures}"
            raise translate_ray_error(
                summary, error, resumable=job.work_directory is not None
            ) from error


class _TrainingMonitor:
    """Forwards worker events while a trainer runs, and aborts it if the driver raises."""

    def __init__(self, event_queue: EventQueue, placement: Placement, emit: EventCallback) -> None:
        self._event_queue, self._emit = event_queue, emit
        self._pending_notifier = PendingWorkersNotifier(placement, emit)
        self._controller: Any = None
        self._has_workers = self._had_workers = False

    def fit(self, trainer: Any) -> Any:
        """Run `trainer.fit` in a thread. On the main thread, it turns SIGINT into a normal exit."""
        result: Future[Any] = Future()

        def run_trainer() -> None:
            try:
                result.set_result(trainer.fit().return_value)
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=run_trainer, daemon=True).start()
        try:
            while True:
                is_done = bool(wait([result], timeout=_POLL_INTERVAL_SECONDS).done)
                for event in self._event_queue.drain():
                    self._handle_event(event)
                if is_done:
                    return result.result()
                if not self._has_workers:
                    self._pending_notifier.notify_if_due()
        finally:
            if self._controller is not None and not result.done():
                with suppress(RayError):  # The controller exits before it replies.
                    ray.get(self._controller.abort.remote(), timeout=2)

    def _handle_event(self, event: Any) -> None:
        match event:
            case PolydomainError():
                raise event
            case ControllerStarted(controller):
                self._controller = controller
            case WorkersStarted(worker_count):
                if self._had_workers:
                    self._emit(Notice(f"Workers were lost or added. Resuming with {worker_count}."))
                self._has_workers = self._had_workers = True
            case WorkersStopped():
                self._has_workers = False
                self._pending_notifier.reset_timer()
            case _:
                self._emit(event)


def _run_worker(loop_config: dict[str, Any]) -> bytes | None:
    """Return the result pickled. The controller relays it, and must not import PyTorch."""
    raise_gc_threshold()
    placement: Placement
    storage_requirements: AccessRequirements
    [payload] = ray.get(loop_config["payload_refs"])
    function, job, placement, storage_requirements, event_queue, stream = payload
    torch.set_num_threads(max(1, placement.cpus_per_worker))
    try:
        if access_error := storage_requirements.find_access_error():
            raise access_error
        select_hardware("gpu" if placement.gpu else "cpu")  # Without CUDA, NCCL would crash.
        if placement.gpu:
            torch.cuda.set_device(get_device())
        with join_process_group(gpu=placement.gpu) as group:
            emit = event_queue.put if group.is_rank_zero else ignore_event
            worker = create_worker(job, emit, gpu=placement.gpu, group=group, stream=stream)
            return pickle.dumps(function(job, worker))
    except UnreachableError:  # An outage is transient, so Ray Train restarts the workers.
        raise
    except PolydomainError as error:
        event_queue.put(error)
        return None
    finally:
        event_queue.flush()
