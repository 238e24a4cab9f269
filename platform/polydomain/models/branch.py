"""The layers that each domain has its own copy of."""

import torch
from torch import Tensor, nn

_NEW_CLASS_MARGIN = 12


class Branch(nn.Module):
    STORED_NAMES = {
        "stages": "stages",
        "neck": "neck",
        "classifier": "classifier",
        "temperature": "temperature",
    }
    temperature: Tensor

    def __init__(
        self, stages: list[nn.Module], neck: nn.Module, feature_dim: int, class_count: int
    ) -> None:
        super().__init__()
        self.stages = nn.Sequential(*stages)
        self.neck = neck
        self.classifier = nn.Linear(feature_dim, class_count)
        self.register_buffer("temperature", torch.ones(()))

    def encode(self, inputs: Tensor) -> Tensor:
        return self.neck(self.stages(inputs))

    def classify(self, features: Tensor) -> Tensor:
        # bf16 logits would tie, and round a confidence to two digits.
        with torch.autocast(features.device.type, enabled=False):
            return self.classifier(features.float())

    @torch.no_grad()
    def extend_classes(self, class_count: int) -> None:
        """Append classes that have a negligible probability until they are trained."""
        weight, bias = self.classifier.weight, self.classifier.bias
        added_count = class_count - len(bias)
        added_bias = bias.mean() - _NEW_CLASS_MARGIN * self.temperature
        weight.data = torch.cat([weight, weight.mean(0).expand(added_count, -1)])
        bias.data = torch.cat([bias, added_bias.expand(added_count)])
        self.classifier.out_features = class_count

    def to_probabilities(self, logits: Tensor) -> Tensor:
        return (logits / self.temperature).softmax(1)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.classify(self.encode(inputs))
