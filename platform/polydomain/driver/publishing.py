"""Run a planned job under one MLflow run, and publish the model that it stages."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from polydomain import storage
from polydomain.config.schema import Config
from polydomain.config.secrets import redact_secrets
from polydomain.driver.job_context import JobContext
from polydomain.driver.output_directory import publish_model
from polydomain.driver.planning import Plan
from polydomain.driver.scoring import compare_on_audit, summarize_audit
from polydomain.driver.work_directory import START_MARKER, remove_work_directories
from polydomain.events import Event, EventCallback, Notice, Progress
from polydomain.models.serialization import (
    CONFIG,
    SUMMARY,
    read_manifest,
    write_json,
)
from polydomain.pipeline.job import Job
from polydomain.pipeline.runner import run_job
from polydomain.pipeline.stages.write import JobResult
from polydomain.pipeline.summary import JobSummary
from polydomain.report.page import REPORT_FILE_NAME, Report, render_report
from polydomain.tracking.artifacts import Artifacts
from polydomain.tracking.run import Run, open_run
from polydomain.training.curves import Curves, record_event


@dataclass(frozen=True)
class Result:
    output: str
    summary: dict[str, Any]
    """The content of the model's `summary.json`."""


class Tracker:
    """Forwards a job's events to its MLflow run, its report's curves and the caller's callback."""

    def __init__(self, run: Run, curves_location: str, callback: EventCallback) -> None:
        self.run, self._curves_location, self._callback = run, curves_location, callback
        self.curves: Curves = _read_json(curves_location)

    def emit(self, event: Event) -> None:
        self.run.record_event(event)
        record_event(self.curves, event)
        if isinstance(event, Progress) and event.metrics and event.done == event.total:
            write_json(self._curves_location, self.curves)  # A resumed job skips finished stages.
        self._callback(event)


@contextmanager
def track_job(
    context: JobContext, job: Job, verb: str, tags: Mapping[str, str] | None = None
) -> Iterator[Tracker]:
    """A resumed job continues its run."""
    assert context.tracking_store is not None
    marker = job.get_work_path(START_MARKER)
    tags = {
        "polydomain.verb": verb,
        "polydomain.data": job.samples.compute_fingerprint(),
        **(tags or {}),
    }
    name, run_id = _get_model_name(job.config), _read_json(marker).get("run_id")
    with open_run(context.tracking_store, name, tags, run_id, context.emit) as run:
        write_json(marker, {"run_id": run.id})
        yield Tracker(run, job.get_work_path("curves.json"), context.emit)


def train_and_publish(context: JobContext, plan: Plan, verb: str) -> Result:
    plan.findings.emit_warnings(context.emit)
    with track_job(context, plan.job, verb) as tracker:
        tracker.run.record_config(plan.job.config)
        return publish_result(plan, context.engine.run(run_job, plan.job, tracker.emit), tracker)


def publish_result(
    plan: Plan,
    result: JobResult,
    tracker: Tracker,
    search: dict[str, Any] | None = None,
    trial_metrics: Mapping[str, float] | None = None,
) -> Result:
    """Add the config, summary and report to the staged model, and move it to the output."""
    job, output, run = plan.job, str(plan.job.config.output), tracker.run
    audit, comparison, warnings = None, result.summary.comparison, result.summary.warnings
    if predictions := result.audit_predictions:
        manifest = read_manifest(job.staging_directory)
        inputs = manifest, plan.data.audit, predictions, plan.findings.audit_overlap
        audit = summarize_audit(*inputs)
        if comparison:
            comparison = comparison.model_copy(update={"audit": compare_on_audit(*inputs)})
    if regression := comparison and comparison.describe_regression():
        warnings = [_format_regression(regression, job.config.tracking.register_as), *warnings]
    fields = dict(result.summary) | {"comparison": comparison, "warnings": warnings}
    summary = JobSummary(
        **plan.findings.add_to_summary(fields),
        audit=audit,
        tracking=run.get_reference(),
        report=REPORT_FILE_NAME,
        search=search,
    )
    content = summary.to_json_dict()
    if report := _render_report(job, content, tracker):
        storage.write_bytes(storage.join(job.staging_directory, REPORT_FILE_NAME), report.html)
    else:
        content["report"] = None
    write_json(storage.join(job.staging_directory, CONFIG), dump_config(job.config))
    write_json(storage.join(job.staging_directory, SUMMARY), content)
    publish_model(job.staging_directory, output)
    remove_work_directories(output, job.get_work_path())
    metrics = {**(trial_metrics or {}), **summary.collect_metrics()}
    run.record_result(
        metrics, Artifacts(output, job.config, content, report), moves_alias=not regression
    )
    return Result(output, content)


def dump_config(config: Config) -> dict[str, Any]:
    """Return `config` as JSON data, without credentials."""
    return json.loads(redact_secrets(config.model_dump_json()))


def _format_regression(regression: str, register_as: str | None) -> str:
    name, _, alias = (register_as or "").partition("@")
    consequence = f" It is registered as {name}, but the alias {alias} has not moved." * bool(alias)
    return f"This model is worse than the one that it updates: {regression}.{consequence}"


def _render_report(job: Job, summary: dict[str, Any], tracker: Tracker) -> Report | None:
    try:
        report_data = _read_json(job.report_data_location)
        return render_report(_get_model_name(job.config), summary, report_data, tracker.curves)
    except Exception as error:  # A figure that cannot be drawn must not lose the model.
        tracker.emit(Notice(f"Warning: the model has no report: {error!r}"))
        return None


def _get_model_name(config: Config) -> str:
    return str(config.output).rpartition("/")[2]


def _read_json(location: str) -> dict[str, Any]:
    return json.loads(storage.read_bytes(location)) if storage.get_file_info(location) else {}
