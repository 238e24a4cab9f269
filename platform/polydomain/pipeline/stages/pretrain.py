"""Pretrain the trunk and the general branch on the labelled samples."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn import functional

from polydomain.data.sample_table import ABSENT
from polydomain.events import Notice
from polydomain.methods.pseudo_labels import compute_class_means
from polydomain.models.backbones.necks import AdapterNeck
from polydomain.models.branch import Branch
from polydomain.models.layers import Center
from polydomain.models.manifest import GENERAL
from polydomain.models.network import Network
from polydomain.models.stored_state import get_stored_state, load_stored_state
from polydomain.pipeline.feature_cache import CachedOutputs, compute_cached_outputs
from polydomain.pipeline.job import Job
from polydomain.pipeline.state import BaseModelState
from polydomain.stored_names import CheckpointName, Key, Seed, Stage, TensorGroup
from polydomain.training.array_store import (
    ArrayStore,
    select_indices,
    select_stratified_indices,
)
from polydomain.training.batch_loader import BatchLoader
from polydomain.training.checkpoint import Checkpoint
from polydomain.training.supervised import SupervisedTask, calibrate_branch
from polydomain.training.text_prior import (
    add_zero_shot_logits,
    find_mismatched_classes,
    get_rejection_reason,
    measure_alignment,
)
from polydomain.training.trainer import fit
from polydomain.training.worker import Worker

_STATISTICS_SAMPLE_SIZE = 2000
_HEAD_BATCH_SIZE = 2048


@dataclass(frozen=True)
class SourceModel:
    network: Network
    loader: BatchLoader
    """Loads branch inputs for the job's samples."""
    cached_outputs: CachedOutputs | None
    """The outputs of a frozen network, if their embeddings are still valid."""
    text_prior: str | None = None
    """Whether the class names were used, and if not, why."""


def pretrain_network(job: Job, base_model: BaseModelState, worker: Worker) -> SourceModel:
    if base_model.network is not None:
        return _attach_loader(job, base_model, base_model.network, worker)

    def build_network(*, download: bool) -> Network:
        with worker.fork_rng(Seed.NETWORK):
            network = Network(job.architecture, len(job.initial_classes), download=download)
        return network.to(worker.hardware.device).requires_grad_(False)

    def train() -> SourceModel:
        network = build_network(download=job.architecture.pretrained)
        source_model = _attach_loader(job, base_model, network, worker)
        _train_general_branch(job, network, source_model.loader, worker)
        text_prior = _apply_text_prior(job, network.general, source_model.loader, worker)
        _calibrate_general_branch(job, network.general, source_model.loader)
        source_model = replace(source_model, text_prior=text_prior)
        if len(network.embedder) and not job.architecture.pretrained:  # Training changed it.
            return replace(source_model, cached_outputs=None)
        return source_model

    def serialize(source_model: SourceModel) -> Checkpoint:
        groups = {TensorGroup.NETWORK: get_stored_state(source_model.network)}
        return Checkpoint.from_groups(groups, {Key.TEXT_PRIOR: source_model.text_prior})

    def restore(checkpoint: Checkpoint) -> SourceModel:
        network = build_network(download=False)
        load_stored_state(network, checkpoint[TensorGroup.NETWORK])
        source_model = _attach_loader(job, base_model, network, worker)
        return replace(source_model, text_prior=checkpoint.metadata.get(Key.TEXT_PRIOR))

    source_model = worker.run_or_restore(CheckpointName.PRETRAINED, train, serialize, restore)
    if source_model.network.stage_count == 1:
        consequence = "discovery uses pixel statistics, and branches share all of it or nothing"
        worker.emit(Notice(f"{job.architecture.backbone} is a single stage, so {consequence}."))
    return source_model


