"""What a network needs from any backbone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from polydomain.models.style import compute_stage_styles


@dataclass(frozen=True)
class Backbone:
    stages: list[nn.Module]
    """Maps images in [0, 1] to one feature vector each."""
    neck: nn.Sequential
    """Maps that vector to the classifier's input. Every branch has a copy."""
    feature_dim: int
    is_traced: bool = False
    output_dim: int = 0
    """The length of the stages' feature vector, if the backbone can be pretrained."""
    compute_style: Callable[[Sequence[Tensor]], Tensor] = compute_stage_styles
    """Maps the outputs of the three stages after the stem to the style embedding."""
