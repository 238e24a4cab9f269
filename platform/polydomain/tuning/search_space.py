"""The search space, and the job that a point in it specifies."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from polydomain.config.loading import (
    flatten_config,
    list_keys_affecting,
    load_config,
    select_values,
)
from polydomain.config.resolved import RESOLVED_KEYS, ResolvedConfig
from polydomain.config.schema import Config
from polydomain.config.search_dimension import SearchDimension
from polydomain.config.stages import Affects
from polydomain.errors import PolydomainError
from polydomain.migrations import FORMAT_1_HASHED_KEYS
from polydomain.pipeline.job import Job

type Values = dict[str, Any]
"""Config values by dotted key."""

D, M = "discovery.max_distance", "discovery.max_size"

_SHARED_KEYS = list_keys_affecting(Affects.ENVIRONMENT, Affects.SEARCH, Affects.DOMAIN_SOURCE)
_ARCHITECTURE_KEYS = list_keys_affecting(Affects.ARCHITECTURE)
_DISTANCE_SAMPLE_SIZE = 1000


@dataclass(frozen=True)
class SearchSpace:
    dimensions: dict[str, SearchDimension]
    integer_keys: frozenset[str]
    defaults: Values
    """The config's own values, which trial 0 takes."""


def validate_dimensions(config: Config) -> dict[str, SearchDimension]:
    """Return `tune.search`, with its choices converted to each key's type."""
    dimensions = {}
    for key, dimension in config.tune.search.items():
        raw_values = dimension.choices or (dimension.low, dimension.high)
        values = [_convert_value(config, key, value) for value in raw_values]
        if key in _SHARED_KEYS:
            raise PolydomainError(f"tune.search cannot change {key}: all trials must share it.")
        if dimension.choices:
            dimension = SearchDimension(choices=list(dict.fromkeys(values)))
        elif key in _ARCHITECTURE_KEYS or type(values[0]) not in (int, float):
            raise PolydomainError(f"tune.search: give {key} as choices, not as a range.")
        dimensions[key] = dimension
    if not dimensions and config.discovery.mode != "auto":
        raise PolydomainError(
            f"With discovery.mode={config.discovery.mode}, D and M decide nothing. "
            "Name the keys to search in tune.search."
        )
    return dimensions


def build_space(config: Config, default_ranges: Mapping[str, SearchDimension]) -> SearchSpace:
    dimensions = dict(default_ranges) if config.discovery.mode == "auto" else {}
    dimensions |= validate_dimensions(config)
    integer_keys = frozenset(
        key
        for key, dimension in dimensions.items()
        if not dimension.choices and isinstance(_convert_value(config, key, dimension.low), int)
    )
    values = flatten_config(config)
    return SearchSpace(dimensions, integer_keys, {key: values[key] for key in dimensions})


def compute_default_ranges(points: Tensor, config: ResolvedConfig) -> dict[str, SearchDimension]:
    """D spans the pairwise distances. M runs from 1% of the stored points to all of them."""
    quantiles = torch.pdist(points[:_DISTANCE_SAMPLE_SIZE]).quantile(torch.tensor([0.05, 0.95]))
    low_distance, high_distance = (round(value, 2) for value in quantiles.nan_to_num().tolist())
    distance, size = config.discovery.max_distance, config.discovery.max_size
    low_distance = min(max(low_distance, 0.01), distance)
    point_count = min(len(points), config.discovery.max_points)
    low_size = min(max(8, point_count // 100), size)
    return {
        D: SearchDimension(low=low_distance, high=max(high_distance, distance, 2 * low_distance)),
        M: SearchDimension(low=low_size, high=max(point_count, size, 2 * low_size), log=True),
    }


def plan_variants(dimensions: Mapping[str, SearchDimension]) -> list[Values]:
    """Return every combination of the searched keys that affect the architecture."""
    keys = [key for key in dimensions if key in _ARCHITECTURE_KEYS]
    combinations = itertools.product(*(dimensions[key].choices or () for key in keys))
    return [dict(zip(keys, values, strict=True)) for values in combinations if keys]


def get_variant_name(values: Values) -> str:
    return json.dumps({key: values[key] for key in sorted(values) if key in _ARCHITECTURE_KEYS})


def apply_values(job: Job, values: Values) -> Job:
    """`job` was planned for the variant of `values`, which has already resolved any `auto`."""
    overrides = {k: v for k, v in values.items() if v != "auto" or k not in RESOLVED_KEYS}
    config = load_config(job.config.model_dump(), overrides)
    return replace(job, config=ResolvedConfig.from_config(config))


def get_pretraining_values(config: Config) -> Values:
    return select_hashed_values(config, Affects.ARCHITECTURE, Affects.PRETRAINING)


def select_hashed_values(config: Config, *stages: Affects) -> Values:
    """Omit newer keys that have their defaults, so that a search that an earlier release started
    finds its checkpoints and partitions."""
    defaults = flatten_config(Config())
    return {
        key: value
        for key, value in select_values(config, *stages).items()
        if key in FORMAT_1_HASHED_KEYS or value != defaults[key]
    }


def _convert_value(config: Config, key: str, value: object) -> Any:
    try:
        values = flatten_config(load_config(config, {key: value}))
    except PolydomainError as error:
        raise PolydomainError(f"tune.search: {error}") from None
    if isinstance(values.get(key), dict | list | None):
        raise PolydomainError(f"tune.search: {key} cannot be searched with {value!r}.")
    return values[key]
