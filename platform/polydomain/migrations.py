"""Everything that knows format 1: its models, state, checkpoints and work directories.

Files are converted as they are read, and never rewritten. The names here are literals, since they
must not follow later changes.
"""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor

from polydomain import storage
from polydomain.config.format_rules import FormatRules, hash_json
from polydomain.config.loading import flatten_config
from polydomain.config.schema import Config
from polydomain.data.diagnostics import IngestedCatalog
from polydomain.data.holdout import assign_holdout, list_group_ties
from polydomain.data.sample_building import list_samples
from polydomain.data.sample_merging import append_new_samples
from polydomain.data.sample_table import NO_GROUP, UNLABELLED, Role, SampleTable

_STATUS_BY_VERDICT_PREFIX = {
    "adapted": "adapted",
    "fell back": "fell_back",
    "trained on": "finetuned",
    "not adapted: it looks like": "no_shift",
    "not adapted: it has fewer": "too_few_images",
    "not adapted: adaptation is turned off": "disabled",
}
_ARCHITECTURE_FIELDS = (
    "backbone",
    "image_size",
    "pretrained",
    "frozen",
    "branch_point",
    "embedding",
)
_CONFIG_NAMES_BY_SECTION = {
    "model": "backbone pretrained image_size finetune branch_point",
    "augment": "strength recolor mirror",
    "pretrain": "steps batch_size learning_rate label_smoothing",
    "adapt": "method steps batch_size learning_rate class_prior checks",
    "discovery": "mode max_distance max_size embedding min_support merge max_branches max_points",
    "decision": "bpcer",
    "tune": "trials objective pareto stop_early search",
}
FORMAT_1_HASHED_KEYS = frozenset(
    f"{section}.{name}"
    for section, names in _CONFIG_NAMES_BY_SECTION.items()
    for name in names.split()
) | {"seed"}
"""The config keys that format 1 hashed into the names of work directories and checkpoints."""


def migrate_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of a `model.json` to the current format."""
    if fields["format_version"] > 1:
        return fields
    size = fields["architecture"]["image_size"]
    return fields | {
        "format_version": 2,
        "architecture": fields["architecture"] | {"traces_stages": False},
        "preprocessor": {"height": size, "width": size, "resize_mode": "squash", "version": 1},
        "domains": [_migrate_domain(dict(domain)) for domain in fields["domains"]],
    }


def migrate_checkpoint(
    version: int, tensors: dict[str, Tensor], metadata: dict[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Convert a checkpoint, or a model's `state/images.safetensors`, to the current format."""
    if version > 1:
        return tensors, metadata
    if "verdict" in metadata:
        metadata["branch_status"] = _parse_verdict(metadata["verdict"])
    if "manifest" in metadata:
        metadata["manifest"] = migrate_manifest(metadata["manifest"])
    if "images.held_out" in tensors:
        tensors = _migrate_samples(dict(tensors))
    return tensors, metadata


def find_legacy_rules(work_directory_names: Collection[str]) -> FormatRules | None:
    """Return format 1's rules if one of the work directories is in that format."""
    has_format_1 = any(re.fullmatch("[0-9a-f]{16}", name) for name in work_directory_names)
    return _FORMAT_1_RULES if has_format_1 else None


def migrate_work_directory(work_directory: str) -> None:
    """Copy each adaptation's round checkpoint into its domain's directory. Format 1 shared one
    between all stages."""
    paths = storage.list_files(work_directory)
    for path in paths:
        directory, _, name = path.rpartition("/")
        if name != "round.safetensors":
            continue
        content = storage.read_bytes(storage.join(work_directory, path))
        metadata = json.loads(load(content)["notes"].numpy().tobytes())
        destination = f"{directory}/{metadata['stage']}/{name}"
        is_adaptation = metadata["format_version"] == 1 and metadata["stage"].startswith("adapt/")
        if is_adaptation and not directory.endswith(metadata["stage"]) and destination not in paths:
            storage.write_bytes(storage.join(work_directory, destination), content)


def _migrate_samples(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Format 1 had hexadecimal pixel hashes, and neither sample ids, groups nor roles."""
    labels, is_holdout = tensors["images.labels"], tensors.pop("images.held_out")
    roles = torch.where(is_holdout, Role.HOLDOUT, Role.SOURCE)
    digests = bytearray.fromhex(tensors["images.hashes"].numpy().tobytes().decode())
    hashes = torch.frombuffer(digests, dtype=torch.uint8).view(len(labels), -1)
    return tensors | {
        "images.hashes": hashes,
        "images.sample_ids": hashes,
        "images.group_ids": torch.full_like(labels, NO_GROUP),
        "images.roles": roles.masked_fill(labels == UNLABELLED, Role.TARGET),
    }


def _migrate_domain(domain: dict[str, Any]) -> dict[str, Any]:
    message, _, fallback_message = domain.pop("verdict").partition("; then ")
    return domain | {
        "branch_status": _parse_verdict(message),
        "branch_message": message,
        "fallback_message": fallback_message or None,
    }


def _parse_verdict(verdict: str) -> str:
    matches = (s for prefix, s in _STATUS_BY_VERDICT_PREFIX.items() if verdict.startswith(prefix))
    return next(matches, "pretrained")


def _build_samples(
    parts: Sequence[IngestedCatalog], classes: Sequence[str], holdout_fraction: float
) -> SampleTable:
    """Format 1 sorted by pixel hash, kept exact copies, and did not tie near-duplicates."""
    samples = list_samples(parts, classes)
    samples = samples.take(np.lexsort((samples.labels, samples.pixel_hashes)))
    return assign_holdout(samples, list_group_ties(samples), holdout_fraction)


def _fingerprint_samples(samples: SampleTable) -> str:
    names, codes = samples.encode_given_domains()
    digest = hashlib.sha256(samples.pixel_hashes.tobytes().hex().encode())
    for column in (samples.labels, samples.is_holdout, np.array(names, str)[codes]):
        digest.update(column.tobytes())
    return digest.hexdigest()[:16]


def _name_work_directory(
    config: Config, architecture: Mapping[str, Any], identity: Sequence[Any]
) -> str:
    values = {k: v for k, v in flatten_config(config).items() if k in FORMAT_1_HASHED_KEYS}
    return hash_json(
        [values, {name: architecture[name] for name in _ARCHITECTURE_FIELDS}, *identity]
    )


_FORMAT_1_RULES = FormatRules(
    decoder_version=1,
    has_foundation_default=False,
    has_linear_heads=False,
    has_patch_head=False,
    freezes_on_gpu=False,
    splits_timm_models=False,
    merges_class_spellings=False,
    scales_max_size=False,
    shares_samples_in_search=False,
    build_samples=_build_samples,
    merge_samples=append_new_samples,
    fingerprint_samples=_fingerprint_samples,
    name_work_directory=_name_work_directory,
)
