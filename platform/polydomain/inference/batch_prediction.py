"""Decode and classify a catalog on all cores, in input order and without the cache."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from polydomain.data.cache import decode_rows
from polydomain.data.catalog_types import Catalog
from polydomain.data.pieces import UnreadableImage
from polydomain.inference.predictor import Predictor

_MAX_THREADS = 32
_MAX_BATCH_BYTES = 16 << 20
"""The limit on the encoded images of one batch."""
_ROWS_PER_CHUNK = 256
_GPU_LOCK = threading.Lock()
"""One batch per thread would not fit in GPU memory."""

type EncodedImages = list[bytes | UnreadableImage]


@dataclass(frozen=True)
class Predictions:
    probabilities: np.ndarray
    domain_ids: np.ndarray
    review_reasons: np.ndarray
    pixel_hashes: np.ndarray
    errors: list[str | None]

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(
            np.concatenate([part.probabilities for part in parts]),
            np.concatenate([part.domain_ids for part in parts]),
            np.concatenate([part.review_reasons for part in parts]),
            np.concatenate([part.pixel_hashes for part in parts]),
            [error for part in parts for error in part.errors],
        )


def predict_encoded(
    predictor: Predictor,
    images: EncodedImages,
    given_domains: Sequence[str | None],
    source_only: bool = False,
) -> Predictions:
    decoded = decode_rows(images, len(images), predictor.manifest.preprocessor)
    with nullcontext() if predictor.hardware.device.type == "cpu" else _GPU_LOCK:
        output = predictor.predict(decoded.pixels, given_domains, source_only=source_only)
    return Predictions(
        output.probabilities.numpy(),
        output.domain_ids.numpy(),
        output.review_reasons.numpy(),
        decoded.hash_pixels(),
        decoded.errors,
    )


def predict_catalog(
    predictor: Predictor, catalog: Catalog, *, source_only: bool = False
) -> Iterator[Predictions]:
    """Each thread decodes and classifies whole batches. With intra-op parallelism instead, every
    layer would wait for whichever thread a decoder has preempted."""
    core_count, offset = torch.get_num_threads(), 0
    thread_count = min(core_count, _MAX_THREADS)
    futures: deque[Future[Predictions]] = deque()
    completed: list[Predictions] = []
    pool = ThreadPoolExecutor(
        thread_count, "classify", torch.set_num_threads, (core_count // thread_count,)
    )
    try:
        for images in _read_batches(catalog, min(_ROWS_PER_CHUNK, predictor.batch_size)):
            domains = catalog.domains[offset : (offset := offset + len(images))]
            futures.append(pool.submit(predict_encoded, predictor, images, domains, source_only))
            if len(futures) > 2 * thread_count:
                completed.append(futures.popleft().result())
            if sum(len(part.errors) for part in completed) >= _ROWS_PER_CHUNK:
                yield Predictions.concatenate(completed)
                completed = []
        yield Predictions.concatenate([*completed, *(future.result() for future in futures)])
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(core_count)


def _read_batches(catalog: Catalog, batch_size: int) -> Iterator[EncodedImages]:
    batch: EncodedImages = []
    byte_count = 0
    for piece in catalog.pieces:
        for image in piece.read():
            if len(batch) == batch_size or byte_count > _MAX_BATCH_BYTES:
                yield batch
                batch, byte_count = [], 0
            batch.append(image)
            byte_count += 0 if isinstance(image, UnreadableImage) else len(image)
    yield batch
