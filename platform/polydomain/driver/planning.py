"""From a config and its data to a `Job`. Every verb that trains plans through `plan_job`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from polydomain.config.format_rules import CURRENT_RULES, FormatRules
from polydomain.config.loading import format_suggestion
from polydomain.config.resolved import ResolvedConfig
from polydomain.config.schema import Config
from polydomain.data.class_names import normalize_class_name
from polydomain.data.class_spellings import match_class
from polydomain.data.preprocessor import Preprocessor
from polydomain.data.sample_building import concatenate_pixel_hashes, list_class_names, list_shards
from polydomain.data.sample_table import SampleTable
from polydomain.driver import auto_config, work_directory
from polydomain.driver.base_model import BaseModelInfo
from polydomain.driver.class_embeddings import add_class_embeddings
from polydomain.driver.data_report import DataFindings, collect_findings
from polydomain.driver.ingestion import IngestedData, ingest_all
from polydomain.driver.job_context import JobContext
from polydomain.driver.patches.selection import choose_patch_architecture, create_patch_preprocessor
from polydomain.driver.zero_shot import list_described_classes
from polydomain.errors import PolydomainError, UnreachableError
from polydomain.labelling.attachment import attach_labels
from polydomain.methods.registry import resolve_method
from polydomain.metrics.thresholds import threshold_for_bpcer
from polydomain.migrations import find_legacy_rules, migrate_work_directory
from polydomain.models.manifest import Architecture
from polydomain.pipeline.job import Job
from polydomain.tuning.objectives import has_label_objective

_MAX_WORKER_COUNT = 256


@dataclass(frozen=True)
class Plan:
    """A job, with what stays on the driver."""

    job: Job
    data: IngestedData
    findings: DataFindings
    rules: FormatRules


def plan_job(
    context: JobContext,
    base_model: BaseModelInfo | None = None,
    *,
    is_search: bool = False,
    embeds_classes: bool = True,
) -> Plan:
    """Ingest the data and resolve the defaults. An interrupted job is planned as it was then."""
    job, data, rules = _plan_resumable_job(context, base_model, is_search)
    _validate_bpcer(job, has_stored_features=bool(base_model and base_model.has_features))
    auto_config.validate_batch_sizes(job.config)
    if base_model:
        base_model.report_changes(job.samples, data, context.emit)
    findings = collect_findings(data, job.classes, job.samples)
    if findings.is_audit_scorable:
        domains = [domain for catalog, _ in data.audit for domain in catalog.domains]
        job = replace(job, audit_shards=list_shards(data.audit), audit_domains=domains)
    if embeds_classes:
        job = add_class_embeddings(job, context.cache, context.emit)
    return Plan(job, data, findings, rules)


def plan_variant(context: JobContext, plan: Plan, config: Config) -> Job:
    """Plan the search's job for `config`, which differs from the plan's in its architecture."""
    job, data = _build_job(replace(context, config=config), None, plan.rules, is_search=True)
    if plan.rules.shares_samples_in_search:
        # Two images can be copies at one size and distinct at another.
        pixel_hashes = concatenate_pixel_hashes(data.training)[plan.job.samples.positions]
        job = replace(job, samples=plan.job.samples.with_columns(pixel_hash=pixel_hashes))
    audit_shards = list_shards(data.audit) if plan.job.audit_shards else []
    return replace(
        add_class_embeddings(job, context.cache, context.emit),
        audit_shards=audit_shards,
        audit_domains=plan.job.audit_domains,
        work_directory=plan.job.work_directory,
    )


def _plan_resumable_job(
    context: JobContext, base_model: BaseModelInfo | None, is_search: bool
) -> tuple[Job, IngestedData, FormatRules]:
    output = context.config.output
    existing = work_directory.list_work_directories(output) if output else {}
    # No earlier format had target labels, so its work directory names do not depend on them.
    if not context.config.data.labels and (legacy_rules := find_legacy_rules(existing)):
        try:
            job, data = _build_job(context, base_model, legacy_rules, is_search=is_search)
        except UnreachableError:  # An outage must not discard the interrupted job.
            raise
        except PolydomainError:  # The earlier format refused this job, so it never started it.
            pass
        else:
            if job.work_directory in existing.values():
                migrate_work_directory(job.get_work_path())
                return job, data, legacy_rules
    return *_build_job(context, base_model, CURRENT_RULES, is_search=is_search), CURRENT_RULES


def _build_job(
    context: JobContext, base_model: BaseModelInfo | None, rules: FormatRules, *, is_search: bool
) -> tuple[Job, IngestedData]:
    config, catalogs, engine = context.config, context.catalogs, context.engine
    if base_model:
        architecture, preprocessor = (
            base_model.manifest.architecture,
            base_model.manifest.preprocessor,
        )
    else:
        architecture = auto_config.choose_architecture(
            config,
            catalogs.measure_median_longer_side(),
            gpu=engine.gpu,
            adapts=catalogs.has_unlabelled(),
            rules=rules,
        )
        preprocessor = Preprocessor.for_size(architecture.image_size, rules.decoder_version)
        if rules.has_patch_head and (
            patch := choose_patch_architecture(config, catalogs, architecture, context.emit)
        ):
            architecture, preprocessor = patch, create_patch_preprocessor(patch)
    if (base_model or catalogs.has_unlabelled()) and (
        method := resolve_method(config.adapt.method)
    ):
        method.check(architecture)

    data = ingest_all(catalogs, preprocessor, config, engine, context.cache, context.emit)
    if base_model:
        given_classes = base_model.manifest.classes
    else:
        given_classes = list_described_classes(config) if config.data.is_zero_shot else []
    if rules.merges_class_spellings:
        data = data.merge_class_spellings(given_classes)
    classes = given_classes or list_class_names(data.training)
    if base_model and not data.training:
        samples = base_model.samples
    else:
        samples = rules.build_samples(data.training, classes, config.data.holdout)
        if base_model:
            samples = rules.merge_samples(base_model.samples, samples)
            base_model.validate_source_available(samples)
    labelled = attach_labels(
        catalogs.label_files,
        samples,
        data.training,
        classes,
        allows_new_classes=config.data.positive_class is None,
    )
    added_class_count = len(labelled.classes) - len(classes)
    samples, classes = labelled.samples, labelled.classes

    # By default, each trial of a search runs on one worker.
    worker_count = 1 if is_search and config.runtime.workers == "auto" else engine.min_workers
    identity = [classes, rules.fingerprint_samples(samples)]
    identity += [base_model.manifest.weights_sha256] if base_model else []
    resolved_config, directory = _resolve_as_started(
        _match_configured_classes(config, classes),
        architecture,
        samples,
        worker_count,
        rules,
        identity,
    )
    job = Job(
        resolved_config,
        architecture,
        preprocessor,
        classes,
        samples,
        list_shards(data.training),
        work_directory=directory if context.tracking_store else None,
        base_model_directory=base_model.directory if base_model else None,
        added_class_count=added_class_count,
        cross_validates_labels=is_search and has_label_objective(samples),
    )
    return job, replace(data, label_warnings=labelled.warnings)


def _resolve_as_started(
    config: Config,
    architecture: Architecture,
    samples: SampleTable,
    worker_count: int,
    rules: FormatRules,
    identity: Sequence[object],
) -> tuple[ResolvedConfig, str | None]:
    """Return the resolved config and its work directory, which is named after everything that
    determines the model. The default batch size depends on the worker count, so an interrupted job
    is also looked for under every other count."""
    counts = (len(samples), int(samples.is_labelled.sum()))

    def resolve(count: int) -> tuple[ResolvedConfig, str | None]:
        resolved = auto_config.resolve_config(
            config, architecture, *counts, count, scales_max_size=rules.scales_max_size
        )
        name = rules.name_work_directory(resolved, architecture.model_dump(), identity)
        return resolved, config.output and work_directory.get_work_directory(config.output, name)

    if config.output and (existing := work_directory.list_work_directories(config.output)):
        for resolved, directory in map(
            resolve, chain([worker_count], range(1, _MAX_WORKER_COUNT + 1))
        ):
            if directory in existing.values():
                return resolved, directory
    return resolve(worker_count)


def _match_configured_classes(config: Config, classes: Sequence[str]) -> Config:
    """Respell the classes that the config names as the data does, or refuse them."""

    def match(key: str, name: str) -> str:
        if (spelling := match_class(normalize_class_name(name) or "", classes)) is None:
            hint = format_suggestion(name, classes) or f" It has {', '.join(classes[:20])}."
            raise PolydomainError(f"{key}: the source has no class {name!r}.{hint}")
        return spelling

    data, adapt = config.data, config.adapt
    if data.positive_class is not None:
        if len(classes) != 2:
            raise PolydomainError(f"data.positive_class needs two classes, not {len(classes)}.")
        positive_class = match("data.positive_class", data.positive_class)
        data = data.model_copy(update={"positive_class": positive_class})
    if data.class_descriptions:
        descriptions = {
            match("data.class_descriptions", name): text
            for name, text in data.class_descriptions.items()
        }
        data = data.model_copy(update={"class_descriptions": descriptions})
    if isinstance(adapt.class_prior, dict):
        prior = {match("adapt.class_prior", k): weight for k, weight in adapt.class_prior.items()}
        adapt = adapt.model_copy(update={"class_prior": prior})
    return config.model_copy(update={"data": data, "adapt": adapt})


def _validate_bpcer(job: Job, *, has_stored_features: bool) -> None:
    """Too few holdout images should stop the job before training, not after."""
    bpcer, positive_class = job.config.decision.bpcer, job.config.data.positive_class
    if bpcer and positive_class is not None:
        samples = job.samples
        labels = samples.labels[samples.is_holdout & (samples.is_ingested | has_stored_features)]
        try:
            threshold_for_bpcer(labels[labels != job.classes.index(positive_class)], bpcer)
        except PolydomainError as error:
            raise PolydomainError(f"decision.bpcer uses held-out images only. {error}") from None
