"""Checks of an adapted branch. All but one need no target label."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from polydomain.methods.base import Problem
from polydomain.methods.pseudo_labels import (
    compute_class_means,
    find_nearest_neighbors,
    reduce_dimensions,
)
from polydomain.models.branch import Branch

MIN_SHIFT = 0.7
_PROBE_SIZE = 2000
_MIN_VARIETY = 0.6
_MIN_AGREEMENT = 0.25
_MIN_STABILITY = 0.8
_CONSISTENCY_TOLERANCE = 0.02
LABEL_ACCURACY_TOLERANCE = 0.05
_MINORITY_FRACTION = 0.15
_MIN_SEPARATION = 3.0
_COLLAPSE_FRACTION, _SKEWED_PRIOR_FRACTION = 0.88, 0.75
_MAX_OFFSET = 0.8
"""A smaller shift of pretrained features does not move a whole domain into another class."""
_MIN_MINORITY_COUNT, _MIN_MINORITY_DISTANCE = 3, 4
"""In standard deviations of the majority's scores, beyond where its own tail has its mean."""


@dataclass(frozen=True)
class ProbeOutputs:
    """One branch's outputs on the probe samples."""

    logits: Tensor
    neighbor_indices: Tensor
    """Each sample's nearest neighbors, by the features that enter the branch's neck."""

    @property
    def predictions(self) -> Tensor:
        return self.logits.argmax(1)

    @property
    def class_fractions(self) -> Tensor:
        return self.predictions.bincount(minlength=self.logits.shape[1]) / len(self.logits)

    @property
    def effective_class_count(self) -> float:
        return float(torch.special.entr(self.class_fractions).sum().exp())

    @property
    def consistency(self) -> float:
        """The rate at which neighbors get the same class, corrected for chance."""
        predictions = self.predictions
        observed = (predictions[self.neighbor_indices] == predictions[:, None]).float().mean()
        chance = self.class_fractions.square().sum()
        return float((observed - chance) / (1 - chance + 1e-6))


