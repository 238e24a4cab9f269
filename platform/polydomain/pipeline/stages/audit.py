"""Predict the audit images. Their labels never reach a worker."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from polydomain.data.sample_table import ABSENT
from polydomain.inference.predictor import EncodedBatch, Predictor
from polydomain.models.manifest import Manifest
from polydomain.models.stored_state import StoredFields
from polydomain.pipeline.feature_cache import CachedOutputs, compute_cached_outputs
from polydomain.pipeline.job import Job
from polydomain.pipeline.stages.calibrate import TrainingResult
from polydomain.stored_names import CheckpointName, Key, TensorGroup
from polydomain.training.checkpoint import Checkpoint, CheckpointManager, to_arrays, to_tensors
from polydomain.training.worker import Worker

_CACHED_BATCH_SIZE = 256


@dataclass(frozen=True)
class AuditPredictions(StoredFields):
    """One row per row of the audit shards."""

    STORED_NAMES = {
        "adapted": "adapted",
        "source_only": "source_only",
        "domain_ids": "domains",
        "is_unknown_adapted": "unknown_adapted",
        "is_unknown_source_only": "unknown_source_only",
        "previous": "previous",
    }

    adapted: np.ndarray
    source_only: np.ndarray
    domain_ids: np.ndarray
    is_unknown_adapted: np.ndarray
    is_unknown_source_only: np.ndarray
    previous: np.ndarray
    """The base model's probabilities in an update that trains a branch, and else `adapted`."""

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> Self:
        """A trial of a release without unknown-class detection has flagged no image."""
        no_flags = np.zeros(len(values[cls.STORED_NAMES["domain_ids"]]), bool)
        values = {cls.STORED_NAMES["previous"]: values[cls.STORED_NAMES["adapted"]], **values}
        return super().from_stored(
            {name: values.get(name, no_flags) for name in cls.STORED_NAMES.values()}
        )


@torch.no_grad()
def predict_audit(job: Job, result: TrainingResult, worker: Worker) -> AuditPredictions | None:
    """Return the predictions on rank 0, and None on other ranks."""
    shards, predictor, network = job.audit_shards, result.predictor, result.model.network
    if not shards:
        return None
    if job.architecture.frozen:
        is_readable = np.concatenate([shard.pixel_hashes for shard in shards]) != b""
        positions = np.where(is_readable, np.arange(len(is_readable)), ABSENT)
        outputs = compute_cached_outputs(network, shards, positions, worker, with_features=True)
        batches = _read_batches(outputs, predictor)
    else:
        pixels = (
            batch for shard in shards for _, batch in predictor.split_batches(shard.load_pixels())
        )
        batches = map(predictor.encode, pixels)
    if not worker.group.is_rank_zero:
        return None

    results, offset = [], 0
    for features, points, pixel_statistics in batches:
        names = job.audit_domains[offset : (offset := offset + len(features))]
        domain_ids = predictor.route(points, pixel_statistics, predictor.get_given_ids(names))
        adapted, is_unknown_adapted = predictor.classify(features, domain_ids)
        source_only, is_unknown_source_only = predictor.classify(
            features, predictor.map_to_general(domain_ids)
        )
        previous = adapted
        if baseline := result.baseline:
            previous_ids = baseline.route(points, pixel_statistics, baseline.get_given_ids(names))
            previous = baseline.classify(features, previous_ids).probabilities
        results.append(
            (adapted, source_only, domain_ids, is_unknown_adapted, is_unknown_source_only, previous)
        )
    return AuditPredictions(*(torch.cat(part).cpu().numpy() for part in zip(*results, strict=True)))


def save_audit_predictions(
    directory: str, manifest: Manifest, predictions: AuditPredictions
) -> None:
    """A trial passes them to the driver in a file, since they are too large for its result."""
    groups = {TensorGroup.AUDIT_PREDICTIONS: to_tensors(predictions.to_stored())}
    checkpoint = Checkpoint.from_groups(groups, {Key.MANIFEST: manifest.model_dump(mode="json")})
    CheckpointManager(directory).save(CheckpointName.AUDIT, checkpoint)


def load_audit_predictions(directory: str) -> tuple[Manifest, AuditPredictions]:
    checkpoint = CheckpointManager(directory).load(CheckpointName.AUDIT)
    assert checkpoint is not None
    arrays = to_arrays(checkpoint[TensorGroup.AUDIT_PREDICTIONS])
    return Manifest(**checkpoint.metadata[Key.MANIFEST]), AuditPredictions.from_stored(arrays)


def _read_batches(outputs: CachedOutputs, predictor: Predictor) -> Iterator[EncodedBatch]:
    features, embeddings = outputs.open_store(Key.FEATURES), outputs.open_store(Key.EMBEDDINGS)
    statistics = outputs.open_store(Key.PIXEL_STATISTICS) if predictor.novelty_detector else None
    for indices in torch.arange(len(outputs.positions)).split(_CACHED_BATCH_SIZE):
        points = predictor.projection(embeddings.take(indices).to(predictor.hardware.device))
        batch_statistics = statistics.take(indices) if statistics else None
        yield EncodedBatch(features.take(indices).float(), points, batch_statistics)
