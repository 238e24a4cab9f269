"""The base class of adaptation methods, and the types of their inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from polydomain.methods.propagation import MAX_TRANSDUCTIVE_SAMPLES, propagate_labels
from polydomain.models.backbones.necks import AdapterNeck
from polydomain.models.branch import Branch
from polydomain.models.manifest import Architecture

type ForwardFunction = Callable[[Tensor], Tensor]
AugmentationSpec = torch.Generator | Tensor | None
"""A generator to sample augmentation parameters from, sampled parameters, or None for no
augmentation."""

_OTHER_DOMAIN_WEIGHT = 0.7
_HALF_WEIGHT_LABEL_COUNT = 20


class Dataset(Protocol):
    """The source or target images of an adaptation problem.

    Outputs are gathered across workers and cover all `indices` on every rank, so methods need no
    distributed code.
    """

    def __len__(self) -> int: ...

    @property
    def replayable(self) -> bool:
        """Whether a CUDA graph can capture `forward`, which needs all images in GPU memory."""
        ...

    def sample_augmentation_params(self, count: int, generator: torch.Generator) -> Tensor:
        """Sample augmentation parameters of `count` images, for `forward`."""
        ...

    def forward(
        self, layers: ForwardFunction, indices: Tensor, augment: AugmentationSpec = None
    ) -> Tensor:
        """Apply `layers` to the trunk's output for `indices`, with gradients."""
        ...

    def infer(self, layers: ForwardFunction, indices: Tensor) -> Tensor:
        """Apply `layers` to the trunk's output for `indices`, in chunks and without gradients."""
        ...


@dataclass(frozen=True)
class TrainLabels:
    """The target images that have a train label, in any domain."""

    images: Dataset
    labels: Tensor
    is_in_domain: Tensor

    @property
    def sample_weights(self) -> Tensor:
        return torch.where(self.is_in_domain, 1.0, _OTHER_DOMAIN_WEIGHT)

    @property
    def weight(self) -> float:
        """From 0 to 1, how far the labels replace label-free assumptions."""
        count = float(self.sample_weights.sum())
        return count / (count + _HALF_WEIGHT_LABEL_COUNT)

    def measure_accuracy(self, branch: Branch) -> float:
        predictions = self.images.infer(branch, torch.arange(len(self.images))).argmax(1)
        return float(
            self.sample_weights[predictions == self.labels].sum() / self.sample_weights.sum()
        )


@dataclass(frozen=True)
class Problem:
    """The inputs for adapting to one target domain."""

    source_model: Branch
    """The frozen source model: the encoder Ms and the classifier C."""
    source: Dataset
    """The labelled images, or a per-class sample of a large source data set."""
    source_labels: Tensor
    source_prior: Tensor
    target: Dataset
    steps: int
    batch_size: int
    class_prior: Tensor | None = None
    """The target's class proportions, if the user configured them."""
    branch_reads_images: bool = False
    """True if the trunk has no stages, so that the branch's inputs are images."""
    discriminate_logits: bool = False
    """If True, the discriminator's input is the logits, as in ADDA's digit experiments."""
    train_labels: TrainLabels | None = None
    """The trainer adds their loss to any method's, and `source_model` is refitted to them."""
    pinned_labels: Tensor | None = None
    """The train label of each target image, or -1."""

    @property
    def class_count(self) -> int:
        return self.source_model.classifier.out_features

    @property
    def feature_dim(self) -> int:
        return self.source_model.classifier.in_features

    @cached_property
    def source_backbone_features(self) -> Tensor:
        """The input of the source model's neck, for every source image."""
        return self.source.infer(self.source_model.stages, torch.arange(len(self.source)))

    @cached_property
    def frozen_source_features(self) -> Tensor:
        """The output of Ms for every source image. It is cached because Ms is frozen."""
        with torch.no_grad():
            return self.source_model.neck(self.source_backbone_features).float()

    @property
    def has_linear_head(self) -> bool:
        return isinstance(self.source_model.neck, AdapterNeck)

    @cached_property
    def source_logits(self) -> Tensor:
        with torch.no_grad():
            return self.source_model.classify(self.frozen_source_features)

    @cached_property
    def leading_pseudo_labels(self) -> Tensor:
        """`propagate_labels` for the target's first samples, which are a uniform sample of it."""
        return self.propagate_labels(torch.arange(min(MAX_TRANSDUCTIVE_SAMPLES, len(self.target))))

    @torch.no_grad()
    def propagate_labels(self, target_indices: Tensor) -> Tensor:
        """Return class probabilities from the source model's features and logits."""
        model = self.source_model
        features = self.target.infer(model.stages, target_indices)
        logits = model.classify(model.neck(features))
        return propagate_labels(
            self.source_backbone_features,
            self.source_logits,
            features,
            logits,
            self.class_prior,
            self.get_pinned_labels(target_indices),
            self.train_labels.weight if self.train_labels else 0,
        )

    def get_pinned_labels(self, target_indices: Tensor) -> Tensor | None:
        return None if self.pinned_labels is None else self.pinned_labels[target_indices]


@dataclass(frozen=True)
class Batch:
    source_rows: Tensor
    target_rows: Tensor
    step: int
    progress: float | Tensor
    """The completed fraction of the steps, in [0, 1). A tensor if the method is `replayable`."""
    generator: torch.Generator
    """Seeded per step and identical on every worker. All random draws must use it."""
    drawn: dict[str, Tensor] = field(default_factory=dict)
    """The return value of `Method.draw`."""


class Method(nn.Module):
    """Train `branch`, a copy of the source model, to minimise the sum of `losses`.

    Modules assigned as attributes are trained and checkpointed with the branch.
    """

    learning_rate = 2e-4
    betas = (0.5, 0.999)
    weight_decay = 0.0
    anneal = False
    """If True, the learning rate warms up and then decays to zero."""
    tied = True
    """If True, source and target share `branch`. If False, source features come from the source
    model and the classifier is frozen."""
    replayable = False
    """If True, `losses` may be captured as a CUDA graph. It must then use neither `batch.step` nor
    `batch.generator`, and must not read tensor values on the host. Subclasses do not inherit this
    flag."""

    def __init_subclass__(cls) -> None:
        cls.replayable = vars(cls).get("replayable", False)

    def __init__(self, problem: Problem, branch: Branch) -> None:
        super().__init__()
        self.problem = problem
        self.branch = branch.requires_grad_(True)
        branch.classifier.requires_grad_(self.tied)

    @classmethod
    def check(cls, architecture: Architecture) -> None:
        """Raise PolydomainError if `architecture` is unsupported. Called before pretraining."""

    def begin_round(self, steps: int, generator: torch.Generator) -> None:
        """Prepare a round of `steps` training steps.

        Jobs resume at round boundaries, so state computed here does not need checkpointing.
        """

    def draw(self, generator: torch.Generator) -> dict[str, Tensor]:
        """Return additional CPU inputs for one step, which `losses` receives as `batch.drawn`."""
        return {}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the named loss terms of one training step."""
        raise NotImplementedError

    def source_features(self, batch: Batch) -> Tensor:
        if self.tied:
            return self.problem.source.forward(self.branch.encode, batch.source_rows)
        return self.problem.frozen_source_features[batch.source_rows]

    def target_features(self, batch: Batch) -> Tensor:
        return self.problem.target.forward(self.branch.encode, batch.target_rows)

    def source_loss(self, features: Tensor, batch: Batch) -> Tensor:
        labels = self.problem.source_labels[batch.source_rows]
        return functional.cross_entropy(self.branch.classify(features), labels)
