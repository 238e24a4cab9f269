"""The check of a branch with a linear head: blend it with the source model, as far as the
propagated pseudo-labels favor that."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from polydomain.methods.base import Problem
from polydomain.metrics.calibration import fit_temperature_to_accuracy
from polydomain.models.branch import Branch
from polydomain.training.validation import LABEL_ACCURACY_TOLERANCE

BLEND_WEIGHTS = (1.0, 0.75, 0.5, 0.25, 0.0)
_AGREEMENT_TOLERANCE = 0.002
"""Within it, the blend that is nearer to the adapted branch is kept."""
_MIN_AGREEMENT_ABOVE_CHANCE = 0.4


@dataclass(frozen=True)
class Blend:
    branch: Branch
    logits: Tensor
    """For the reference samples."""
    agreement: float
    """The accuracy of `logits` if the pseudo-labels' probabilities were right."""
    label_accuracy: float

    def calibrate_branch(self) -> None:
        temperature = fit_temperature_to_accuracy(self.logits.cpu().numpy(), self.agreement)
        self.branch.temperature.fill_(temperature)


class PseudoLabelReference:
    """A fixed sample of the target domain, with its propagated pseudo-labels."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._probabilities = problem, problem.leading_pseudo_labels

    def measure_blend(self, branch: Branch, weight: float) -> Blend:
        blend = blend_branches(self._problem.source_model, branch, weight)
        logits = self._problem.target.infer(blend, torch.arange(len(self._probabilities)))
        agreement = self._probabilities.gather(1, logits.argmax(1, keepdim=True)).mean()
        train = self._problem.train_labels
        return Blend(blend, logits, float(agreement), train.measure_accuracy(blend) if train else 0)

    def describe_ambiguity(self, agreement: float) -> str | None:
        """Say so if `agreement` is too near chance for the predictions to be of use."""
        chance = 1 / self._problem.class_count
        minimum = chance + _MIN_AGREEMENT_ABOVE_CHANCE * (1 - chance)
        if agreement >= minimum:
            return None
        return (
            "its images do not cluster by class: agreement with the pseudo-labels is "
            f"{agreement:.3f}, below the minimum {minimum:.3f}"
        )


def select_blend_weight(
    agreements: dict[float, float], label_accuracies: dict[float, float]
) -> float:
    """Select among the weights that fit the train labels about as well as any."""
    min_accuracy = max(label_accuracies.values()) - LABEL_ACCURACY_TOLERANCE
    agreements = {
        w: value for w, value in agreements.items() if label_accuracies[w] >= min_accuracy
    }
    minimum = max(agreements.values()) - _AGREEMENT_TOLERANCE
    return max(weight for weight, agreement in agreements.items() if agreement >= minimum)


@torch.no_grad()
def blend_branches(source_model: Branch, branch: Branch, weight: float) -> Branch:
    """Interpolate the parameters: `weight` 0 gives `source_model`, and 1 gives `branch`."""
    blend = copy.deepcopy(source_model)
    for parameter, adapted in zip(blend.parameters(), branch.parameters(), strict=True):
        parameter.lerp_(adapted, weight)
    return blend
