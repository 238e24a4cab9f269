"""Adapt one branch to a target domain, and keep as much of it as the checks allow."""

import copy
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from polydomain.config.schema import Adapt
from polydomain.methods.base import Batch, Method, Problem
from polydomain.methods.sampling import compute_cumulative_weights, sample_weighted_indices
from polydomain.models.branch import Branch
from polydomain.models.folding import fold_batch_norms
from polydomain.models.manifest import BranchStatus
from polydomain.models.stored_state import get_stored_state
from polydomain.stored_names import Key, TensorGroup
from polydomain.training.blending import BLEND_WEIGHTS, PseudoLabelReference, select_blend_weight
from polydomain.training.checkpoint import Checkpoint
from polydomain.training.optimizer import create_optimizer
from polydomain.training.supervised import calibrate_branch
from polydomain.training.task import StepInputs, Task
from polydomain.training.trainer import STEPS_PER_ROUND, fit
from polydomain.training.validation import MIN_SHIFT, Probe, get_failure_reason
from polydomain.training.worker import Worker

_VALIDATIONS_PER_RUN = 5
_LABEL_LOSS_WEIGHT, _MIN_LABEL_WEIGHT = 0.5, 0.1
_UNCHECKED_MESSAGE = "adapted, with the checks turned off"


@dataclass(frozen=True)
class AdaptationResult:
    status: BranchStatus
    status_message: str
    branch_state: dict[str, Tensor] = field(default_factory=dict)
    """Empty to keep the branch that the adaptation started from."""
    class_fractions: list[float] | None = None
    label_free_failure: str | None = None
    """Label-free evidence that the domain's predictions are wrong."""

    def to_checkpoint(self) -> Checkpoint:
        metadata = {
            Key.BRANCH_STATUS: self.status,
            Key.STATUS_MESSAGE: self.status_message,
            Key.CLASS_FRACTIONS: self.class_fractions,
            Key.LABEL_FREE_FAILURE: self.label_free_failure,
        }
        return Checkpoint.from_groups({TensorGroup.BRANCH: self.branch_state}, metadata)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        metadata = checkpoint.metadata
        return cls(
            BranchStatus(metadata[Key.BRANCH_STATUS]),
            metadata[Key.STATUS_MESSAGE],
            checkpoint[TensorGroup.BRANCH],
            metadata[Key.CLASS_FRACTIONS],
            metadata.get(Key.LABEL_FREE_FAILURE),
        )


