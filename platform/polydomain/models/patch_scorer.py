"""The patch head: a small convolutional network that scores every patch of a document for edits."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from polydomain.data.preprocessor import PADDING_VALUE
from polydomain.documents import PATCH_SIDE
from polydomain.models.branch import Branch

TOP_PATCH_COUNT = 6
"""A document's features are the logits of this many patches, the highest first."""
MIN_LOGIT = -20.0

_WIDTHS = (32, 48, 64)


class PatchScorer(nn.Module):
    """Without a template it reads the whole image. With one it reads the top left corner, where the
    aligned document is, and compares it with the template."""

    STORED_NAMES = {
        "template": "template",
        "position_embedding": "position_embedding",
        "stem": "stem",
        "fine_block": "fine_block",
        "reduction": "reduction",
        "coarse_block": "coarse_block",
        "line_block": "line_block",
        "output": "output",
    }
    template: Tensor
    """The channels of a `documents.Template`, or an empty tensor."""

    def __init__(self) -> None:
        super().__init__()
        first, fine, coarse = _WIDTHS
        self.register_buffer("template", torch.empty(0))
        self.position_embedding = nn.Parameter(torch.empty(0))
        self.stem = nn.Sequential(*_build_block(8, first, 4, 2), *_build_block(first, fine, 4, 2))
        self.fine_block = _build_block(fine, fine, 3)
        self.reduction = _build_block(fine, coarse, 4, 2)
        self.coarse_block = _build_block(coarse, coarse, 3)
        self.line_block = _build_block(coarse, coarse, (1, 3), dilation=(1, 2))
        self.output = nn.Conv2d(coarse, 1, 1)
        # Setting a template then changes no score until the branch has trained with it.
        nn.init.zeros_(self.stem.get_parameter("0.weight")[:, 3:])
        nn.init.constant_(self.output.get_parameter("bias"), -2)
        self.register_load_state_dict_pre_hook(_resize_to_stored_template)

    def set_template(self, channels: np.ndarray | Tensor) -> None:
        device = self.output.weight.device
        self.template = torch.as_tensor(channels).to(device, copy=True)
        grid_shape = [side // PATCH_SIDE for side in self.template.shape[:2]]
        embedding = torch.zeros(*grid_shape, _WIDTHS[-1], device=device)
        self.position_embedding = nn.Parameter(embedding, self.output.weight.requires_grad)

    def forward(self, images: Tensor) -> Tensor:
        return self.score_patches(images).flatten(1).topk(TOP_PATCH_COUNT).values

    def score_patches(self, images: Tensor) -> Tensor:
        """Return logits of shape (n, rows, columns), for floats from `to_float_images`."""
        if not len(self.template):
            is_padding = (images[:, :, ::PATCH_SIDE, ::PATCH_SIDE] == PADDING_VALUE / 255).all(1)
            logits = self.compute_logits(self.extract_features(images))
            # The edge of the padding looks like a seam.
            is_border = functional.max_pool2d(is_padding.float(), 7, 1, 3) > 0
            return logits.masked_fill(is_border[:, : logits.shape[1], : logits.shape[2]], MIN_LOGIT)
        height, width = self.template.shape[:2]
        features = self.extract_features(
            images[:, :, :height, :width], self.template[None], self.position_embedding[None]
        )
        return self.compute_logits(features)

    def extract_features(
        self, images: Tensor, templates: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        """`templates` and `positions` are the parts of the two tensors that `images` cover."""
        # The 8 inputs are the image, the template minus the image, and the template's two
        # statistics. Matrix products interleave them several times as fast as copies do.
        identity = torch.eye(8, device=images.device)
        pixels = images.permute(0, 2, 3, 1).contiguous()
        if templates is None:
            inputs = functional.linear(pixels, 4 * identity[:, :3], -2.5 * identity[:3].sum(0))
        else:
            pixel_weights = 4 * (identity[:, :3] - identity[:, 3:6])
            template_weights = functional.pad(identity[:, 3:], (0, 1)) * (4 / 255)
            inputs = functional.linear(pixels, pixel_weights, -2.5 * identity[:3].sum(0))
            inputs += functional.linear(templates.float(), template_weights)
        features = self.stem(inputs.permute(0, 3, 1, 2))
        features = self.reduction(features + self.fine_block(features))
        if positions is not None:  # A font may be right in one field and wrong in the next.
            features = features + positions.permute(0, 3, 1, 2).to(features.dtype)
        features = features + self.coarse_block(features)
        return features + self.line_block(features)

    def compute_logits(self, features: Tensor) -> Tensor:
        return self.output(features)[:, 0].float()


def get_scorer(branch: Branch) -> PatchScorer:
    return cast(PatchScorer, branch.stages[0])


def _build_block(
    in_channels: int,
    out_channels: int,
    kernel_size: int | tuple[int, int],
    stride: int = 1,
    dilation: tuple[int, int] = (1, 1),
) -> nn.Sequential:
    """A stride of 2 with a kernel of 4 keeps each output centered on its inputs."""
    rows, columns = (kernel_size,) * 2 if isinstance(kernel_size, int) else kernel_size
    padding = ((rows - 1) // 2 * dilation[0], (columns - 1) // 2 * dilation[1])
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


def _resize_to_stored_template(
    scorer: PatchScorer, tensors: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    template = tensors.get(f"{prefix}template")
    if template is not None and template.shape != scorer.template.shape:
        scorer.set_template(template)
