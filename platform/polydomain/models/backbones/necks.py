"""The layers between a backbone's feature vector and a classifier."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from polydomain.models.layers import Center

_ADAPTER_DIM = 64


def build_neck(in_features: int, feature_dim: int) -> nn.Sequential:
    # No BatchNorm: a branch's batch may be tiny, or nearly all of one class.
    normalize = nn.LayerNorm(feature_dim, elementwise_affine=False)
    return nn.Sequential(Center(in_features), nn.Linear(in_features, feature_dim), normalize)


class AdapterNeck(nn.Module):
    """Standardizes features and adds a residual that starts at zero, so that the branch starts as
    a linear probe of the backbone."""

    STORED_NAMES = {"mean": "mean", "scale": "scale", "down": "down", "up": "up"}
    mean: Tensor
    scale: Tensor

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_dim))
        self.register_buffer("scale", torch.ones(()))
        self.down = nn.Linear(feature_dim, _ADAPTER_DIM)
        self.up = nn.Linear(_ADAPTER_DIM, feature_dim, bias=False)
        nn.init.zeros_(self.up.weight)

    def fit_statistics(self, features: Tensor) -> None:
        """Give `features` zero mean and unit variance. One scale for all keeps their angles."""
        self.mean.copy_(features.mean(0))
        variance = (features - self.mean).square().mean()
        self.scale.copy_((variance + 1e-4 * features.square().mean() + 1e-12).rsqrt())

    def standardize(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.scale

    def forward(self, features: Tensor) -> Tensor:
        standardized = self.standardize(features)
        return standardized + self.up(functional.gelu(self.down(standardized)))
