"""The planning rules that determine a job's samples and work directory.

Checkpoints index samples by row, so a job resumes only under the rules of the format that
started it. `migrations` has those of earlier formats.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from polydomain.config.loading import flatten_config, list_keys_affecting
from polydomain.config.schema import Config
from polydomain.config.stages import Affects
from polydomain.data.diagnostics import IngestedCatalog
from polydomain.data.images import DECODER_VERSION
from polydomain.data.sample_building import build_sample_table
from polydomain.data.sample_merging import merge_samples
from polydomain.data.sample_table import SampleTable
from polydomain.stored_names import FORMAT_VERSION

_WORK_NAME_PREFIX = f"v{FORMAT_VERSION}-"


@dataclass(frozen=True)
class FormatRules:
    decoder_version: int
    has_foundation_default: bool
    """`model.backbone=auto` selects a foundation backbone for photos."""
    has_linear_heads: bool
    """Frozen pretrained features get a linear probe."""
    has_patch_head: bool
    """`model.head=auto` may select it."""
    freezes_on_gpu: bool
    """`model.finetune=auto` freezes pretrained weights on a GPU too."""
    splits_timm_models: bool
    """Stages are traced, and the image size is a whole number of patches."""
    merges_class_spellings: bool
    scales_max_size: bool
    """The default M accounts for `discovery.max_points`."""
    shares_samples_in_search: bool
    """All architectures of a search have the same samples, order and holdout."""
    build_samples: Callable[[Sequence[IngestedCatalog], Sequence[str], float], SampleTable]
    """From the data, the classes and the holdout fraction."""
    merge_samples: Callable[[SampleTable, SampleTable], SampleTable]
    """From the base model's samples and an update's."""
    fingerprint_samples: Callable[[SampleTable], str]
    name_work_directory: Callable[[Config, Mapping[str, Any], Sequence[Any]], str]
    """From the config, the architecture's fields, and everything else that determines the model."""


def hash_json(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def _name_work_directory(
    config: Config, architecture: Mapping[str, Any], identity: Sequence[Any]
) -> str:
    """Values at their defaults are left out, so that a key added later changes no name."""
    defaults, ignored_keys = flatten_config(Config()), list_keys_affecting(Affects.ENVIRONMENT)
    values = {
        key: value
        for key, value in flatten_config(config).items()
        if key not in ignored_keys and value != defaults[key]
    }
    return _WORK_NAME_PREFIX + hash_json([values, architecture, *identity])


CURRENT_RULES = FormatRules(
    decoder_version=DECODER_VERSION,
    has_foundation_default=True,
    has_linear_heads=True,
    has_patch_head=True,
    freezes_on_gpu=True,
    splits_timm_models=True,
    merges_class_spellings=True,
    scales_max_size=True,
    shares_samples_in_search=True,
    build_samples=build_sample_table,
    merge_samples=merge_samples,
    fingerprint_samples=SampleTable.compute_fingerprint,
    name_work_directory=_name_work_directory,
)
