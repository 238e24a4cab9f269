"""One trunk, a general branch, and a branch for each fine-tuned or adapted domain."""

import copy
from typing import cast

import torch
from torch import Tensor, nn

from polydomain.errors import PolydomainError
from polydomain.models.backbones.backbone import Backbone
from polydomain.models.backbones.necks import AdapterNeck
from polydomain.models.backbones.registry import build_backbone
from polydomain.models.branch import Branch
from polydomain.models.lora import build_lora_stages, list_linear_layers
from polydomain.models.manifest import GENERAL, Architecture
from polydomain.models.patch_scorer import TOP_PATCH_COUNT, PatchScorer
from polydomain.models.style import compute_pixel_style
from polydomain.models.template_bank import TemplateBank

_STYLE_STAGES = 4  # The stem and the three stages after it.


class Network(nn.Module):
    STORED_NAMES = {
        "trunk": "trunk",
        "branches": "branches",
        "embedder": "embedder",
        "base_stages": "base_stages",
        "templates": "templates",
    }

    def __init__(
        self, architecture: Architecture, class_count: int, *, download: bool = False
    ) -> None:
        super().__init__()
        if architecture.has_patch_head:
            backbone = Backbone([PatchScorer()], nn.Sequential(), TOP_PATCH_COUNT)
        else:
            backbone = build_backbone(
                architecture.backbone,
                architecture.image_size,
                download=download,
                trace=architecture.traces_stages,
                pretrained=architecture.pretrained,
            )
        self.templates = TemplateBank()
        self._compute_style = backbone.compute_style
        self.stage_count = stage_count = len(backbone.stages)
        # Other timm families may do host-side work, which a CUDA graph cannot record.
        self.is_graph_capturable = stage_count > 1 and not backbone.is_traced
        branch_point = architecture.branch_point
        if branch_point > stage_count:
            raise PolydomainError(
                f"model.branch_point is {branch_point}, but {architecture.backbone} has "
                f"{stage_count} stages."
            )
        branch_point = branch_point if branch_point >= 0 else stage_count + 1 + branch_point
        self.architecture = architecture.model_copy(
            update={"branch_point": branch_point, "traces_stages": backbone.is_traced}
        )
        self.trunk = nn.Sequential(*backbone.stages[:branch_point])
        branch_stages = backbone.stages[branch_point:]
        # It precedes the branches, so that those of a copied network refer to the copy's weights.
        self.base_stages = nn.Sequential(*(branch_stages if architecture.lora_rank else ()))
        if architecture.lora_rank:
            if not list_linear_layers(self.base_stages):
                raise PolydomainError(
                    f"model.finetune=lora updates linear layers, and {architecture.backbone} has "
                    f"none after model.branch_point={branch_point}. Use a vision transformer with "
                    "the default branch point, or set model.finetune=full."
                )
            branch_stages = build_lora_stages(
                self.base_stages.requires_grad_(False), architecture.lora_rank
            )
        if architecture.has_linear_head:
            neck = AdapterNeck(backbone.output_dim)
            general = Branch(branch_stages, neck, backbone.output_dim, class_count)
            for parameter in general.classifier.parameters():
                nn.init.zeros_(parameter)
        else:
            general = Branch(branch_stages, backbone.neck, backbone.feature_dim, class_count)
        self.branches = nn.ModuleDict({GENERAL: general})

        if architecture.embedding == "features":
            self._embedder_depth = stage_count
        else:
            has_style = architecture.pretrained and stage_count > _STYLE_STAGES
            self._embedder_depth = _STYLE_STAGES if has_style else 0
        # Stored points and D go stale if the embedder changes, so it shares only frozen layers.
        self._shared_depth = min(branch_point, self._embedder_depth) if architecture.frozen else 0
        self.embedder = self._copy_embedder_stages()
        self.to(memory_format=torch.channels_last).eval()

    @property
    def general(self) -> Branch:
        return self.get_branch(GENERAL)

    @property
    def is_head_only(self) -> bool:
        """Whether branches have no backbone stage, and train on cached feature vectors."""
        return self.architecture.frozen and not len(self.general.stages)

    @property
    def embeds_pixel_statistics(self) -> bool:
        return self._embedder_depth == 0

    def get_branch(self, name: str) -> Branch:
        return cast(Branch, self.branches[name])

    def add_branch(self, name: str, parent: str = GENERAL) -> Branch:
        self.branches[name] = copy.deepcopy(self.branches[parent])
        return self.get_branch(name)

    def freeze_embedder(self) -> None:
        """Layers that started from random weights give useful embeddings only once trained."""
        if not self.architecture.pretrained:
            self.embedder = self._copy_embedder_stages().eval()

    def embed(self, images: Tensor) -> Tensor:
        """Return the embeddings that discovery and routing use."""
        shared: list[Tensor] = []
        for stage in self.trunk[: self._shared_depth]:
            shared.append(stage(shared[-1] if shared else images))
        return self._finish_embedding(images, shared)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the trunk's output and the embeddings. Shared layers run once."""
        outputs = [images]
        for stage in self.trunk:
            outputs.append(stage(outputs[-1]))
        return outputs[-1], self._finish_embedding(images, outputs[1 : self._shared_depth + 1])

    def _finish_embedding(self, images: Tensor, outputs: list[Tensor]) -> Tensor:
        for stage in self.embedder:
            outputs.append(stage(outputs[-1] if outputs else images))
        if self.architecture.embedding == "features":
            return outputs[-1].float()
        if not outputs:
            return compute_pixel_style(images)
        return self._compute_style(outputs[1:])

    def _copy_embedder_stages(self) -> nn.Sequential:
        stages = [*self.trunk, *self.general.stages][self._shared_depth : self._embedder_depth]
        return nn.Sequential(*copy.deepcopy(stages)).requires_grad_(False)
