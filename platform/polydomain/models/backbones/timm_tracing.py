"""Split a timm model of any family into stages, through timm's generic feature interface.

One traced call of `forward_features` shows which modules form a chain, in which each reads only
the output of the one before. `feature_info` gives the stage boundaries within that chain, and
`forward_head` ends the last stage.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

_CONTAINER_TYPES = (nn.Sequential, nn.ModuleList)


@dataclass(frozen=True)
class _Call:
    name: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


@torch.no_grad()
def trace_stages(model: Any, image_shape: tuple[int, int]) -> list[list[nn.Module]] | None:
    """Return the layers of a stem and four stages, or None if they do not reproduce `model`."""
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(3, 3, *image_shape, generator=generator)
    try:
        expected = model.eval()(images[1:])
        stages = _split_model(model, images[:1])
        actual = nn.Sequential(*(layer for stage in stages for layer in stage))(images[1:])
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError, AssertionError):
        return None
    # Other images, in another batch size, expose any argument that is not really a constant.
    is_equal = actual.shape == expected.shape and torch.allclose(
        actual, expected, atol=1e-5, equal_nan=True
    )
    return stages if is_equal else None


def _split_model(model: Any, images: Tensor) -> list[list[nn.Module]]:
    features, calls = _record_calls(model, model.forward_features, images)
    _, head_calls = _record_calls(model, model.forward_head, features)
    chain: list[_Call] = []
    for call in reversed(calls):
        if call.args and call.output is (chain[0].args[0] if chain else features):
            chain.insert(0, call)
    head_names = {call.name.partition(".")[0] for call in head_calls}

    layers = [_BoundLayer(call) if call.args[1:] or call.kwargs else call.module for call in chain]
    boundaries = [0, *_find_boundaries(model, chain), len(chain)]
    stages = [layers[start:stop] for start, stop in pairwise(boundaries)]
    if chain[0].args[0] is not images:
        stages[0].insert(0, _Stem(model, [call.name for call in chain], head_names))
    stages[-1].append(_Head(model, head_names))
    if getattr(model, "output_fmt", None) == "NHWC":  # Style statistics expect NCHW.
        for stage, next_stage in pairwise(stages):
            stage.append(_MoveChannels(3, 1))
            next_stage.insert(0, _MoveChannels(1, 3))
    return stages


def _list_units(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the model's children, with each container replaced by its own children."""
    for name, child in model.named_children():
        if isinstance(child, _CONTAINER_TYPES):
            yield from ((f"{name}.{index}", unit) for index, unit in child.named_children())
        else:
            yield name, child


def _record_calls(
    model: nn.Module, forward: Callable[[Tensor], Tensor], inputs: Tensor
) -> tuple[Tensor, list[_Call]]:
    calls: list[_Call] = []
    names = {unit: name for name, unit in _list_units(model)}

    def record(unit: nn.Module, *arguments_and_output: Any) -> None:
        calls.append(_Call(names[unit], unit, *arguments_and_output))

    with ExitStack() as hooks:
        for unit in names:
            hooks.enter_context(unit.register_forward_hook(record, with_kwargs=True))
        return forward(inputs), calls


def _find_boundaries(model: Any, chain: list[_Call]) -> list[int]:
    """Return the indices in `chain` at which the four stages after the stem begin."""
    feature_info = list(getattr(model, "feature_info", ()))
    ends = sorted(
        {
            index + 1
            for feature in feature_info
            for index in _find_last_call(chain, feature["module"])
        }
    )
    if len({feature["reduction"] for feature in feature_info}) > 1 and len(ends) >= 4:
        if len(ends) > 4:
            return ends[-5:-1]
        parents = [call.name.partition(".")[0] for call in chain]
        return [parents.index(parents[ends[0] - 1]), *ends[:3]]
    # At a constant resolution, style shows in the first half of the blocks.
    blocks = [index for index, call in enumerate(chain) if "." in call.name]
    step = max(1, len(blocks) // 6)
    return [blocks[index * step] for index in range(4)]


def _find_last_call(chain: list[_Call], module_name: str) -> list[int]:
    """Return the index of the last call that is in, or contains, the named module, if any."""
    return [
        index
        for index, call in enumerate(chain)
        if f"{call.name}.".startswith(f"{module_name}.") or module_name.startswith(f"{call.name}.")
    ][-1:]


def _copy_shell(module: nn.Module) -> Any:
    """Copy `module` so that its children can be replaced. The children themselves are shared."""
    shell = copy.copy(module)
    for registry in ("_modules", "_parameters", "_buffers"):
        vars(shell)[registry] = dict(vars(module)[registry])
    return shell


class _StemFinished(Exception):
    """Carries the stem's output out of `forward_features`."""


class _EarlyExit(nn.Module):
    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> None:
        raise _StemFinished(inputs)


class _Stem(nn.Module):
    """Runs `forward_features` up to the chain: code such as adding a class token has no module."""

    def __init__(self, model: nn.Module, chain_names: list[str], head_names: set[str]) -> None:
        super().__init__()
        self.model = _copy_shell(model)
        for name, child in model.named_children():
            if name in head_names:
                setattr(self.model, name, None)
            elif isinstance(child, _CONTAINER_TYPES):
                setattr(self.model, name, _copy_shell(child))
        for name in chain_names:
            self.model.set_submodule(name, _EarlyExit())

    def forward(self, images: Tensor) -> Tensor:
        try:
            self.model.forward_features(images)
        except _StemFinished as finished:
            return finished.args[0]
        raise ValueError("forward_features did not reach the first traced module")


class _Head(nn.Module):
    def __init__(self, model: nn.Module, head_names: set[str]) -> None:
        super().__init__()
        self.model = _copy_shell(model)
        for name in [*self.model._modules, *self.model._parameters, *self.model._buffers]:
            if name not in head_names:
                setattr(self.model, name, None)

    def forward(self, features: Tensor) -> Tensor:
        return self.model.forward_head(features)


class _BoundLayer(nn.Module):
    """A module with the further arguments of its traced call, such as a rotary embedding. They
    depend only on the image size."""

    def __init__(self, call: _Call) -> None:
        super().__init__()
        self.module, self._positional_count = call.module, len(call.args) - 1
        self._keywords = list(call.kwargs)
        for index, value in enumerate([*call.args[1:], *call.kwargs.values()]):
            if isinstance(value, Tensor):
                # Persistent, since it may derive from weights that are loaded after tracing.
                self.register_buffer(f"argument_{index}", value.detach().clone())
            else:
                setattr(self, f"argument_{index}", value)

    def forward(self, inputs: Tensor) -> Tensor:
        count = self._positional_count
        values = [getattr(self, f"argument_{i}") for i in range(count + len(self._keywords))]
        keywords = dict(zip(self._keywords, values[count:], strict=True))
        return self.module(inputs, *values[:count], **keywords)


class _MoveChannels(nn.Module):
    def __init__(self, source_axis: int, destination_axis: int) -> None:
        super().__init__()
        self.axes = (source_axis, destination_axis)

    def forward(self, maps: Tensor) -> Tensor:
        return maps.movedim(*self.axes)
