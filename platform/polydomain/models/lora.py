"""Stages that train low-rank updates (LoRA) of linear layers, and share their base weights."""

import copy
import re
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor, nn


class LoraStage(nn.Module):
    """Its only parameters are the updates. It refers to the base weights as plain attributes, so it
    does not train, save, move or copy them: the module that registers them does."""

    STORED_NAMES = {"layers": "layers"}

    def __init__(self, layers: nn.Module, base_parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.layers, self._base_parameters = layers, base_parameters
        for parameter in layers.parameters():
            vars(parameter)["is_lora"] = True

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Share the base weights, unless the same call has already copied their owner."""
        base_parameters = [memo.setdefault(id(p), p) for p in self._base_parameters]
        stage = type(self)(copy.deepcopy(self.layers, memo), base_parameters)
        stage.training = self.training
        return stage


def is_lora_parameter(parameter: Tensor) -> bool:
    return getattr(parameter, "is_lora", False)


def list_linear_layers(module: nn.Module) -> list[str]:
    return [name for name, layer in module.named_modules() if type(layer) is nn.Linear]


def build_lora_stages(base_stages: nn.Sequential, rank: int) -> list[nn.Module]:
    """Return stages that compute what `base_stages` do until they are trained."""
    from peft import LoraConfig, inject_adapter_in_model  # It imports Transformers.

    base_parameters = {id(parameter): parameter for parameter in base_stages.parameters()}
    stages = copy.deepcopy(base_stages, dict(base_parameters))
    pattern = "|".join(map(re.escape, list_linear_layers(stages)))
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=pattern), stages)
    for module in stages.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if id(parameter) in base_parameters:
                delattr(module, name)
                vars(module)[name] = parameter
    return [LoraStage(stage, list(base_parameters.values())) for stage in stages]
