"""The worker side of a search: prepare once, run each trial, and stage the best one's model."""

import copy
import hashlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from polydomain.config.format_rules import hash_json
from polydomain.config.search_dimension import SearchDimension
from polydomain.config.secrets import redact_secrets
from polydomain.config.stages import Affects
from polydomain.errors import PolydomainError, UnreachableError
from polydomain.inference.predictor import Predictor
from polydomain.models.manifest import GENERAL, Domain, Manifest
from polydomain.models.router import NOVEL
from polydomain.pipeline.job import Job
from polydomain.pipeline.runner import finish_job, prepare_samples, train_model
from polydomain.pipeline.sample_prediction import classify_samples, route_samples
from polydomain.pipeline.stages.audit import predict_audit, save_audit_predictions
from polydomain.pipeline.stages.calibrate import assemble_model
from polydomain.pipeline.stages.describe import summarize_training
from polydomain.pipeline.stages.discover import DiscoveryResult, discover_domains
from polydomain.pipeline.stages.embed import EmbeddedSamples
from polydomain.pipeline.stages.write import JobResult
from polydomain.stored_names import Stage, WorkPath
from polydomain.training.array_store import select_indices
from polydomain.training.curves import Curves, record_event
from polydomain.training.task import Task
from polydomain.training.worker import Worker
from polydomain.tuning import objectives
from polydomain.tuning.coordinator import Coordinator
from polydomain.tuning.partitions import encode_signature
from polydomain.tuning.search_space import (
    apply_values,
    compute_default_ranges,
    get_pretraining_values,
    get_variant_name,
    select_hashed_values,
)
from polydomain.tuning.trial_store import Trial


@dataclass(frozen=True)
class SearchDefaults:
    """What the unchanged config gives, for all trials to share."""

    ranges: dict[str, SearchDimension]
    """Of D and M."""
    domain_ids: np.ndarray
    probabilities: np.ndarray
    """For `objectives.select_reference_indices`, in a search on labels."""


def prepare_search(job: Job, worker: Worker) -> SearchDefaults:
    """Pretrain and embed for all trials."""
    embedded = _prepare_samples(job, worker)
    discovery = discover_domains(job, embedded, worker)
    indices, probabilities = objectives.select_reference_indices(job.samples), np.empty(0)
    if job.cross_validates_labels and len(indices):
        result = train_model(
            replace(job, cross_validates_labels=False), embedded, discovery, worker
        )
        domain_ids = route_samples(result.predictor, embedded, discovery, indices)
        probabilities = classify_samples(result.predictor, embedded, indices, domain_ids)
    ranges = compute_default_ranges(embedded.points, job.config)
    return SearchDefaults(ranges, discovery.domain_ids.numpy(), probabilities)


def stage_trial_model(trial: Trial, job: Job, worker: Worker) -> JobResult:
    """Every stage restores the trial's checkpoint, so nothing trains again."""
    return finish_job(job, _prepare_samples(job, worker), _use_trial_directory(trial, job, worker))


class _TrialPrunedError(Exception):
    pass


@dataclass
class _Pruner:
    """Records a trial's intermediate metrics, and stops the trial if the coordinator says so."""

    trial: Trial
    coordinator: Coordinator
    worker: Worker
    is_enabled: bool
    metrics: dict[str, float] = field(default_factory=dict)

    def report(self, metric: str, value: float) -> None:
        self.metrics[metric] = value
        reason = self.worker.group.broadcast_from_rank_zero(
            lambda: self.coordinator.get_pruning_reason(self.trial.number, metric, value)
        )
        if reason and self.is_enabled:
            raise _TrialPrunedError(reason)

    def report_halfway(
        self, measure: Callable[[], float], task: Task, completed_steps: int
    ) -> None:
        """A trainer hook."""
        is_due = task.stage == Stage.FINETUNE and task.steps / 2 <= completed_steps < task.steps
        if is_due and "halfway_accuracy" not in self.metrics:
            self.report("halfway_accuracy", measure())


