"""Predict each train label with a branch that was adapted without it."""

import copy
from dataclasses import replace

import numpy as np
import torch

from polydomain.data.sample_table import Purpose, SampleTable
from polydomain.events import Progress, ignore_event
from polydomain.models.router import NOVEL
from polydomain.models.stored_state import load_stored_state
from polydomain.pipeline.job import Job
from polydomain.pipeline.sample_prediction import SamplePredictions
from polydomain.pipeline.stages.adapt import AdaptationContext, adapt_domain, build_domain_spec
from polydomain.pipeline.stages.discover import DiscoveryResult
from polydomain.pipeline.stages.embed import EmbeddedSamples
from polydomain.pipeline.stages.plan_branches import BranchPlan
from polydomain.stored_names import CheckpointName
from polydomain.training.worker import Worker

_FOLD_COUNT = 3
_SUFFICIENT_AUDIT_LABELS = 10


def select_substitute_labels(
    samples: SampleTable, discovery: DiscoveryResult, plan: BranchPlan
) -> np.ndarray:
    """Return the mask of the train labels that measure a domain in place of audit labels. Those
    that `select` chose cannot, since they are not a random sample."""
    domain_ids = discovery.domain_ids.numpy()[samples.has_audit_label]
    ids, counts = np.unique(domain_ids, return_counts=True)
    is_excluded = np.isin(plan.label_domain_ids, [NOVEL, *ids[counts >= _SUFFICIENT_AUDIT_LABELS]])
    return samples.has_new_train_label & (samples.purposes == Purpose.UNSPECIFIED) & ~is_excluded


def cross_validate_labels(
    job: Job,
    embedded: EmbeddedSamples,
    discovery: DiscoveryResult,
    plan: BranchPlan,
    is_unknown: np.ndarray,
    is_validated: np.ndarray,
    worker: Worker,
) -> SamplePredictions:
    """Return out-of-fold predictions for the samples in `is_validated`. Call it before the plan's
    adaptations replace the branches that they start from."""
    indices = np.flatnonzero(is_validated)
    domain_ids = plan.label_domain_ids[indices]
    folds = domain_ids.argsort(kind="stable").argsort() % _FOLD_COUNT
    probabilities = np.empty((len(indices), len(job.classes)), np.float32)
    context, fold_count = AdaptationContext.create(job, embedded, worker), len(set(folds))
    for fold in range(fold_count):
        worker.emit(Progress("cross-validate", fold, fold_count))
        label_domain_ids = plan.label_domain_ids.copy()
        label_domain_ids[indices[folds == fold]] = NOVEL
        fold_plan = replace(plan, label_domain_ids=label_domain_ids)
        checkpoints = worker.checkpoints.get_subdirectory(CheckpointName.FOLD.format(fold=fold))
        fold_worker = replace(worker, checkpoints=checkpoints, emit=ignore_event)
        for domain_id in np.unique(domain_ids[folds == fold]).tolist():
            spec = build_domain_spec(job, embedded, discovery, fold_plan, is_unknown, domain_id)
            result = adapt_domain(spec, replace(context, worker=fold_worker))
            branch = copy.deepcopy(spec.initial_branch)
            if result.branch_state:
                load_stored_state(branch, result.branch_state)
            mask = (folds == fold) & (domain_ids == domain_id)
            logits = embedded.loader.infer(branch, torch.from_numpy(indices[mask]))
            probabilities[mask] = branch.to_probabilities(logits).cpu().numpy()
    if fold_count:
        worker.emit(Progress("cross-validate", fold_count, fold_count))
    return SamplePredictions(indices, job.samples.target_labels[indices], domain_ids, probabilities)
