"""Find the document types among a job's samples, and align each sample to its type's template."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from polydomain.data.cache import PixelShard
from polydomain.documents.aligner import UNALIGNED, Aligner
from polydomain.documents.registration import View
from polydomain.documents.template import MIN_HOLDER_COUNT, Alignment, Template
from polydomain.documents.type_search import find_templates
from polydomain.errors import PolydomainError
from polydomain.events import Progress
from polydomain.pipeline.job import Job
from polydomain.stored_names import CheckpointName, Key, TensorGroup
from polydomain.training.array_store import ArrayStore
from polydomain.training.checkpoint import Checkpoint, to_arrays, to_tensors
from polydomain.training.worker import Worker

MAX_DOCUMENT_BYTES = 768 << 20
"""Of the images that a search for types, or a branch's training, holds in memory."""
_SEARCH_SAMPLE_SIZES = (128, 512)
_MIN_SAMPLED_MEMBERS = 16
_CHUNK_SIZE = 64


@dataclass(frozen=True)
class AlignedSamples:
    templates: list[Template]
    template_indices: np.ndarray
    """For each sample, or -1."""
    homographies: np.ndarray

    def to_checkpoint(self) -> Checkpoint:
        columns = {Key.DOMAIN_IDS: self.template_indices, Key.HOMOGRAPHIES: self.homographies}
        templates = {str(index): template.channels for index, template in enumerate(self.templates)}
        groups = {TensorGroup.SAMPLES: columns, TensorGroup.TEMPLATES: templates}
        return Checkpoint.from_groups({name: to_tensors(arrays) for name, arrays in groups.items()})

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        columns = to_arrays(checkpoint[TensorGroup.SAMPLES])
        arrays = to_arrays(checkpoint[TensorGroup.TEMPLATES])
        templates = [Template(arrays[str(index)]) for index in range(len(arrays))]
        return cls(templates, columns[Key.DOMAIN_IDS], columns[Key.HOMOGRAPHIES])

    def open_store(self, job: Job, device: torch.device) -> ArrayStore:
        """Return the aligned images. Each is warped when it is read."""
        positions, offsets = job.samples.positions, np.cumsum([0, *map(len, job.shards)])
        sample_indices = np.zeros(offsets[-1], int)
        sample_indices[positions[positions >= 0]] = np.flatnonzero(positions >= 0)
        files: list[Any] = [
            (partial(_AlignedShard, shard, self, indices), len(shard))
            for shard, indices in zip(
                job.shards, np.split(sample_indices, offsets[1:-1]), strict=True
            )
        ]
        return ArrayStore(files, positions, 0, device)


@dataclass(frozen=True)
class _AlignedShard:
    shard: PixelShard
    aligned: AlignedSamples
    sample_indices: np.ndarray
    """For each row of the shard."""

    def __getitem__(self, rows: Any) -> np.ndarray:
        aligned, indices = self.aligned, self.sample_indices[rows]
        alignments = map(
            Alignment, aligned.template_indices[indices], aligned.homographies[indices]
        )
        apply_alignment = Aligner(aligned.templates).apply_alignment
        return np.stack(list(map(apply_alignment, self.shard.load_pixels()[rows], alignments)))


def align_samples(
    job: Job, base_templates: list[Template], worker: Worker, *, finds_types: bool = True
) -> AlignedSamples:
    return worker.run_or_restore(
        CheckpointName.ALIGNED,
        partial(_run_alignment, job, base_templates, worker, finds_types),
        AlignedSamples.to_checkpoint,
        AlignedSamples.from_checkpoint,
    )


def _run_alignment(
    job: Job, base_templates: list[Template], worker: Worker, finds_types: bool
) -> AlignedSamples:
    """A search sees a bounded sample of the unaligned images. A rare type predominates in a later
    sample, once the common types have claimed their images."""
    samples, settings, templates = job.samples, job.config.discovery, list(base_templates)
    store = ArrayStore(job.pixel_files, samples.positions, 0, torch.device("cpu"))
    result = AlignedSamples(
        templates,
        np.full(len(samples), UNALIGNED.template_index),
        np.tile(UNALIGNED.homography, (len(samples), 1, 1)),
    )
    max_count = MAX_DOCUMENT_BYTES // math.prod(store.shape)

    def list_unaligned() -> np.ndarray:
        return np.flatnonzero((result.template_indices < 0) & store.is_available)

    def search_types(indices: np.ndarray, min_support: int) -> list[np.ndarray]:
        views = list(map(View.from_padded, store.take(torch.from_numpy(indices)).numpy()))
        type_count, shape = settings.max_branches - len(templates), job.architecture.image_shape
        new_templates = find_templates(views, min_support, type_count, shape, pool.map)
        return [template.channels for template in new_templates]

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        if templates:
            _align_indices(result, store, list_unaligned(), pool, worker)
        sample_sizes = [min(size, max_count) for size in _SEARCH_SAMPLE_SIZES if finds_types]
        while sample_sizes and len(indices := list_unaligned()) >= settings.min_support:
            searched = indices[: sample_sizes[0]]
            # A template needs enough members in the sample, and its type in the whole data.
            min_support = max(
                min(settings.min_support, _MIN_SAMPLED_MEMBERS),
                settings.min_support * len(searched) // len(indices),
            )
            worker.emit(Progress("find document types", 0, 1))
            new_channels = worker.group.broadcast_from_rank_zero(
                partial(search_types, searched, min_support)
            )
            worker.emit(Progress("find document types", 1, 1))
            if new_channels:
                templates += map(Template, new_channels)
                _align_indices(result, store, indices, pool, worker)
            else:
                sample_sizes.pop(0)
            if len(searched) == len(indices):
                break
    if not templates:
        raise PolydomainError(
            f"model.head=patch found no document type: no {settings.min_support:,} images "
            f"(discovery.min_support) share a layout and belong to at least {MIN_HOLDER_COUNT} "
            "holders. Add more documents, or set model.head=pooled."
        )
    return result


def _align_indices(
    result: AlignedSamples,
    store: ArrayStore,
    indices: np.ndarray,
    pool: ThreadPoolExecutor,
    worker: Worker,
) -> None:
    """Fill in the rows of `result` at `indices`. Each rank aligns a part of them."""
    aligner, group = Aligner(result.templates), worker.group
    local_indices = torch.from_numpy(indices[group.get_local_slice(len(indices))])
    rows = np.empty((len(local_indices), 10))

    def find_alignment(index: torch.Tensor) -> Alignment:
        return aligner.find_alignment(store.take(index[None])[0].numpy())

    for start in range(0, len(rows), _CHUNK_SIZE):
        worker.emit(Progress("align", start, len(rows)))
        alignments = pool.map(find_alignment, local_indices[start : start + _CHUNK_SIZE])
        for row, alignment in enumerate(alignments, start):
            rows[row] = alignment.template_index, *alignment.homography.flat
    worker.emit(Progress("align", len(rows), len(rows)))
    local_rows = torch.from_numpy(rows).to(worker.hardware.device)
    rows = group.all_gather(local_rows, len(indices)).cpu().numpy()
    result.template_indices[indices] = rows[:, 0]
    result.homographies[indices] = rows[:, 1:].reshape(-1, 3, 3)