@dataclass
class TrialRunner:
    """A process that runs several trials reuses the base job's embedded samples."""

    base_job: Job
    variants: dict[str, Job]
    """Jobs with other architectures, by variant name."""
    defaults: SearchDefaults
    _embedded: EmbeddedSamples | None = None
    _label_free_score: objectives.LabelFreeScore | None = None

    def get_job(self, trial: Trial) -> Job:
        job = self.variants.get(get_variant_name(trial.values), self.base_job)
        return apply_values(job, trial.values)

    def run_catching_errors(
        self, trial: Trial, coordinator: Coordinator, execute: Callable[..., Trial]
    ) -> Trial:
        """`execute(function, job)` runs it on the workers. Bad values fail this trial alone."""
        start_time = time.time()
        try:
            trial = execute(partial(self.run_trial, trial, coordinator), self.get_job(trial))
        except UnreachableError:  # An outage says nothing about the values.
            raise
        except Exception as error:  # Such as divergence, or a batch too large for the GPU.
            prefix = "" if isinstance(error, PolydomainError) else f"{type(error).__name__}: "
            trial = trial.model_copy(update={"reason": redact_secrets(f"{prefix}{error}")[:500]})
        return trial.model_copy(update={"started": start_time, "seconds": time.time() - start_time})

    def run_trial(self, trial: Trial, coordinator: Coordinator, job: Job, worker: Worker) -> Trial:
        """`job` is `get_job(trial)`."""
        embedded, worker = self._get_samples(job, worker), _use_trial_directory(trial, job, worker)
        discovery = discover_domains(job, embedded, worker)
        partition, signature = _describe_partition(job, discovery)
        owner = worker.group.broadcast_from_rank_zero(
            lambda: coordinator.claim_partition(trial.number, partition, signature)
        )
        metrics = {
            "clusters": float(discovery.cluster_count),
            "domains": float(len(discovery.names)),
        }
        curves: Curves = {}
        trial = trial.model_copy(
            update={
                "partition": partition,
                "signature": signature,
                "metrics": metrics,
                "curves": curves,
            }
        )
        if owner != trial.number:
            reason = f"the same partition as trial {owner}, or nearly"
            return trial.model_copy(update={"state": "repeat", "same_as": owner, "reason": reason})

        pruner = _Pruner(trial, coordinator, worker, job.config.tune.stop_early, metrics)
        worker = replace(worker, emit=partial(record_event, curves))
        try:
            metrics |= self._train_and_score(job, embedded, discovery, pruner, worker)
        except _TrialPrunedError as error:
            return trial.model_copy(update={"state": "stopped", "reason": str(error)})
        return trial.model_copy(update={"state": "trained"})

    def _get_samples(self, job: Job, worker: Worker) -> EmbeddedSamples:
        if self._embedded is None:
            self._embedded = _prepare_samples(self.base_job, worker)
            if objectives.select_objective(self.base_job) == objectives.LABEL_FREE:
                self._label_free_score = objectives.LabelFreeScore(self.base_job, self._embedded)
        if get_pretraining_values(job.config) == get_pretraining_values(self.base_job.config):
            return _copy_trainable_layers(self._embedded)
        return _prepare_samples(job, worker)

    def _train_and_score(
        self,
        job: Job,
        embedded: EmbeddedSamples,
        discovery: DiscoveryResult,
        pruner: _Pruner,
        worker: Worker,
    ) -> dict[str, float]:
        if self._label_free_score:
            silhouette = objectives.compute_silhouette(embedded.points, discovery.domain_ids)
            pruner.report("silhouette", silhouette)
        elif not job.cross_validates_labels:
            measure = partial(_measure_current_accuracy, job, embedded, discovery, worker)
            worker = replace(worker, round_hooks=[partial(pruner.report_halfway, measure)])
        result = train_model(job, embedded, discovery, worker)
        manifest, predictor = result.model.manifest, result.predictor
        predict = partial(_predict_classes, manifest, predictor, embedded, discovery)

        metrics = summarize_training(job, embedded, discovery, result).collect_metrics()
        if self._label_free_score:
            metrics |= self._label_free_score(predict, silhouette)
        elif job.cross_validates_labels and result.out_of_fold:
            metrics |= objectives.compute_label_scores(
                job,
                result.out_of_fold,
                self.defaults.domain_ids,
                predict,
                self.defaults.probabilities,
            )
        else:
            metrics |= objectives.compute_holdout_scores(job, predict, self.defaults.domain_ids)
        if not math.isfinite(metrics["score"]):
            raise PolydomainError(f"The trial's score is {metrics['score']}.")
        if predictions := predict_audit(job, result, worker):
            save_audit_predictions(str(worker.checkpoints.directory), manifest, predictions)
        return metrics


