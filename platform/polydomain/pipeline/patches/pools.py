"""Gather the documents that a branch of the patch head trains on."""

import numpy as np
import torch

from polydomain.documents.crops import FORGED, GENUINE, IGNORED, DocumentPool
from polydomain.documents.template import MIN_HOLDER_COUNT, Template
from polydomain.pipeline.job import Job
from polydomain.pipeline.patches.align import MAX_DOCUMENT_BYTES
from polydomain.training.array_store import ArrayStore

MIN_POOL_SIZE, _MAX_POOL_SIZE = MIN_HOLDER_COUNT // 2, 1024


def gather_pool(
    job: Job,
    store: ArrayStore,
    template: Template,
    mask: np.ndarray,
    has_train_label: np.ndarray,
    pool_count: int = 1,
) -> DocumentPool:
    """Return a bounded sample of `mask`, with train labels first. `pool_count` pools share the
    memory limit."""
    samples, (width, height) = job.samples, template.view.size
    max_count = min(_MAX_POOL_SIZE, MAX_DOCUMENT_BYTES // (3 * width * height)) // pool_count
    indices = np.flatnonzero(mask)
    indices = indices[np.argsort(~has_train_label[indices], kind="stable")][:max_count]
    documents = np.empty((len(indices), height, width, 3), np.uint8)
    for document, index in zip(documents, torch.from_numpy(indices), strict=True):
        document[:] = store.take(index[None])[0, :height, :width].cpu().numpy()
    class_indices = np.where(has_train_label, samples.target_labels, samples.labels)[indices]
    labels = np.where(class_indices == get_positive_index(job), FORGED, GENUINE)
    return DocumentPool(template, documents, np.where(class_indices < 0, IGNORED, labels))


def get_positive_index(job: Job) -> int:
    return job.classes.index(str(job.config.data.positive_class))
