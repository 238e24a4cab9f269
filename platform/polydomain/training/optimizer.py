"""The optimizer, its learning rate schedule and its checkpoint state."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from polydomain.models.lora import is_lora_parameter

PRETRAINED_LR_SCALE = 1 / 30
"""The learning rate of pretrained layers, as a fraction of that of new layers."""
LORA_LR_SCALE = 1 / 3
"""The same for low-rank updates of pretrained layers, which start at zero."""

_WARMUP_FRACTION = 0.1


def create_optimizer(
    parameters: Sequence[Tensor],
    backbone_parameters: Sequence[Tensor],
    learning_rate: float,
    *,
    is_pretrained: bool,
    **options: Any,
) -> torch.optim.Optimizer:
    """`options` go to AdamW."""
    is_lora = any(map(is_lora_parameter, backbone_parameters))
    scale = LORA_LR_SCALE if is_lora else PRETRAINED_LR_SCALE
    backbone_rate = learning_rate * scale if is_pretrained else learning_rate
    groups = [
        {"params": parameters, "lr": learning_rate},
        {"params": backbone_parameters, "lr": backbone_rate},
    ]
    return torch.optim.AdamW(groups, fused=True, **options)


def compute_annealing_factor(step: int, total_steps: int) -> float:
    """A linear warmup, then a cosine decay to 0."""
    progress = (step + 1) / (total_steps + 1)
    if progress < _WARMUP_FRACTION:
        return progress / _WARMUP_FRACTION
    return (1 + math.cos(math.pi * (progress - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION))) / 2


def list_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def get_optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    return {
        f"{index}.{name}": value
        for index, state in optimizer.state_dict()["state"].items()
        for name, value in state.items()
    }


def load_optimizer_state(optimizer: torch.optim.Optimizer, tensors: Mapping[str, Tensor]) -> None:
    parameters = list_parameters(optimizer)
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        index, name = key.split(".")
        # The fused optimizer ignores strides, so a moment needs its parameter's memory layout.
        layout = value if name == "step" else parameters[int(index)]
        state[int(index)][name] = torch.empty_like(layout).copy_(value)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})
