"""Align the samples, and pretrain the general branch, which has no template."""

import numpy as np
import torch

from polydomain.models.network import Network
from polydomain.models.router import Projection
from polydomain.models.stored_state import get_stored_state, load_stored_state
from polydomain.pipeline.job import Job
from polydomain.pipeline.patches.align import AlignedSamples, align_samples
from polydomain.pipeline.patches.pools import MIN_POOL_SIZE, gather_pool, get_positive_index
from polydomain.pipeline.stages.embed import EmbeddedSamples
from polydomain.pipeline.state import BaseModelState
from polydomain.stored_names import CheckpointName, Seed, Stage, TensorGroup
from polydomain.training.array_store import ArrayStore
from polydomain.training.batch_loader import BatchLoader
from polydomain.training.checkpoint import Checkpoint
from polydomain.training.patches.fitting import fit_patch_branch
from polydomain.training.patches.task import Schedule
from polydomain.training.worker import Worker

_MAX_PRETRAINING_TYPES = 8


def prepare_documents(
    job: Job, base_model: BaseModelState, worker: Worker, *, finds_types: bool = True
) -> EmbeddedSamples:
    """A sample's point is one number: the index of its template, or -1."""
    samples, device = job.samples, worker.hardware.device
    if (network := base_model.network) is None:
        with worker.fork_rng(Seed.NETWORK):
            network = Network(job.architecture, len(job.classes)).to(device).requires_grad_(False)
    aligned = align_samples(
        job, network.templates.list_templates(), worker, finds_types=finds_types
    )
    network.templates.store(aligned.templates)
    store = aligned.open_store(job, device)
    if base_model.is_empty:
        worker.run_or_restore(
            CheckpointName.PRETRAINED,
            lambda: _train_general_branch(job, network, aligned, store, worker),
            lambda _: Checkpoint.from_groups(
                {TensorGroup.BRANCH: get_stored_state(network.general)}
            ),
            lambda checkpoint: load_stored_state(network.general, checkpoint[TensorGroup.BRANCH]),
        )

    points = torch.tensor(aligned.template_indices, dtype=torch.float32)[:, None]
    if base_model.points is not None:
        missing = np.flatnonzero(~store.is_available)
        points[missing] = base_model.points[samples.base_indices[missing]]
    batch_size = worker.hardware.get_inference_batch_size(job.architecture.image_size)
    indices = torch.arange(len(samples))
    loader = BatchLoader(store, network.trunk, indices, job.config.augment, worker, batch_size)
    return EmbeddedSamples(network, loader, Projection.create_identity(1), points, None, base_model)


def _train_general_branch(
    job: Job, network: Network, aligned: AlignedSamples, store: ArrayStore, worker: Worker
) -> None:
    """It trains on the source's largest types. If the source has none, the target's serve."""
    samples, settings = job.samples, job.config.pretrain
    for is_usable in (samples.is_trainable, ~samples.is_holdout):
        masks = [is_usable & (aligned.template_indices == i) for i in range(len(aligned.templates))]
        counts = np.sum(masks, axis=1)
        largest = np.argsort(-counts, kind="stable")[:_MAX_PRETRAINING_TYPES]
        if len(indices := largest[counts[largest] >= MIN_POOL_SIZE]):
            break
    no_labels = np.zeros(len(samples), bool)
    pools = [
        gather_pool(job, store, aligned.templates[index], masks[index], no_labels, len(indices))
        for index in indices
    ]
    schedule = Schedule(settings.steps, settings.batch_size, settings.learning_rate, "pretrain")
    fit_patch_branch(
        Stage.PRETRAIN, network.general, pools, schedule, get_positive_index(job), worker
    )
