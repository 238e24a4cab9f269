"""Embed every sample, and project the embeddings into the clustering space."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from polydomain.data.sample_table import ABSENT, SampleTable
from polydomain.discovery.projection import fit_projection
from polydomain.models.network import Network
from polydomain.models.novelty import PIXEL_STATISTIC_COUNT
from polydomain.models.router import Projection
from polydomain.pipeline.feature_cache import CachedOutputs, compute_cached_outputs
from polydomain.pipeline.job import Job
from polydomain.pipeline.stages.pretrain import SourceModel
from polydomain.pipeline.state import BaseModelState
from polydomain.stored_names import Key
from polydomain.training.array_store import select_indices
from polydomain.training.batch_loader import BatchLoader
from polydomain.training.worker import Worker

_PROJECTION_SAMPLE_SIZE = 4000


@dataclass(frozen=True)
class EmbeddedSamples:
    network: Network
    loader: BatchLoader
    projection: Projection
    points: Tensor
    """Each sample's position in the clustering space."""
    pixel_statistics: Tensor | None
    """Each sample's input to the novelty detector, or NaN if unknown. None if there is none."""
    base_model: BaseModelState
    text_prior: str | None = None

    @property
    def is_available(self) -> np.ndarray:
        """Which samples `loader` can load. An update may lack some of the base model's images."""
        return self.loader.store.is_available


def embed_samples(
    job: Job, base_model: BaseModelState, source_model: SourceModel, worker: Worker
) -> EmbeddedSamples:
    """Only new samples are embedded. The others keep their values from the base model."""
    samples, network = job.samples, source_model.network
    if not job.shards:  # An update that only adds labels.
        return _restore_base_samples(samples, base_model, source_model)
    outputs = source_model.cached_outputs or compute_cached_outputs(
        network,
        job.shards,
        np.where(samples.is_new, samples.positions, ABSENT),
        worker,
        with_features=False,
    )
    projection = base_model.projection or worker.group.broadcast_from_rank_zero(
        lambda: _fit_balanced_projection(samples, outputs)
    )
    points = _restore_base_rows(samples, base_model.points, projection.output_dim)
    new_indices = select_indices(samples.is_new)
    for indices, embeddings in outputs.read_chunks(Key.EMBEDDINGS, new_indices):
        points[indices] = projection(embeddings)

    statistics = _restore_statistics(samples, base_model, network)
    if statistics is not None:
        for indices, values in outputs.read_chunks(Key.PIXEL_STATISTICS, new_indices):
            statistics[indices] = values
    return EmbeddedSamples(
        network,
        source_model.loader,
        projection,
        points,
        statistics,
        base_model,
        source_model.text_prior,
    )


def _restore_base_samples(
    samples: SampleTable, base_model: BaseModelState, source_model: SourceModel
) -> EmbeddedSamples:
    network, projection = source_model.network, base_model.projection
    assert projection is not None
    points = _restore_base_rows(samples, base_model.points, projection.output_dim)
    statistics = _restore_statistics(samples, base_model, network)
    return EmbeddedSamples(network, source_model.loader, projection, points, statistics, base_model)


def _restore_statistics(
    samples: SampleTable, base_model: BaseModelState, network: Network
) -> Tensor | None:
    if network.embeds_pixel_statistics:
        return None
    return _restore_base_rows(samples, base_model.pixel_statistics, PIXEL_STATISTIC_COUNT)


def _fit_balanced_projection(samples: SampleTable, outputs: CachedOutputs) -> Projection:
    """Source and target contribute equally, so that the smaller shapes the space as much."""
    masks = [mask for mask in (samples.is_labelled, ~samples.is_labelled) if mask.any()]
    indices = [select_indices(mask, _PROJECTION_SAMPLE_SIZE // len(masks)) for mask in masks]
    return fit_projection(outputs.open_store(Key.EMBEDDINGS).take(torch.cat(indices)))


def _restore_base_rows(samples: SampleTable, base_values: Tensor | None, dim: int) -> Tensor:
    """Return a row per sample: its value in the base model, or else NaN."""
    values = torch.full((len(samples), dim), torch.nan)
    if base_values is not None:
        indices = np.flatnonzero(~samples.is_new)
        values[indices] = base_values[samples.base_indices[indices]]
    return values