class AdaptationTask(Task):
    """BatchNorm keeps the source statistics throughout. Target batch statistics would treat other
    class proportions as a domain shift, and would depend on the world size."""

    STORED_NAMES = {
        "method": "method",
        "accepted_branch": "kept",
        "previous_predictions": "previous",
    }
    previous_predictions: Tensor

    def __init__(
        self,
        stage: str,
        method: Method,
        worker: Worker,
        *,
        learning_rate: float,
        probe: Probe | None = None,
        pretrained: bool = False,
    ) -> None:
        super().__init__(stage, method.problem.steps, anneal=method.anneal)
        self.method, self.probe, self.worker = method.to(worker.hardware.device), probe, worker
        datasets = (method.problem.source, method.problem.target)
        self.replayable = method.replayable and all(dataset.replayable for dataset in datasets)
        if train := method.problem.train_labels:
            method.branch.classifier.requires_grad_(True)
            self._label_cumulative_weights = compute_cumulative_weights(train.sample_weights.cpu())
            self._label_loss_weight = _LABEL_LOSS_WEIGHT * max(train.weight, _MIN_LABEL_WEIGHT)
        pretrained_parameters = set(method.branch.stages.parameters() if pretrained else ())
        trainable = [parameter for parameter in method.parameters() if parameter.requires_grad]
        self.optimizer = create_optimizer(
            [parameter for parameter in trainable if parameter not in pretrained_parameters],
            [parameter for parameter in trainable if parameter in pretrained_parameters],
            learning_rate,
            is_pretrained=True,
            betas=method.betas,
            weight_decay=method.weight_decay,
        )
        self.learning_rate_setting = f"adapt.learning_rate (currently {learning_rate})"
        if probe is not None:
            self.accepted_branch = copy.deepcopy(method.problem.source_model)
            self.register_buffer("previous_predictions", probe.source_outputs.predictions)
            self.extra_state = {
                Key.ACCEPTED_STEP: None,
                Key.BEST_CONSISTENCY: probe.source_outputs.consistency,
                Key.FAILURE_REASON: None,
            }
            if train:
                accuracy = train.measure_accuracy(self.accepted_branch)
                self.extra_state[Key.BEST_LABEL_ACCURACY] = accuracy

    def begin_round(self, steps: int, generator: torch.Generator) -> None:
        self.method.begin_round(steps, generator)

    def draw_inputs(self, step: int, generator: torch.Generator) -> StepInputs:
        problem = self.method.problem
        inputs = {
            name: torch.randint(len(dataset), (problem.batch_size,), generator=generator)
            for name, dataset in (("source_rows", problem.source), ("target_rows", problem.target))
        }
        inputs |= {"progress": torch.tensor(step / self.steps)} | self.method.draw(generator)
        if train := problem.train_labels:
            count, weights = problem.batch_size // 4 + 1, self._label_cumulative_weights
            inputs["label_rows"] = sample_weighted_indices(weights, count, generator)
            inputs["label_augmentation"] = train.images.sample_augmentation_params(count, generator)
        return inputs

    def compute_losses(
        self, inputs: StepInputs, step: int, generator: torch.Generator
    ) -> dict[str, Tensor]:
        progress = inputs["progress"] if self.method.replayable else step / self.steps
        indices = (inputs["source_rows"], inputs["target_rows"])
        losses = self.method.losses(Batch(*indices, step, progress, generator, inputs))
        if train := self.method.problem.train_labels:
            rows = inputs["label_rows"]
            logits = train.images.forward(self.method.branch, rows, inputs["label_augmentation"])
            loss = functional.cross_entropy(logits, train.labels[rows], label_smoothing=0.1)
            losses["label"] = self._label_loss_weight * loss
        return losses

    def end_round(self, completed_steps: int) -> dict[str, float]:
        interval = STEPS_PER_ROUND * max(1, self.steps // (STEPS_PER_ROUND * _VALIDATIONS_PER_RUN))
        if self.probe is None or (completed_steps % interval and completed_steps < self.steps):
            return {}
        probe, state = self.probe, self.extra_state
        outputs = probe.compute_outputs(self.method.branch)
        # The first checkpoint is expected to differ from the source model.
        previous = self.previous_predictions if completed_steps > interval else outputs.predictions
        train, branch = self.method.problem.train_labels, self.method.branch
        label_metrics = {"label_accuracy": train.measure_accuracy(branch)} if train else {}
        metrics = self.worker.group.broadcast_from_rank_zero(
            lambda: probe.compute_metrics(outputs, previous) | label_metrics
        )
        self.previous_predictions = outputs.predictions
        state[Key.FAILURE_REASON] = get_failure_reason(
            metrics, state[Key.BEST_CONSISTENCY], state.get(Key.BEST_LABEL_ACCURACY, 0)
        )
        if state[Key.FAILURE_REASON] is None:
            self.accepted_branch.load_state_dict(self.method.branch.state_dict())
            state[Key.ACCEPTED_STEP] = completed_steps
            state[Key.BEST_CONSISTENCY] = max(state[Key.BEST_CONSISTENCY], metrics["consistency"])
            if train:
                best_accuracy = max(state[Key.BEST_LABEL_ACCURACY], metrics["label_accuracy"])
                state[Key.BEST_LABEL_ACCURACY] = best_accuracy
        return metrics


def run_adaptation(
    stage: str,
    method_type: type[Method],
    problem: Problem,
    reference_features: Tensor | None,
    settings: Adapt,
    worker: Worker,
    *,
    pretrained: bool,
) -> AdaptationResult:
    """`reference_features` are those of the labelled samples that are most like the domain, or
    None to adapt whatever the shift."""
    probe = Probe(problem)
    if settings.checks and reference_features is not None:
        shift = worker.group.broadcast_from_rank_zero(
            lambda: probe.measure_shift(reference_features)
        )
        if shift < MIN_SHIFT:
            reason = f"domain shift (AUC) is {shift:.3f}, below the minimum {MIN_SHIFT:.3f}"
            return AdaptationResult(BranchStatus.NO_SHIFT, f"not adapted: {reason}")
    with worker.fork_rng(stage):
        method = method_type(problem, copy.deepcopy(problem.source_model))
    task = AdaptationTask(
        stage,
        method,
        worker,
        learning_rate=(
            method.learning_rate if settings.learning_rate == "auto" else settings.learning_rate
        ),
        probe=probe if settings.checks and not problem.has_linear_head else None,
        pretrained=pretrained,
    )
    with fold_batch_norms(method.branch):
        fit(task, worker)
    method.requires_grad_(False)

    if problem.has_linear_head:
        branch, message, label_free_failure = _select_blend(
            method, worker, is_checked=settings.checks
        )
    else:
        (branch, message), label_free_failure = _select_checkpoint(task, probe), None
    outputs = probe.compute_outputs(branch) if branch else probe.source_outputs
    label_free_failure = worker.group.broadcast_from_rank_zero(
        lambda: probe.describe_collapse(outputs) or label_free_failure
    )
    if branch is None:
        return AdaptationResult(
            BranchStatus.FELL_BACK, message, label_free_failure=label_free_failure
        )
    state, fractions = get_stored_state(branch), outputs.class_fractions.tolist()
    return AdaptationResult(BranchStatus.ADAPTED, message, state, fractions, label_free_failure)


def _select_checkpoint(task: AdaptationTask, probe: Probe) -> tuple[Branch | None, str]:
    """Return the last checkpoint that passed the checks, calibrated, and a status message."""
    branch, message = task.method.branch, _UNCHECKED_MESSAGE
    if task.probe:
        step, reason = task.extra_state[Key.ACCEPTED_STEP], task.extra_state[Key.FAILURE_REASON]
        if step is None:
            return None, f"fell back: {reason}"
        branch, message = task.accepted_branch, "adapted: the last checkpoint passed every check"
        if reason:
            message = f"adapted up to step {step} of {task.steps}: later, {reason}"
    outputs = probe.compute_outputs(branch.requires_grad_(False))
    calibrate_branch(branch, outputs.logits, probe.estimate_labels(outputs))
    return branch, message


def _select_blend(
    method: Method, worker: Worker, *, is_checked: bool
) -> tuple[Branch | None, str, str | None]:
    """Return the best blend, calibrated, a status message, and any reason to distrust it."""
    reference = PseudoLabelReference(method.problem)
    weights = BLEND_WEIGHTS if is_checked else (1.0,)
    blends = {weight: reference.measure_blend(method.branch, weight) for weight in weights}
    agreements, label_accuracies = worker.group.broadcast_from_rank_zero(
        lambda: (
            {weight: blend.agreement for weight, blend in blends.items()},
            {weight: blend.label_accuracy for weight, blend in blends.items()},
        )
    )
    weight = select_blend_weight(agreements, label_accuracies)
    label_free_failure = reference.describe_ambiguity(agreements[weight])
    blends[weight].calibrate_branch()
    if not is_checked:
        return blends[weight].branch, _UNCHECKED_MESSAGE, label_free_failure
    comparison = (
        f"agreement with the pseudo-labels is {agreements[weight or 1.0]:.3f}, "
        f"and the source model's is {agreements[0.0]:.3f}"
    )
    if weight == 0:
        return None, f"fell back: {comparison}", label_free_failure
    blend = "" if weight == 1 else f", blended with {1 - weight:.0%} of the source model"
    return blends[weight].branch, f"adapted{blend}: {comparison}", label_free_failure
