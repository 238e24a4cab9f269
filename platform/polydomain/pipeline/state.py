"""A model's `state/`: what an update needs to know about its samples. It holds no pixels or
names."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
from safetensors.torch import save
from torch import Tensor

from polydomain import storage
from polydomain.data.cache import get_local_copy
from polydomain.data.sample_table import ABSENT, SampleTable
from polydomain.errors import PolydomainError
from polydomain.models.hardware import Hardware
from polydomain.models.manifest import Domain
from polydomain.models.model import Model
from polydomain.models.network import Network
from polydomain.models.novelty import NoveltyDetector
from polydomain.models.router import Projection, Router
from polydomain.models.serialization import STATE, load_model
from polydomain.models.unknown_classes import UnknownClassDetector
from polydomain.stored_names import Key, TensorGroup
from polydomain.training.array_store import ArrayFile, map_tensor
from polydomain.training.batch_loader import BatchLoader
from polydomain.training.checkpoint import (
    Checkpoint,
    read_checkpoint,
    to_arrays,
    to_tensors,
    write_checkpoint,
)

_SAMPLES_FILE = "images.safetensors"
_ROWS_PER_FEATURE_FILE = 16_384


@dataclass(frozen=True)
class BaseModelState:
    """What a job inherits. The default is empty, for a job that starts from nothing."""

    network: Network | None = None
    projection: Projection | None = None
    router: Router | None = None
    novelty_detector: NoveltyDetector | None = None
    unknown_class_detector: UnknownClassDetector | None = None
    domains: list[Domain] = field(default_factory=list)
    holdout_failure: str | None = None
    points: Tensor | None = None
    pixel_statistics: Tensor | None = None
    stream_state: dict[str, np.ndarray] = field(default_factory=dict)
    feature_files: list[ArrayFile] = field(default_factory=list)
    """A frozen trunk's outputs. Empty if the model trains on pixels."""

    @property
    def is_empty(self) -> bool:
        return self.network is None

    @classmethod
    def from_model(cls, model: Model, hardware: Hardware) -> Self:
        """Return the parts that need no `state/`."""
        return cls(
            network=model.network.to(hardware.device).requires_grad_(False),
            projection=model.projection,
            router=model.router,
            novelty_detector=model.novelty_detector,
            unknown_class_detector=model.unknown_class_detector,
            domains=model.manifest.domains,
            holdout_failure=model.manifest.holdout_failure,
        )


@dataclass(frozen=True)
class SampleState:
    """What the pipeline has computed about the samples."""

    is_pending: np.ndarray
    points: Tensor
    pixel_statistics: Tensor | None
    stream_state: dict[str, np.ndarray]


def save_state(
    model_directory: str, samples: SampleTable, state: SampleState, loader: BatchLoader
) -> None:
    # A feature map is as large as its image, which could be reconstructed from it.
    has_feature_vectors = loader.trunk is None and len(loader.store.shape) == 1
    chunks = loader.sample_indices.split(_ROWS_PER_FEATURE_FILE) if has_feature_vectors else ()
    file_sizes = []
    for index, indices in enumerate(chunks):
        content = save({Key.FEATURES: loader.store.take(indices)})
        storage.write_bytes(_get_features_location(model_directory, index), content)
        file_sizes.append(len(content))
    given_names, given_codes = samples.encode_given_domains()
    columns = to_tensors(
        {
            Key.PIXEL_HASHES: _view_as_bytes(samples.pixel_hashes),
            Key.SAMPLE_IDS: _view_as_bytes(samples.sample_ids),
            Key.GROUP_IDS: samples.group_ids,
            Key.LABELS: samples.labels,
            Key.ROLES: samples.roles,
            Key.TARGET_LABELS: samples.target_labels,
            Key.PURPOSES: samples.purposes,
            Key.GIVEN_DOMAINS: given_codes,
            Key.IS_PENDING: state.is_pending,
        }
    )
    columns[Key.POINTS] = state.points
    if state.pixel_statistics is not None:
        columns[Key.PIXEL_STATISTICS] = state.pixel_statistics
    groups = {TensorGroup.SAMPLES: columns, TensorGroup.STREAM: to_tensors(state.stream_state)}
    metadata = {
        Key.GIVEN_DOMAIN_NAMES: given_names,
        Key.FEATURE_ROW_COUNTS: [len(indices) for indices in chunks],
        Key.FEATURE_FILE_SIZES: file_sizes,
    }
    location = storage.join(model_directory, STATE, _SAMPLES_FILE)
    write_checkpoint(location, Checkpoint.from_groups(groups, metadata))


def load_base_samples(model_directory: str) -> tuple[SampleTable, bool]:
    """Return a model's samples, and whether it stores their features."""
    state = _read_state(model_directory)
    for index, size in enumerate(state.metadata[Key.FEATURE_FILE_SIZES]):
        location = _get_features_location(model_directory, index)
        if (info := storage.get_file_info(location)) is None or info.size != size:
            raise PolydomainError(f"{location} is missing or damaged.")
    columns = to_arrays(state[TensorGroup.SAMPLES])
    sample_count, given_names = len(columns[Key.LABELS]), state.metadata[Key.GIVEN_DOMAIN_NAMES]
    samples = SampleTable.from_columns(
        sample_id=_view_as_hashes(columns[Key.SAMPLE_IDS]),
        group_id=columns[Key.GROUP_IDS],
        pixel_hash=_view_as_hashes(columns[Key.PIXEL_HASHES]),
        image_id=np.full(sample_count, "", object),
        position=np.full(sample_count, ABSENT),
        base_index=np.arange(sample_count),
        label=columns[Key.LABELS],
        role=columns[Key.ROLES],
        given_domain=np.array(given_names, object)[columns[Key.GIVEN_DOMAINS]],
        is_pending=columns[Key.IS_PENDING],
    )
    if Key.PURPOSES in columns:
        samples = samples.with_columns(
            target_label=columns[Key.TARGET_LABELS], purpose=columns[Key.PURPOSES]
        )
    return samples, bool(state.metadata[Key.FEATURE_ROW_COUNTS])


def load_base_model(model_directory: str | None, hardware: Hardware) -> BaseModelState:
    if model_directory is None:
        return BaseModelState()
    state, model = _read_state(model_directory), load_model(model_directory)
    feature_files: list[ArrayFile] = []
    for index, row_count in enumerate(state.metadata[Key.FEATURE_ROW_COUNTS]):
        path = get_local_copy(_get_features_location(model_directory, index))
        feature_files.append((partial(map_tensor, path, Key.FEATURES), row_count))
    columns = state[TensorGroup.SAMPLES]
    return replace(
        BaseModelState.from_model(model, hardware),
        points=columns[Key.POINTS],
        pixel_statistics=columns.get(Key.PIXEL_STATISTICS),
        stream_state=to_arrays(state[TensorGroup.STREAM]),
        feature_files=feature_files,
    )


def _read_state(model_directory: str) -> Checkpoint:
    location = storage.join(model_directory, STATE, _SAMPLES_FILE)
    if not storage.get_file_info(location):
        raise PolydomainError(
            f"{model_directory} has no {STATE}/ directory, which an update needs."
        )
    return read_checkpoint(location)


def _get_features_location(model_directory: str, index: int) -> str:
    return storage.join(model_directory, STATE, f"features-{index:05}.safetensors")


def _view_as_bytes(hashes: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(hashes).view(np.uint8).reshape(len(hashes), -1)


def _view_as_hashes(rows: np.ndarray) -> np.ndarray:
    return rows.view(f"S{rows.shape[1]}")[:, 0]
