"""One MLflow run per job, with a child run per trial. Only the driver connects to MLflow."""

import json
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from polydomain.config.loading import flatten_config
from polydomain.config.schema import Config, Tracking
from polydomain.config.secrets import redact_secrets
from polydomain.errors import PolydomainError
from polydomain.events import Event, EventCallback, Notice, Progress, ignore_event
from polydomain.tracking import redaction, registry
from polydomain.tracking.artifacts import Artifacts
from polydomain.tracking.provenance import compute_code_tags
from polydomain.tracking.retry_queue import RetryQueue
from polydomain.tracking.store import (
    DISABLED_URI,
    TrackingStore,
    connect,
    extend_timeout,
    resolve_tracking_uri,
    translate_errors,
)
from polydomain.tuning.trial_store import Trial

type MetricPoint = tuple[str, float, int, int]
"""A metric's name, value, time in milliseconds and step."""

_RUN_STATUS_BY_TRIAL_STATE = {"failed": "FAILED", "stopped": "KILLED"}
_FAILED_RUN_TIMEOUT_SECONDS = 5
_METRIC_FLUSH_SECONDS = 5


class Run:
    """The no-op base class, which is used when `tracking.uri` is off."""

    id: str | None = None

    def record_event(self, event: Event) -> None:
        pass

    def record_config(self, config: Config) -> None:
        pass

    def record_trial(self, trial: Trial, config: Config) -> None:
        pass

    def record_result(
        self, metrics: Mapping[str, float], artifacts: Artifacts, *, moves_alias: bool = True
    ) -> None:
        pass

    def get_reference(self) -> dict[str, str] | None:
        return None


