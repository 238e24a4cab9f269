"""The supervised task: pretraining, and fine-tuning the branches of labelled domains."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from polydomain.config.resolved import ResolvedPretrain
from polydomain.methods.sampling import compute_cumulative_weights, sample_weighted_indices
from polydomain.metrics.calibration import fit_temperature
from polydomain.models.backbones.necks import AdapterNeck
from polydomain.models.branch import Branch
from polydomain.models.manifest import GENERAL
from polydomain.models.network import Network
from polydomain.training.batch_loader import BatchLoader
from polydomain.training.optimizer import create_optimizer
from polydomain.training.task import StepInputs, Task

_MAX_OVERSAMPLING = 10
_GENERAL_DROPOUT, _BRANCH_DROPOUT = 0.3, 0.15
"""Dropout on cached features. It is higher for the general branch, which meets other domains."""
_WEIGHT_DECAY = 0.05


class SupervisedTask(Task):
    """Trains each branch on the samples in its mask, and the trunk on all of them.

    A branch with no sample in a batch gets no gradient, so the optimizer skips it.
    """

    STORED_NAMES = {"branches": "branches", "trunk": "trunk"}

    def __init__(
        self,
        stage: str,
        network: Network,
        loader: BatchLoader,
        labels: Tensor,
        branch_masks: Mapping[str, Tensor],
        settings: ResolvedPretrain,
    ) -> None:
        """`branch_masks` maps each branch to train to a mask over `loader`. The trunk trains only
        together with the general branch."""
        super().__init__(stage, settings.steps, anneal=True)
        architecture = network.architecture
        self.branch_masks, self.settings = branch_masks, settings
        self.labels = labels.to(loader.worker.hardware.device)
        self.branches = nn.ModuleDict({name: network.get_branch(name) for name in branch_masks})
        trains_trunk = GENERAL in branch_masks and not architecture.frozen
        self.trunk = network.trunk if trains_trunk else nn.Sequential()
        self.requires_grad_(True).eval()
        if GENERAL in branch_masks and not architecture.pretrained:
            # Other BatchNorm layers keep their statistics: a branch may get one sample per batch.
            self.trunk.train()
            self.branches[GENERAL].train()
        self.loader = loader.without_restyling() if architecture.pretrained else loader
        self.cumulative_weights = compute_cumulative_weights(compute_balancing_weights(labels))
        self._is_unmasked = list(branch_masks) == [GENERAL] and bool(branch_masks[GENERAL].all())
        self._dropout = _GENERAL_DROPOUT if self._is_unmasked else _BRANCH_DROPOUT
        # Foundation features share a large mean, which would dominate the dropout noise.
        neck = network.general.neck
        self._dropout_center = neck.mean if isinstance(neck, AdapterNeck) else 0
        self.replayable = self._is_unmasked and loader.replayable

        branches = [network.get_branch(name) for name in branch_masks]
        heads = [layer for branch in branches for layer in (branch.neck, branch.classifier)]
        if architecture.has_linear_head and GENERAL in branch_masks:
            heads.remove(network.general.neck.requires_grad_(False))
        self.optimizer = create_optimizer(
            _list_parameters(heads),
            _list_parameters([self.trunk, *(branch.stages for branch in branches)]),
            settings.learning_rate,
            is_pretrained=architecture.pretrained,
            weight_decay=_WEIGHT_DECAY,
        )
        self.learning_rate_setting = f"pretrain.learning_rate (currently {settings.learning_rate})"

    def draw_inputs(self, step: int, generator: torch.Generator) -> StepInputs:
        batch_size, shape = self.settings.batch_size, self.loader.store.shape
        inputs = {
            "indices": sample_weighted_indices(self.cumulative_weights, batch_size, generator)
        }
        if self.loader.trunk is not None:
            inputs["augmentation"] = self.loader.sample_augmentation_params(batch_size, generator)
        elif len(shape) == 1:  # Dropout is the only augmentation of cached feature vectors.
            inputs["keep_mask"] = (
                torch.rand(batch_size, *shape, generator=generator) > self._dropout
            )
        return inputs

    def compute_losses(
        self, inputs: StepInputs, step: int, generator: torch.Generator
    ) -> dict[str, Tensor]:
        group, indices = self.loader.worker.group, inputs["indices"]
        local_slice = group.get_local_slice(len(indices))
        features = self.loader.load_local_batch(indices, inputs.get("augmentation"))
        labels = self.labels[indices[local_slice]]
        if "keep_mask" in inputs:
            keep_mask = inputs["keep_mask"][local_slice].to(features.device)
            center = self._dropout_center
            features = center + (features - center) * keep_mask / (1 - self._dropout)

        loss = features.new_zeros((), dtype=torch.float)
        for name, branch in self.branches.items():
            mask = None if self._is_unmasked else self.branch_masks[name][indices]
            if mask is None or (local_mask := mask[local_slice]).all():
                loss = loss + self._sum_losses(branch(features), labels)
            elif local_mask.any():
                loss = loss + self._sum_losses(branch(features[local_mask]), labels[local_mask])
            elif mask.any():  # Another rank has its samples, and expects a zero gradient from here.
                loss = loss + 0 * sum(parameter.sum() for parameter in branch.parameters())
        return {"source": loss * group.world_size / len(indices)}

    def _sum_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        smoothing = self.settings.label_smoothing
        return functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)


def compute_balancing_weights(labels: Tensor) -> Tensor:
    """Return sampling weights that equalize class frequencies, up to `_MAX_OVERSAMPLING`."""
    counts = labels.bincount().float()
    return (counts.max() / counts[labels]).clamp_max(_MAX_OVERSAMPLING)


def calibrate_branch(branch: Branch, logits: Tensor, labels: Tensor) -> None:
    branch.temperature.fill_(fit_temperature(logits.cpu().numpy(), labels.cpu().numpy()))


def _list_parameters(layers: Sequence[nn.Module]) -> list[nn.Parameter]:
    return [parameter for layer in layers for parameter in layer.parameters()]