def _use_trial_directory(trial: Trial, job: Job, worker: Worker) -> Worker:
    return _use_directory(trial.get_directory(job.get_work_path()), worker)


def _use_directory(directory: str, worker: Worker) -> Worker:
    return replace(worker, checkpoints=replace(worker.checkpoints, directory=directory))


def _prepare_samples(job: Job, worker: Worker) -> EmbeddedSamples:
    directory = job.get_work_path(
        WorkPath.PRETRAINED_VARIANTS, hash_json(get_pretraining_values(job.config))
    )
    return prepare_samples(job, _use_directory(directory, worker))


def _copy_trainable_layers(embedded: EmbeddedSamples) -> EmbeddedSamples:
    """Training changes the network. Its frozen layers, most of its size, can be shared."""
    network = embedded.network
    frozen_layers = [network.embedder, network.base_stages]
    frozen_layers += [network.trunk] if network.architecture.frozen else []
    network = copy.deepcopy(network, {id(layers): layers for layers in frozen_layers})
    trunk = None if embedded.loader.trunk is None else network.trunk
    return replace(embedded, network=network, loader=replace(embedded.loader, trunk=trunk))


def _describe_partition(job: Job, discovery: DiscoveryResult) -> tuple[str, str]:
    """Return its hash and its signature. Two trials with the same hash train the same branches."""
    values = select_hashed_values(
        job.config, Affects.ARCHITECTURE, Affects.PRETRAINING, Affects.BRANCHES
    )
    domain_ids = discovery.domain_ids.numpy()
    # A domain is identified by its first sample, since its id depends on the order of discovery.
    _, first_indices, inverse = np.unique(domain_ids, return_index=True, return_inverse=True)
    canonical_ids = np.where(domain_ids == NOVEL, NOVEL, first_indices[inverse])
    return (
        hash_json([values, hashlib.sha256(canonical_ids.tobytes()).hexdigest()]),
        encode_signature(hash_json([values, len(discovery.names)]), domain_ids),
    )


def _predict_classes(
    manifest: Manifest,
    predictor: Predictor,
    embedded: EmbeddedSamples,
    discovery: DiscoveryResult,
    indices: Tensor,
) -> Tensor:
    domain_ids = route_samples(predictor, embedded, discovery, indices)
    probabilities = classify_samples(predictor, embedded, indices, domain_ids)
    return torch.from_numpy(manifest.select_classes(probabilities, domain_ids.numpy()))


def _measure_current_accuracy(
    job: Job, embedded: EmbeddedSamples, discovery: DiscoveryResult, worker: Worker
) -> float:
    """Return the holdout accuracy between two rounds of fine-tuning."""
    network = embedded.network
    domains = [
        Domain(name=name, branch=str(index) if str(index) in network.branches else GENERAL)
        for index, name in enumerate(discovery.names)
    ]
    model = assemble_model(job, embedded, discovery, domains)
    predictor, indices = Predictor(model, worker.hardware), select_indices(job.samples.is_holdout)
    # The training trunk's BatchNorm layers would update their statistics from the holdout.
    trunk = None if embedded.loader.trunk is None else predictor.network.trunk
    embedded = replace(embedded, loader=replace(embedded.loader, trunk=trunk))
    predictions = _predict_classes(model.manifest, predictor, embedded, discovery, indices)
    return float(np.mean(predictions.numpy() == job.samples.labels[indices.numpy()]))
