"""Load the inputs of a branch: cached trunk outputs, or augmented images run through the trunk."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

from polydomain.config.schema import Augment
from polydomain.methods.base import AugmentationSpec, ForwardFunction
from polydomain.models.layers import to_float_images
from polydomain.training.array_store import ArrayStore
from polydomain.training.augmentation import augment_images, draw_params
from polydomain.training.worker import Worker


@dataclass(frozen=True)
class BatchLoader:
    """A method's `Dataset`, over the samples at `sample_indices`."""

    store: ArrayStore
    trunk: nn.Module | None
    """None if `store` holds trunk outputs instead of pixels."""
    sample_indices: Tensor
    augment: Augment
    worker: Worker
    inference_batch_size: int
    is_graph_capturable: bool = True
    """False for layers that may do host-side work, which a CUDA graph cannot record."""

    def __len__(self) -> int:
        return len(self.sample_indices)

    def subset(self, indices: Tensor) -> Self:
        return replace(self, sample_indices=self.sample_indices[indices])

    def without_restyling(self) -> Self:
        changes = {"recolor": 0, "line_art": 0}
        return replace(self, augment=self.augment.model_copy(update=changes))

    @property
    def replayable(self) -> bool:
        return self.is_graph_capturable and self.store.is_resident

    def sample_augmentation_params(self, count: int, generator: torch.Generator) -> Tensor:
        return draw_params(count, generator)

    def load_local_batch(self, indices: Tensor, params: Tensor | None = None) -> Tensor:
        """Return this rank's slice of a batch. Augmentation does not depend on the world size."""
        local_slice = self.worker.group.get_local_slice(len(indices))
        return self._load(indices[local_slice], None if params is None else params[local_slice])

    def forward(
        self, layers: ForwardFunction, indices: Tensor, augmentation: AugmentationSpec = None
    ) -> Tensor:
        if isinstance(augmentation, torch.Generator):
            augmentation = draw_params(len(indices), augmentation)
        local_outputs = layers(self.load_local_batch(indices, augmentation)).float()
        return self.worker.group.all_gather(local_outputs, len(indices))

    @torch.no_grad()
    def infer(self, layers: ForwardFunction, indices: Tensor) -> Tensor:
        group = self.worker.group
        is_sharded = len(indices) >= group.world_size
        local_indices = indices[group.get_local_slice(len(indices))] if is_sharded else indices
        with self.worker.hardware.autocast():
            batches = local_indices.split(self.inference_batch_size)
            outputs = (layers(self._load(batch)).float() for batch in batches)
            # One buffer: small outputs kept between large activations would fragment the heap.
            first_output = next(outputs)
            local_outputs = first_output.new_empty(len(local_indices), *first_output.shape[1:])
            destinations = local_outputs.split(self.inference_batch_size)
            for destination, output in zip(
                destinations, chain([first_output], outputs), strict=True
            ):
                destination.copy_(output)
        return group.all_gather(local_outputs, len(indices)) if is_sharded else local_outputs

    @cached_property
    def _device_sample_indices(self) -> Tensor:
        return self.sample_indices.to(self.worker.hardware.device)

    def _load(self, indices: Tensor, params: Tensor | None = None) -> Tensor:
        sample_indices = self._device_sample_indices if indices.is_cuda else self.sample_indices
        values = self.store.take(sample_indices[indices])
        if self.trunk is None:
            return values.float()
        images = to_float_images(values)
        if params is not None:
            params = params.to(images.device, non_blocking=True)
            images = augment_images(images, params, self.augment)
        return self.trunk(images)