class MlflowRun(Run):
    id: str

    def __init__(
        self, store: TrackingStore, name: str, tags: Mapping[str, str], resume_run_id: str | None
    ) -> None:
        self._store, self._tags = store, {**tags, **compute_code_tags()}
        self._client, self._experiment_id = store.open()
        with translate_errors(store.uri):
            if resume_run_id and self._client.search_runs(
                [self._experiment_id], f"run_id = '{resume_run_id}'"
            ):
                self.id = resume_run_id
                self._client.update_run(resume_run_id, "RUNNING")
            else:
                created_run = self._client.create_run(
                    self._experiment_id, tags=self._tags, run_name=name
                )
                self.id = created_run.info.run_id
        self._queue = RetryQueue(store.is_available)
        self._is_model_logged = False
        self._pending_points: list[MetricPoint] = []
        self._lock = threading.Lock()

    def record_event(self, event: Event) -> None:
        if isinstance(event, Progress) and event.metrics:
            self._buffer_metrics(
                {f"{event.stage}/{k}": v for k, v in event.metrics.items()}, event.done
            )

    def record_config(self, config: Config) -> None:
        self._queue.submit("log the config", partial(self._send_config, self.id, config))

    def record_trial(self, trial: Trial, config: Config) -> None:
        trial = trial if self._store.settings.log_ids else redaction.redact_trial(trial)
        self._queue.submit(f"log trial {trial.number}", partial(self._send_trial, trial, config))

    def record_result(
        self, metrics: Mapping[str, float], artifacts: Artifacts, *, moves_alias: bool = True
    ) -> None:
        self._buffer_metrics(metrics)
        self._queue.submit("log the report", partial(self._send_run_files, artifacts))
        self._queue.submit("log the model", partial(self._send_model, artifacts))
        if name := self._store.settings.register_as:
            name = name if moves_alias else name.partition("@")[0]
            self._queue.submit(f"register {name}", partial(self._register_model, name))

    def get_reference(self) -> dict[str, str]:
        return {"uri": redact_secrets(self._store.uri), "run_id": self.id}

    def end(self, status: str, emit: EventCallback, error: Exception | None = None) -> None:
        if error is not None:
            text = redact_secrets(str(error) or type(error).__name__)[:4000]
            text = text if self._store.settings.log_ids else redaction.redact_error(error)
            self._queue.submit(
                "log the error", partial(self._client.set_tag, self.id, "polydomain.error", text)
            )
        self._queue.submit("end the run", partial(self._client.set_terminated, self.id, status))
        timeout = self._store.settings.patience_seconds
        timeout = timeout if status == "FINISHED" else min(timeout, _FAILED_RUN_TIMEOUT_SECONDS)
        outage_notice = Notice(f"MLflow is unavailable. Retrying for up to {timeout:g} seconds.")
        try:
            if not self._queue.drain(timeout, partial(emit, outage_notice)):
                emit(Notice(f"Warning: MLflow is still unavailable; run {self.id} is incomplete."))
        finally:
            self._queue.close()
        for message in dict.fromkeys(self._queue.error_messages):
            emit(Notice(f"Warning: {message}"))

    def _buffer_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        """Buffers points for one batched request, since each request takes CPU from training."""
        timestamp_ms = int(time.time() * 1000)
        with self._lock:
            is_flush_scheduled = bool(self._pending_points)
            self._pending_points += [
                (name, value, timestamp_ms, step) for name, value in metrics.items()
            ]
        if not is_flush_scheduled:
            self._queue.submit(
                "log metrics", partial(self._flush_metrics, []), _METRIC_FLUSH_SECONDS
            )

    def _flush_metrics(self, batch: list[MetricPoint]) -> None:
        with self._lock:
            if not batch:  # A retry resends the first attempt's batch.
                batch += self._pending_points
                self._pending_points = []
        self._send_points(self.id, batch)

    def _send_points(self, run_id: str, points: list[MetricPoint]) -> None:
        """Idempotent: MLflow deduplicates identical points."""
        from mlflow.entities import Metric

        self._client.log_batch(run_id, [Metric(*point) for point in points])

    def _send_config(self, run_id: str, config: Config) -> None:
        """Skips logged parameters: they are immutable, but a resumed job's runtime may differ."""
        from mlflow.entities import Param

        logged_params = self._client.get_run(run_id).data.params
        values = flatten_config(config)
        if not self._store.settings.log_ids:
            values |= dict.fromkeys(redaction.find_redacted_keys(config), redaction.REDACTED)
        values |= {"D": config.discovery.max_distance, "M": config.discovery.max_size}
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in values.items()}
        new_params = [
            Param(k, redact_secrets(text)[:6000])
            for k, text in texts.items()
            if k not in logged_params
        ]
        self._client.log_batch(run_id, params=new_params)

    def _send_trial(self, trial: Trial, config: Config) -> None:
        """Completes the trial's run if a previous attempt or process already created it."""
        identity_tags = {"mlflow.parentRunId": self.id, "polydomain.trial": str(trial.number)}
        query = " and ".join(f"tags.`{key}` = '{value}'" for key, value in identity_tags.items())
        start_ms, end_ms = int(1000 * trial.started), int(1000 * (trial.started + trial.seconds))
        if matches := self._client.search_runs([self._experiment_id], query):
            child = matches[0].info
        else:
            state_tags = {"polydomain.state": trial.state, "polydomain.reason": trial.reason}
            tags = (
                self._tags
                | identity_tags
                | {k: redact_secrets(v) for k, v in state_tags.items() if v}
            )
            name = f"trial-{trial.number}"
            child = self._client.create_run(self._experiment_id, start_ms, tags, name).info
        if child.status != "RUNNING":
            return
        self._send_config(child.run_id, config)
        # MLflow's comparison page selects a run's first metric by default.
        metrics = sorted(trial.metrics.items(), key=lambda metric: metric[0] != "score")
        points = [
            (name, value, end_ms, 0) for name, value in [*metrics, ("seconds", trial.seconds)]
        ]
        points += [
            (f"{stage}/{name}", value, end_ms, int(step))
            for stage, curves in trial.curves.items()
            for name, curve in curves.items()
            for step, value in curve.items()
        ]
        self._send_points(child.run_id, points)
        self._client.set_terminated(
            child.run_id, _RUN_STATUS_BY_TRIAL_STATE.get(trial.state, "FINISHED"), end_ms
        )

    def _send_run_files(self, artifacts: Artifacts) -> None:
        with tempfile.TemporaryDirectory() as directory, self._prepare_upload():
            artifacts.write_run_files(directory)
            self._client.log_artifacts(self.id, directory)

    def _send_model(self, artifacts: Artifacts) -> None:
        with self._prepare_upload():
            registry.log_model(self._client, self.id, artifacts)
        self._is_model_logged = True

    def _register_model(self, name_and_alias: str) -> None:
        """A failed upload leaves partial artifacts, so listing them cannot confirm success."""
        if not self._is_model_logged:
            raise PolydomainError("the model's upload did not complete.")
        with extend_timeout(self._store.settings):  # Some registries copy the files.
            registry.register_model(self._client, self.id, name_and_alias)

    @contextmanager
    def _prepare_upload(self) -> Iterator[None]:
        artifact_uri = self._client.get_run(self.id).info.artifact_uri
        try:
            with extend_timeout(self._store.settings):
                yield
        finally:
            if database := self._store.database:
                database.restrict_run_permissions(artifact_uri)


@contextmanager
def open_run(
    store: TrackingStore,
    name: str,
    tags: Mapping[str, str],
    resume_run_id: str | None = None,
    emit: EventCallback = ignore_event,
) -> Iterator[Run]:
    """Ends the run as FINISHED, FAILED or KILLED, according to how the block exits."""
    if store.is_disabled:
        yield Run()
        return
    run = MlflowRun(store, name, tags, resume_run_id)
    try:
        yield run
    except Exception as error:
        run.end("FAILED", emit, error)
        raise
    except BaseException:
        run.end("KILLED", ignore_event)
        raise
    run.end("FINISHED", emit)


def check_tracking(settings: Tracking) -> str:
    """Verifies that the store responds, and returns its URI without credentials."""
    uri = resolve_tracking_uri(settings)
    if uri != DISABLED_URI:
        with translate_errors(uri):
            connect(uri).get_experiment_by_name(settings.experiment)
    return redact_secrets(uri)
