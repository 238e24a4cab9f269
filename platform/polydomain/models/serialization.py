"""Write and read a model directory."""

import hashlib
import json
from collections.abc import Iterator, Mapping

import torch
from safetensors.torch import load
from torch import Tensor

from polydomain import storage
from polydomain.errors import PolydomainError
from polydomain.migrations import migrate_manifest
from polydomain.models.manifest import GENERAL, Manifest
from polydomain.models.model import Model
from polydomain.models.network import Network
from polydomain.models.novelty import NoveltyDetector
from polydomain.models.router import Projection, Router
from polydomain.models.stored_state import StoredFields, get_stored_state, load_stored_state
from polydomain.models.tensor_files import encode_tensors
from polydomain.models.unknown_classes import UnknownClassDetector
from polydomain.stored_names import FORMAT_VERSION, Key, TensorGroup

MANIFEST, WEIGHTS = "model.json", "weights.safetensors"
CONFIG, SUMMARY, STATE = "config.json", "summary.json", "state"


def save_model(model: Model, model_directory: str) -> None:
    parts = {
        TensorGroup.PROJECTION: model.projection,
        TensorGroup.ROUTER: model.router,
        TensorGroup.NOVELTY_DETECTOR: model.novelty_detector,
        TensorGroup.UNKNOWN_CLASS_DETECTOR: model.unknown_class_detector,
    }
    groups = {group: part.to_stored() for group, part in parts.items() if part is not None}
    groups[TensorGroup.NETWORK] = get_stored_state(model.network)
    digest = hashlib.sha256()

    def encode_and_hash() -> Iterator[bytes | memoryview]:
        for part in encode_tensors(flatten_tensor_groups(groups)):
            digest.update(part)
            yield part

    storage.write_parts(storage.join(model_directory, WEIGHTS), encode_and_hash())
    manifest = model.manifest.model_copy(update={"weights_sha256": digest.hexdigest()})
    write_json(storage.join(model_directory, MANIFEST), manifest.model_dump(mode="json"))


def load_model(model_directory: str) -> Model:
    model_directory = storage.make_absolute(model_directory)
    manifest = read_manifest(model_directory)
    location, damaged = (
        storage.join(model_directory, WEIGHTS),
        f"The model {model_directory} is damaged",
    )
    weights = storage.read_bytes(location) if storage.exists(location) else b""
    if hashlib.sha256(weights).hexdigest() != manifest.weights_sha256:
        raise PolydomainError(f"{damaged}: {WEIGHTS} is missing or altered.")
    tensors = load(weights)
    del weights  # `tensors` is a copy, and the network will be another.
    with torch.random.fork_rng(devices=[]):  # Loading leaves the caller's random state alone.
        network = Network(manifest.architecture, len(manifest.classes))
    for name in sorted({domain.branch for domain in manifest.domains} - {GENERAL}):
        network.add_branch(name)
    mismatch_message = f"{damaged}: its weights do not fit {MANIFEST}."
    try:
        load_stored_state(network, select_tensor_group(tensors, TensorGroup.NETWORK))
    except RuntimeError as error:
        raise PolydomainError(mismatch_message) from error
    projection = Projection.from_stored(select_tensor_group(tensors, TensorGroup.PROJECTION))
    router = Router.from_stored(select_tensor_group(tensors, TensorGroup.ROUTER))
    if router.domain_ids.max() >= len(manifest.domains):
        raise PolydomainError(mismatch_message)
    return Model(
        manifest,
        network,
        projection,
        router,
        _load_optional(NoveltyDetector, tensors, TensorGroup.NOVELTY_DETECTOR),
        _load_optional(UnknownClassDetector, tensors, TensorGroup.UNKNOWN_CLASS_DETECTOR),
    )


def read_manifest(model_directory: str) -> Manifest:
    location = storage.join(storage.make_absolute(model_directory), MANIFEST)
    if not storage.exists(location):
        raise PolydomainError(f"{model_directory} is not a polydomain model: it has no {MANIFEST}.")
    content = storage.read_bytes(location)
    try:
        fields = json.loads(content)
        check_version(int(fields[Key.FORMAT_VERSION]), f"The model {model_directory}")
        return Manifest.model_validate(migrate_manifest(fields))
    except PolydomainError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise PolydomainError(
            f"The model {model_directory} is damaged: {MANIFEST} is invalid."
        ) from error


def check_version(version: int, description: str) -> None:
    if version > FORMAT_VERSION:
        raise PolydomainError(
            f"{description} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade polydomain."
        )


def write_json(location: str, content: object) -> None:
    storage.write_bytes(location, json.dumps(content, indent=2).encode() + b"\n")


def flatten_tensor_groups(groups: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Return one mapping, with each group as a key prefix. The tensors are not copied."""
    return {
        f"{group}.{name}": tensor.detach()
        for group, tensors in groups.items()
        for name, tensor in tensors.items()
    }


def select_tensor_group(tensors: Mapping[str, Tensor], group: str) -> dict[str, Tensor]:
    """Return one group of a `flatten_tensor_groups` result."""
    prefix = f"{group}."
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def _load_optional[Part: StoredFields](
    part_type: type[Part], tensors: Mapping[str, Tensor], group: str
) -> Part | None:
    group_tensors = select_tensor_group(tensors, group)
    return part_type.from_stored(group_tensors) if group_tensors else None
