"""The default method: ADDA plus self-training on pseudo-labels.

Each round pseudo-labels a pool of target images, which also estimates their class proportions. The
branch is trained on those labels with augmentation. The discriminator's source images are sampled
in the estimated proportions, so that it aligns domains and not class frequencies. Source replay
prevents forgetting the classes that are rare in the target.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from polydomain.methods.adversarial import build_discriminator, compute_adversarial_losses, gan_loss
from polydomain.methods.base import Batch, Method, Problem
from polydomain.methods.propagation import MAX_TRANSDUCTIVE_SAMPLES
from polydomain.methods.pseudo_labels import compute_pseudo_labels
from polydomain.methods.sampling import compute_cumulative_weights, sample_weighted_indices
from polydomain.models.branch import Branch

_ESTIMATED_PRIOR_STRENGTH, _KNOWN_PRIOR_STRENGTH = 0.5, 0.6
_MAX_CONFIDENCE_DROP, _MIN_TEMPERATURE = 0.25, 0.6
_ADVERSARIAL_WEIGHT = 0.05
_REPLAY_WEIGHT = 0.3


class Auto(Method):
    learning_rate = 1.5e-3
    betas = (0.9, 0.999)
    weight_decay = 0.05
    anneal = True
    tied = False
    replayable = True

    def __init__(self, problem: Problem, branch: Branch) -> None:
        super().__init__(problem, branch)
        self.discriminator = build_discriminator(problem.feature_dim, hidden_dim=128)
        self._source_labels = problem.source_labels.cpu()
        self._source_class_counts = self._source_labels.bincount(
            minlength=problem.class_count
        ).float()
        self._replay_cumulative_weights = self._compute_cumulative_source_weights(
            self._source_class_counts.sign()
        )
        self._source_confidence = _compute_mean_confidence(problem.source_logits)
        self._pool_indices = torch.arange(0)
        self._adapt_first_batch_norm()

    def begin_round(self, steps: int, generator: torch.Generator) -> None:
        problem = self.problem
        pool_size = min(MAX_TRANSDUCTIVE_SAMPLES, max(2048, steps * self.problem.batch_size))
        # With frozen features, the pseudo-labels are the same in every round.
        has_frozen_features = len(self.branch.stages) == 0 or problem.has_linear_head
        # Drawn even if unused, so that a resumed round consumes the same random numbers.
        pool_indices = (
            torch.randperm(len(problem.target), generator=generator)[:pool_size].sort().values
        )
        if not (has_frozen_features and len(self._pool_indices) == len(problem.target)):
            self._pool_indices = pool_indices
            self._pseudo_labels = self._compute_pool_labels(
                problem.source_model if has_frozen_features else self.branch
            ).cpu()
            self._matched_cumulative_weights = self._compute_cumulative_source_weights(
                self._pseudo_labels.mean(0)
            )
        sample_count = steps * problem.batch_size
        epoch_count = -(-sample_count // len(self._pool_indices))
        permutations = [
            torch.randperm(len(self._pool_indices), generator=generator) for _ in range(epoch_count)
        ]
        self._batch_iterator = iter(
            torch.cat(permutations)[:sample_count].split(problem.batch_size)
        )

    def draw(self, generator: torch.Generator) -> dict[str, Tensor]:
        problem, batch_indices = self.problem, next(self._batch_iterator)
        batch_size, replay_count = len(batch_indices), len(batch_indices) // 4 + 1
        return {
            "target_rows": self._pool_indices[batch_indices],
            "pseudo_labels": self._pseudo_labels[batch_indices],
            "target_augmentation": problem.target.sample_augmentation_params(batch_size, generator),
            "source_rows": sample_weighted_indices(
                self._matched_cumulative_weights, batch_size, generator
            ),
            "replay_indices": sample_weighted_indices(
                self._replay_cumulative_weights, replay_count, generator
            ),
            "replay_augmentation": problem.source.sample_augmentation_params(
                replay_count, generator
            ),
        }

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        problem, drawn = self.problem, batch.drawn
        target_features = problem.target.forward(
            self.branch.encode, batch.target_rows, drawn["target_augmentation"]
        )
        pseudo_labels = drawn["pseudo_labels"].to(target_features.device)
        sample_losses = functional.cross_entropy(
            self.branch.classify(target_features), pseudo_labels, reduction="none"
        )
        domain_loss, adversarial_loss = compute_adversarial_losses(
            self.discriminator, self.source_features(batch), target_features, gan_loss
        )

        replay_indices = drawn["replay_indices"]
        replay_logits = problem.source.forward(
            self.branch, replay_indices, drawn["replay_augmentation"]
        )
        replay_loss = functional.cross_entropy(
            replay_logits, problem.source_labels[replay_indices], label_smoothing=0.1
        )
        return {
            "self_training": (sample_losses * pseudo_labels.amax(1)).mean(),
            "source": _REPLAY_WEIGHT * replay_loss,
            "discriminator": domain_loss,
            "adversarial": _ADVERSARIAL_WEIGHT * adversarial_loss,
        }

    def _adapt_first_batch_norm(self) -> None:
        """Set the running statistics of the network's first BatchNorm from target images.

        They encode exposure and colour. Deeper layers' statistics also encode class proportions.
        """
        stages, problem = self.branch.stages, self.problem
        if not (problem.branch_reads_images and len(stages)):
            return
        norm = next((m for m in stages[0].modules() if isinstance(m, nn.BatchNorm2d)), None)
        if norm is None or norm.running_mean is None or norm.running_var is None:
            return
        captured_inputs: list[Tensor] = []

        def compute_moments(images: Tensor) -> Tensor:
            stages[0](images)
            activations = captured_inputs.pop().float()
            return torch.stack([activations.mean((2, 3)), activations.square().mean((2, 3))], dim=1)

        with norm.register_forward_pre_hook(lambda _, inputs: captured_inputs.append(inputs[0])):
            indices = torch.arange(min(512, len(problem.target)))
            mean, mean_square = problem.target.infer(compute_moments, indices).mean(0)
        norm.running_mean.copy_(mean)
        norm.running_var.copy_((mean_square - mean.square()).clamp_min(0.01 * norm.running_var))

    def _compute_pool_labels(self, branch: Branch) -> Tensor:
        problem, known_prior = self.problem, self.problem.class_prior
        if problem.has_linear_head:
            labels = (
                problem.leading_pseudo_labels
                if len(self._pool_indices) == len(problem.target)
                else problem.propagate_labels(self._pool_indices)
            )
            # Sharpened, since a branch reproduces diffuse labels poorly.
            return functional.normalize(labels**2, p=1)
        features = problem.target.infer(branch.stages, self._pool_indices)
        with torch.no_grad():
            logits = branch.classify(branch.neck(features))
        # Without a confidence drop from source to target, the logits are sharpened and an estimated
        # prior has no effect.
        confidence_drop = 1 - _compute_mean_confidence(logits) / max(self._source_confidence, 1e-6)
        uncertainty = min(1.0, max(0.0, confidence_drop / _MAX_CONFIDENCE_DROP))
        if known_prior is None:
            prior, prior_strength = problem.source_prior, _ESTIMATED_PRIOR_STRENGTH * uncertainty
        else:
            prior, prior_strength = known_prior, _KNOWN_PRIOR_STRENGTH
        reference, reference_labels = problem.source_backbone_features, problem.source_labels
        if train := problem.train_labels:  # They may be a class's only labelled images.
            train_features = train.images.infer(branch.stages, torch.arange(len(train.images)))
            reference = torch.cat([reference, train_features])
            reference_labels = torch.cat([reference_labels, train.labels])
        return compute_pseudo_labels(
            reference,
            reference_labels,
            features,
            logits / max(uncertainty, _MIN_TEMPERATURE),
            prior=prior,
            prior_strength=prior_strength,
            # Trainable features are relabelled every round, so fewer iterations suffice.
            iteration_count=4 if len(branch.stages) else 15,
            pinned_labels=problem.get_pinned_labels(self._pool_indices),
        )

    def _compute_cumulative_source_weights(self, class_fractions: Tensor) -> Tensor:
        """Return cumulative weights that sample source images in `class_fractions`."""
        return compute_cumulative_weights(
            (class_fractions / self._source_class_counts.clamp_min(1))[self._source_labels] + 1e-12
        )


def _compute_mean_confidence(logits: Tensor) -> float:
    """Return the mean maximum class probability, minus the chance level."""
    return float(logits.softmax(1).amax(1).mean()) - 1 / logits.shape[1]
