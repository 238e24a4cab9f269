"""Discover domains: cluster the points with the D/M rule, and group the clusters."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polydomain.config.resolved import ResolvedDiscovery
from polydomain.discovery.routing import (
    build_single_domain_router,
    build_template_router,
    fit_discovered_router,
    fit_supervised_router,
)
from polydomain.events import Progress
from polydomain.models.router import Router, find_nearest
from polydomain.pipeline.job import Job
from polydomain.pipeline.stages.embed import EmbeddedSamples
from polydomain.stored_names import CheckpointName, Key, TensorGroup
from polydomain.training.checkpoint import Checkpoint, to_arrays, to_tensors
from polydomain.training.worker import Worker

_STREAM_BATCH_SIZE = 8192
_MAX_CENTERS = 512


@dataclass(frozen=True)
class DiscoveryResult:
    router: Router
    names: list[str]
    """Domain names, by domain id."""
    domain_ids: Tensor
    """Each sample's domain id, or NOVEL."""
    stream_state: dict[str, np.ndarray]
    cluster_count: int

    def get_mask(self, domain_id: int) -> np.ndarray:
        return self.domain_ids.numpy() == domain_id

    def to_checkpoint(self) -> Checkpoint:
        groups = {
            TensorGroup.ROUTER: self.router.to_stored(),
            TensorGroup.SAMPLES: {Key.DOMAIN_IDS: self.domain_ids},
            TensorGroup.STREAM: to_tensors(self.stream_state),
        }
        metadata = {Key.DOMAIN_NAMES: self.names, Key.CLUSTER_COUNT: self.cluster_count}
        return Checkpoint.from_groups(groups, metadata)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        return cls(
            Router.from_stored(checkpoint[TensorGroup.ROUTER]),
            checkpoint.metadata[Key.DOMAIN_NAMES],
            checkpoint[TensorGroup.SAMPLES][Key.DOMAIN_IDS],
            to_arrays(checkpoint[TensorGroup.STREAM]),
            checkpoint.metadata[Key.CLUSTER_COUNT],
        )


def discover_domains(job: Job, embedded: EmbeddedSamples, worker: Worker) -> DiscoveryResult:
    return worker.run_or_restore(
        CheckpointName.DISCOVERED,
        partial(_fit_router, job, embedded, worker),
        DiscoveryResult.to_checkpoint,
        DiscoveryResult.from_checkpoint,
    )


def estimate_class_probabilities(job: Job, embedded: EmbeddedSamples, indices: Tensor) -> Tensor:
    """Return each sample's label, or else the general branch's prediction, one-hot."""
    labels = torch.from_numpy(job.samples.labels[indices.numpy()])
    predictions = embedded.loader.infer(embedded.network.general, indices).argmax(1).cpu()
    classes = torch.where(labels >= 0, labels, predictions)
    return functional.one_hot(classes, len(job.classes)).float()


def _fit_router(job: Job, embedded: EmbeddedSamples, worker: Worker) -> DiscoveryResult:
    settings, samples = job.config.discovery, job.samples
    points, base_model = embedded.points, embedded.base_model
    if job.architecture.has_patch_head:
        return _name_document_types(job, embedded)
    if settings.mode == "off":
        router = build_single_domain_router(points.shape[1])
        return DiscoveryResult(router, ["all"], router(points), {}, cluster_count=0)

    names, is_new = [domain.name for domain in base_model.domains], torch.tensor(samples.is_new)
    state, centers, sizes = _cluster_points(
        points[is_new], settings, base_model.stream_state, worker
    )
    cluster_count = len(centers)
    centers = centers[sizes.argsort(descending=True, stable=True)[:_MAX_CENTERS]]
    if settings.mode == "given":
        given_names, codes = samples.encode_given_domains()
        names += sorted(set(given_names) - set(names))
        domain_ids = torch.tensor([names.index(name) for name in given_names])[codes]
        router = fit_supervised_router(points, centers, domain_ids)
        return DiscoveryResult(router, names, domain_ids, state, cluster_count)

    # The base model's centers stay. Others are needed only where untrained samples predominate.
    assignments, is_pending = find_nearest(points, centers)[1], torch.tensor(samples.is_pending)
    count = partial(torch.bincount, minlength=len(centers))
    local_router = fit_discovered_router(
        points,
        centers[count(assignments[is_pending]) > count(assignments[~is_pending])],
        base_model.router,
        labelled_mask=torch.tensor(samples.is_labelled),
        new_sample_mask=is_new,
        get_class_probabilities=partial(estimate_class_probabilities, job, embedded),
        min_support=settings.min_support,
        max_domains=settings.max_branches,
        merge=settings.merge,
    )
    router, domain_ids = worker.group.broadcast_from_rank_zero(
        lambda: (local_router, local_router(points))
    )
    names += [f"domain-{index}" for index in range(len(names), int(router.domain_ids.max()) + 1)]
    return DiscoveryResult(router, names, domain_ids, state, cluster_count)


def _name_document_types(job: Job, embedded: EmbeddedSamples) -> DiscoveryResult:
    """Alignment has found the domains. Given domains only lend their names."""
    template_count = len(embedded.network.templates.list_templates())
    router, names = (
        build_template_router(template_count),
        [d.name for d in embedded.base_model.domains],
    )
    domain_ids, (given_names, codes) = router(embedded.points), job.samples.encode_given_domains()
    for domain_id in range(len(names), template_count):
        name = given_names[
            np.bincount(codes[domain_ids.numpy() == domain_id], minlength=1).argmax()
        ]
        is_usable = job.config.discovery.mode == "given" and name not in names
        names.append(name if is_usable else f"domain-{domain_id}")
    return DiscoveryResult(router, names, domain_ids, {}, cluster_count=template_count)


def _cluster_points(
    points: Tensor, settings: ResolvedDiscovery, state: dict[str, np.ndarray], worker: Worker
) -> tuple[dict[str, np.ndarray], Tensor, Tensor]:
    """Continue the stream from `state`, and return its new state, centers and cluster sizes.

    Ranks submit numbered batches round-robin, and the stream applies them in order.
    """
    from polydomain.discovery.stream import ClusterStream  # Only this stage needs Numba.

    group = worker.group
    local_stream = ClusterStream(settings.max_distance, settings.max_size, settings.max_points)
    state = state or local_stream.state()
    stream, first_index = worker.stream or local_stream, int(state["next_index"][0])
    if group.is_rank_zero:
        stream.reset(state)
    group.barrier()
    batches = points.split(_STREAM_BATCH_SIZE)
    for index in range(group.rank, len(batches), group.world_size):
        worker.emit(Progress("discover", index * _STREAM_BATCH_SIZE, len(points)))
        stream.submit(first_index + index, batches[index].numpy())
    group.barrier()
    state = group.broadcast_from_rank_zero(stream.state)
    summary = ClusterStream.from_state(state).summary()
    worker.emit(Progress("discover", len(points), len(points), {"clusters": len(summary.ids)}))
    return state, torch.tensor(summary.centers).float(), torch.tensor(summary.sizes)
