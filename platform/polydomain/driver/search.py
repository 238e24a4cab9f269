"""The driver side of a search: run its trials, and publish the best one's model."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from polydomain import storage
from polydomain.config.loading import load_config
from polydomain.config.schema import Config
from polydomain.driver.job_context import JobContext, validate_names
from polydomain.driver.planning import Plan, plan_variant
from polydomain.driver.publishing import Result, publish_result, track_job
from polydomain.driver.scoring import summarize_audit
from polydomain.errors import PolydomainError
from polydomain.events import Notice, Progress, ignore_event
from polydomain.pipeline.engine import Engine
from polydomain.pipeline.stages.audit import load_audit_predictions
from polydomain.stored_names import WorkPath
from polydomain.tuning.objectives import select_objective
from polydomain.tuning.search_space import (
    SearchSpace,
    build_space,
    get_variant_name,
    plan_variants,
    validate_dimensions,
)
from polydomain.tuning.study import Study
from polydomain.tuning.trial_runner import TrialRunner, prepare_search, stage_trial_model
from polydomain.tuning.trial_store import Trial, TrialStore


def list_variant_configs(config: Config) -> dict[str, Config]:
    """Validate `tune.search`, and return a config for each architecture in it, by name."""
    dimensions = validate_dimensions(config)
    for key, dimension in dimensions.items():
        for choice in dimension.choices or ():
            validate_names(load_config(config, {key: choice}))
    return {get_variant_name(v): load_config(config, v) for v in plan_variants(dimensions)}


def search_and_publish(
    context: JobContext, plan: Plan, variant_configs: dict[str, Config]
) -> Result:
    plan.findings.emit_warnings(context.emit)
    base_job = replace(plan.job, work_directory=plan.job.get_work_path(WorkPath.SEARCH))
    plan, engine, settings = replace(plan, job=base_job), context.engine, base_job.config.tune
    # Ingestion needs CPUs, which the trials will hold. So every variant is ingested now.
    variants = {name: plan_variant(context, plan, c) for name, c in variant_configs.items()}
    objective = select_objective(base_job)
    with track_job(context, base_job, "tune", {"polydomain.objective": objective}) as tracker:
        defaults = engine.run(prepare_search, base_job, tracker.emit)
        space = build_space(base_job.config, defaults.ranges)
        runner = TrialRunner(base_job, variants, defaults)
        store = TrialStore(base_job.get_work_path(), settings.trials)

        def record_trial(trial: Trial) -> None:
            config = base_job.config
            with suppress(PolydomainError):  # Inconsistent values made the trial fail.
                config = runner.get_job(trial).config
            tracker.run.record_trial(trial, config)
            context.emit(Progress("search", len(store.trials), settings.trials))

        if store.trials:
            context.emit(Notice(f"Resuming the search after {len(store.trials)} finished trials."))
        if base_job.audit_shards:
            store.annotate = partial(_add_oracle_metric, plan)
        store.on_saved = record_trial
        for trial in store.trials.values():  # The last process may have died before logging it.
            record_trial(trial)
        context.emit(Progress("search", len(store.trials), settings.trials))
        study = Study(space, store, seed=base_job.config.seed, pareto=settings.pareto)
        _run_trials(runner, study, engine)

        if (best := store.get_best_trial()) is None:
            storage.remove_tree(base_job.get_work_path())
            raise PolydomainError(f"No trial finished. The first: {store.trials[0].reason}")
        job = runner.get_job(best)
        tracker.run.record_config(job.config)
        tracker.curves |= best.curves
        result = engine.run(partial(stage_trial_model, best), job, context.emit)
        search = _summarize_search(objective, best, store, space, pareto=settings.pareto)
        return publish_result(replace(plan, job=job), result, tracker, search, best.metrics)


def _run_trials(runner: TrialRunner, study: Study, engine: Engine) -> None:
    if not study.trial_store.pending_numbers:
        return
    if runner.base_job.config.runtime.engine == "inline":
        coordinator = study.trial_store.create_coordinator()
        execute = partial(engine.run, emit=ignore_event)
        study.run_inline(lambda trial: runner.run_catching_errors(trial, coordinator, execute))
        return
    from polydomain.distributed.tune import run_trials

    run_trials(runner, study, engine)


def _add_oracle_metric(plan: Plan, trial: Trial) -> Trial:
    """The audit labels stay on the driver, and the study never reads this metric."""
    manifest, predictions = load_audit_predictions(trial.get_directory(plan.job.get_work_path()))
    audit = summarize_audit(manifest, plan.data.audit, predictions, plan.findings.audit_overlap)
    metrics = trial.metrics | {"oracle/accuracy": audit.adapted["accuracy"]}
    return trial.model_copy(update={"metrics": metrics})


def _summarize_search(
    objective: str, best: Trial, store: TrialStore, space: SearchSpace, *, pareto: bool
) -> dict[str, Any]:
    return {
        "objective": objective,
        "best": best.number,
        "pareto_front": store.get_pareto_front() if pareto else [],
        "space": {k: v.model_dump(exclude_defaults=True) for k, v in space.dimensions.items()},
        "trials": [
            t.model_dump(exclude={"curves", "signature"}) for _, t in sorted(store.trials.items())
        ],
    }