class Probe:
    """A fixed sample of the target domain, with the source model's outputs on it."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._indices = torch.arange(min(_PROBE_SIZE, len(problem.target)))
        self._features = problem.target.infer(problem.source_model.stages, self._indices)
        neighbor_indices = find_nearest_neighbors(self._features)
        self.source_outputs = _classify(problem.source_model, self._features, neighbor_indices)

    def compute_outputs(self, branch: Branch) -> ProbeOutputs:
        if not len(branch.stages):
            return _classify(branch, self._features, self.source_outputs.neighbor_indices)
        features = self._problem.target.infer(branch.stages, self._indices)
        return _classify(branch, features, find_nearest_neighbors(features))

    def estimate_labels(self, outputs: ProbeOutputs) -> Tensor:
        """Return the source model's prediction for each sample's neighborhood. The branch's own
        would stay consistent even where a whole cluster is misclassified."""
        probabilities = self.source_outputs.logits.softmax(1)
        return (probabilities + probabilities[outputs.neighbor_indices].sum(1)).argmax(1)

    def measure_shift(self, source_features: Tensor) -> float:
        """Return the AUC of a linear discriminant between the probe samples and `source_features`,
        both centered by predicted class: 0.5 for no shift, 1 for separable domains."""
        model = self._problem.source_model
        source_classes = model.classify(model.neck(source_features)).argmax(1)
        source, target = reduce_dimensions(source_features, self._features)
        one_hot = functional.one_hot(source_classes, self._problem.class_count).float()
        means = compute_class_means(source, one_hot)
        source = source - means[source_classes]
        target = target - means[self.source_outputs.predictions]
        covariance = (source[::2].T.cov(correction=0) + target[::2].T.cov(correction=0)) / 2
        covariance += torch.diag((covariance.diagonal().mean() + 1e-6).expand(len(covariance)))
        direction = torch.linalg.solve(covariance, target[::2].mean(0) - source[::2].mean(0))
        margins = (target[1::2] @ direction)[:, None] - source[1::2] @ direction
        return float((margins > 0).float().mean().nan_to_num())

    def compute_metrics(
        self, outputs: ProbeOutputs, previous_predictions: Tensor
    ) -> dict[str, float]:
        """`previous_predictions` are those of the preceding checkpoint."""
        source, predictions = self.source_outputs, outputs.predictions
        confidence = source.logits.softmax(1).amax(1)
        is_confident = confidence >= confidence.median()
        metrics = {
            "variety": outputs.effective_class_count / source.effective_class_count,
            "agreement": float((predictions == source.predictions)[is_confident].float().mean()),
            "stability": float((predictions == previous_predictions).float().mean()),
            "consistency": outputs.consistency,
        }
        minority_fraction = min(source.class_fractions.min(), outputs.class_fractions.min())
        if self._problem.class_count == 2 and minority_fraction < _MINORITY_FRACTION:
            metrics["separation"] = self._measure_separation(predictions)
        return metrics

    def describe_collapse(self, outputs: ProbeOutputs) -> str | None:
        """Say so if `outputs` are nearly all one class, and nothing shows that the domain is."""
        problem = self._problem
        fraction, majority = outputs.class_fractions.max(0)
        prior = problem.source_prior if problem.class_prior is None else problem.class_prior
        if fraction < _COLLAPSE_FRACTION or prior[majority] >= _SKEWED_PRIOR_FRACTION:
            return None
        train = problem.train_labels
        if train and (train.labels[train.is_in_domain] == majority).float().mean() >= 0.5:
            return None
        if problem.has_linear_head and self._measure_offset() <= _MAX_OFFSET:
            return None
        is_majority = outputs.predictions == majority
        scores = self.source_outputs.logits.diff().flatten()
        if problem.class_count == 2 and (~is_majority).sum() >= _MIN_MINORITY_COUNT:
            distance = (scores[~is_majority].mean() - scores[is_majority].mean()).abs()
            if distance >= _MIN_MINORITY_DISTANCE * scores[is_majority].std():
                return None
        return (
            f"the model gives {fraction:.0%} of its images one class, which has "
            f"{prior[majority]:.0%} of the expected proportions. If that is right, set "
            "adapt.class_prior"
        )

    def _measure_offset(self) -> float:
        """Return the distance from the domain's mean feature to the nearest linear combination of
        the source's class means, relative to the RMS radius of the source."""
        source, labels = self._problem.source_backbone_features, self._problem.source_labels
        means = compute_class_means(source, functional.one_hot(labels.long()).float())
        directions, offset = means - source.mean(0), self._features.mean(0) - source.mean(0)
        offset = offset - offset @ torch.linalg.pinv(directions, rtol=1e-3) @ directions
        return float(offset.norm() / source.var(0, correction=0).sum().sqrt())

    def _measure_separation(self, predictions: Tensor) -> float:
        """Return the distance between the two predicted classes in the source model's scores, in
        within-class standard deviations. A threshold through one Gaussian gives at most 2.7."""
        scores = self.source_outputs.logits.diff().flatten()
        negative, positive = scores[predictions == 0], scores[predictions == 1]
        if min(len(negative), len(positive)) < 2:
            return 0.0
        pooled_std = ((negative.var() + positive.var()) / 2).sqrt()
        return float(((positive.mean() - negative.mean()) / pooled_std).nan_to_num(posinf=100))


def get_failure_reason(
    metrics: dict[str, float], best_consistency: float, best_label_accuracy: float = 0
) -> str | None:
    """Describe the first check that `metrics` fail, with its value and its limit. A checkpoint that
    fits more train labels than any before it only needs to keep its class variety."""
    min_label_accuracy = best_label_accuracy - LABEL_ACCURACY_TOLERANCE
    checks = (
        ("variety", "class variety relative to the source model", _MIN_VARIETY),
        ("label_accuracy", "accuracy on the train labels", min_label_accuracy),
        ("agreement", "agreement with the source model's confident predictions", _MIN_AGREEMENT),
        ("separation", "class separation, with a rare class,", _MIN_SEPARATION),
        ("stability", "prediction stability between checkpoints", _MIN_STABILITY),
        ("consistency", "neighbor consistency", best_consistency - _CONSISTENCY_TOLERANCE),
    )
    fits_more_labels = metrics.get("label_accuracy", 0) > best_label_accuracy
    for name, description, minimum in checks[:1] if fits_more_labels else checks:
        if metrics.get(name, minimum) < minimum:
            return f"{description} is {metrics[name]:.3f}, below the minimum {minimum:.3f}"
    return None


@torch.no_grad()
def _classify(branch: Branch, features: Tensor, neighbor_indices: Tensor) -> ProbeOutputs:
    return ProbeOutputs(branch.classify(branch.neck(features)), neighbor_indices)
