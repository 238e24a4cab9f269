"""Coupled GANs (Liu and Tuzel, 2016): the framework's generative base model.

The two generators share all but their last layer. The two discriminators are the branch and a copy
that shares all but its first stage. The classifier's input is their shared features.
"""

import copy

import torch
from torch import Tensor, nn

from polydomain.errors import PolydomainError
from polydomain.methods.adversarial import discriminator_loss, gan_loss
from polydomain.methods.base import Batch, Method, Problem
from polydomain.models.branch import Branch
from polydomain.models.manifest import Architecture

_NOISE_DIM, _CHANNELS = 100, 32


class CoGan(Method):
    def __init__(self, problem: Problem, branch: Branch) -> None:
        super().__init__(problem, branch)
        self.image_size = problem.source.infer(lambda images: images, torch.arange(1)).shape[-1]
        feature_map_size = -(-self.image_size // 4)
        # GroupNorm makes each output independent of how the batch is sharded.
        self.shared_generator = nn.Sequential(
            nn.Linear(_NOISE_DIM, 2 * _CHANNELS * feature_map_size**2),
            nn.Unflatten(1, (2 * _CHANNELS, feature_map_size, feature_map_size)),
            nn.GroupNorm(8, 2 * _CHANNELS),
            nn.ReLU(),
            nn.ConvTranspose2d(2 * _CHANNELS, _CHANNELS, 4, stride=2, padding=1),
            nn.GroupNorm(8, _CHANNELS),
            nn.ReLU(),
        )
        output_layer = nn.Conv2d(_CHANNELS, 3 * 4, 3, padding=1)
        # Module attribute names are checkpoint keys. The `*_painter` modules are the generators'
        # output layers, and `realness` is the discriminators' real/fake head.
        self.source_painter = nn.Sequential(output_layer, nn.PixelShuffle(2), nn.Sigmoid())
        self.target_painter = copy.deepcopy(self.source_painter)
        self.source_stem = copy.deepcopy(branch.stages[0])
        self.realness = nn.Linear(problem.feature_dim, 1)

    @classmethod
    def check(cls, architecture: Architecture) -> None:
        if architecture.branch_point != 0:
            raise PolydomainError(
                "adapt.method=cogan generates images, so it requires model.branch_point=0 "
                f"(currently {architecture.branch_point})."
            )
        height, width = architecture.image_shape
        if height != width:
            raise PolydomainError(
                "adapt.method=cogan generates square images, and model.image_size is "
                f"[{height}, {width}]. Give one side, or choose another method."
            )

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        shared_encoder = nn.Sequential(*self.branch.stages[1:], self.branch.neck)
        source_encoder = nn.Sequential(self.source_stem, shared_encoder)
        target_encoder = nn.Sequential(self.branch.stages[0], shared_encoder)
        source = self.problem.source.forward(source_encoder, batch.source_rows)
        target = self.problem.target.forward(target_encoder, batch.target_rows)

        noise = torch.randn(len(source), _NOISE_DIM, generator=batch.generator).to(source.device)
        generator_features = self.shared_generator(noise)
        discriminator_losses, generator_losses = [], []
        for real_features, encoder, generator_head in (
            (source, source_encoder, self.source_painter),
            (target, target_encoder, self.target_painter),
        ):
            uncropped = generator_head(generator_features)
            fake_images = uncropped[..., : self.image_size, : self.image_size].float()
            discriminator = nn.Sequential(encoder, self.realness)
            real_logits = self.realness(real_features).float()
            fake_logits = discriminator(fake_images.detach()).float()
            discriminator_losses.append(discriminator_loss(real_logits, fake_logits))
            generator_logits = _call_with_frozen_parameters(discriminator, fake_images).float()
            generator_losses.append(gan_loss(real_logits, generator_logits))
        return {
            "discriminator": discriminator_losses[0] + discriminator_losses[1],
            "adversarial": generator_losses[0] + generator_losses[1],
            "source": self.source_loss(source, batch),
        }


def _call_with_frozen_parameters(module: nn.Module, inputs: Tensor) -> Tensor:
    """Return `module(inputs)`, with gradients for `inputs` but not for the parameters."""
    weights = {name: weight.detach() for name, weight in module.named_parameters()}
    return torch.func.functional_call(module, weights, (inputs,))
