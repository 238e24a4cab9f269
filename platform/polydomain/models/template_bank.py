"""The templates of a patch model's document types. A template's index is its domain's id."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from polydomain.documents.template import Template


class TemplateBank(nn.Module):
    def store(self, templates: Sequence["Template"]) -> None:
        for index, template in enumerate(templates):
            self.register_buffer(str(index), torch.from_numpy(template.channels))

    def list_templates(self) -> list["Template"]:
        from polydomain.documents.template import Template  # Other models need no OpenCV.

        return [Template(self.get_buffer(str(i)).cpu().numpy()) for i in range(len(self._buffers))]

    def _load_from_state_dict(
        self, tensors: dict[str, Tensor], prefix: str, *arguments: Any
    ) -> None:
        for key in tensors:
            if key.startswith(prefix):
                self.register_buffer(key.removeprefix(prefix), torch.empty_like(tensors[key]))
        super()._load_from_state_dict(tensors, prefix, *arguments)