def _train_general_branch(job: Job, network: Network, loader: BatchLoader, worker: Worker) -> None:
    samples, general = job.samples, network.general
    indices, labels = select_indices(samples.is_trainable), torch.tensor(samples.labels)
    if job.architecture.pretrained:
        mask = samples.is_trainable if len(indices) else ~samples.is_labelled
        features = loader.infer(general.stages, select_indices(mask, _STATISTICS_SAMPLE_SIZE))
        for layer in general.neck.modules():
            if isinstance(layer, Center | AdapterNeck):
                layer.fit_statistics(features)
    if not len(indices):
        return
    masks = {GENERAL: torch.ones(len(indices), dtype=torch.bool)}
    task = SupervisedTask(
        Stage.PRETRAIN, network, loader.subset(indices), labels[indices], masks, job.config.pretrain
    )
    fit(task, worker)
    network.eval().requires_grad_(False).freeze_embedder()


def _apply_text_prior(job: Job, general: Branch, loader: BatchLoader, worker: Worker) -> str | None:
    if job.class_embeddings is None or not job.config.pretrain.text_prior:
        return None
    samples, classes = job.samples, job.initial_classes
    texts = torch.tensor(job.class_embeddings[: len(classes)], device=worker.hardware.device)
    if not samples.is_trainable.any():
        add_zero_shot_logits(general, texts, origin=torch.zeros_like(texts[0]))
        return "used: there are no labels to check them against"
    indices = select_stratified_indices(
        samples.is_trainable, samples.labels, _STATISTICS_SAMPLE_SIZE
    )
    one_hot = functional.one_hot(torch.tensor(samples.labels)[indices].long(), len(texts))
    class_means = compute_class_means(loader.infer(general.stages, indices), one_hot.to(texts))
    alignment = worker.group.broadcast_from_rank_zero(
        lambda: measure_alignment(class_means, texts).cpu()
    )
    if reason := get_rejection_reason(alignment, classes):
        return f"not used: {reason}"
    texts[find_mismatched_classes(alignment)] = texts.mean(0)
    add_zero_shot_logits(general, texts, origin=class_means.mean(0))
    return f"used: their alignment with the images is {alignment.diagonal().mean():.3f}"


def _calibrate_general_branch(job: Job, general: Branch, loader: BatchLoader) -> None:
    if len(indices := select_indices(job.samples.is_holdout)):
        labels = torch.tensor(job.samples.labels)[indices]
        calibrate_branch(general, loader.infer(general, indices), labels)


def _attach_loader(
    job: Job, base_model: BaseModelState, network: Network, worker: Worker
) -> SourceModel:
    """A frozen trunk runs once per image, except for those whose features the base model has."""
    samples, outputs = job.samples, None
    files = job.pixel_files
    positions = samples.positions
    is_frozen = network.architecture.frozen
    if not job.shards:  # An update that only adds labels.
        files, positions = base_model.feature_files, samples.base_indices
    elif is_frozen:
        is_stored = ~samples.is_new & bool(base_model.feature_files)
        outputs = compute_cached_outputs(
            network, job.shards, np.where(is_stored, ABSENT, positions), worker, with_features=True
        )
        files = outputs.get_files(Key.FEATURES)
        stored_positions = sum(row_count for _, row_count in files) + samples.base_indices
        positions = np.where(is_stored, stored_positions, outputs.positions)
        files += base_model.feature_files

    budget_bytes = job.config.runtime.memory_budget_gb * 2**30
    image_batch_size = worker.hardware.get_inference_batch_size(job.architecture.image_size)
    loader = BatchLoader(
        store=ArrayStore(files, positions, budget_bytes, worker.hardware.device),
        trunk=None if is_frozen else network.trunk,
        sample_indices=torch.arange(len(samples)),
        augment=job.config.augment,
        worker=worker,
        is_graph_capturable=network.is_head_only or network.is_graph_capturable,
        inference_batch_size=_HEAD_BATCH_SIZE if network.is_head_only else image_batch_size,
    )
    return SourceModel(network, loader, outputs)
