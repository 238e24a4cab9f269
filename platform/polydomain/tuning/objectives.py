"""The objectives that score a trial. None uses an audit label."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polydomain.data.sample_table import Purpose, SampleTable
from polydomain.errors import PolydomainError
from polydomain.models.router import NOVEL
from polydomain.pipeline.job import Job
from polydomain.pipeline.sample_prediction import SamplePredictions
from polydomain.pipeline.stages.embed import EmbeddedSamples
from polydomain.training.array_store import select_indices

LABEL_FREE, CROSS_VALIDATED = "label-free", "cross-validated score"

type Classify = Callable[[Tensor], Tensor]
"""Maps sample indices to predicted class indices."""

_SAMPLE_SIZE = 8000
_SILHOUETTE_SAMPLE_SIZE = 1500
_MIN_GROUP_SIZE, _MIN_TRAIN_LABELS = 10, 15
_REFERENCE_SAMPLE_SIZE, _REFERENCE_WEIGHT = 2000, 0.6
_FEATURE_RIDGE, _STYLE_RIDGE = 0.1, 0.01
_LEAK_WEIGHT = _SILHOUETTE_WEIGHT = 0.3


def has_label_objective(samples: SampleTable) -> bool:
    return bool(samples.has_train_label.sum() >= _MIN_TRAIN_LABELS)


def select_objective(job: Job) -> str:
    samples = job.samples
    if not samples.is_labelled.any():
        raise PolydomainError("A search scores its trials with labelled images. Set data.source.")
    if job.cross_validates_labels:
        return CROSS_VALIDATED
    min_target_count = max(2, job.config.discovery.min_support)
    if (~samples.is_labelled).sum() >= min_target_count:
        return LABEL_FREE
    if not samples.is_holdout.any():
        advice = "Add labelled images" if job.config.data.holdout else "Raise data.holdout"
        raise PolydomainError(
            f"A search needs a target of at least {min_target_count:,} images, or held-out "
            f"labelled images. {advice}."
        )
    return "held-out accuracy" if job.config.tune.objective == "mean" else "worst-domain accuracy"


def compute_holdout_scores(job: Job, classify: Classify, groups: np.ndarray) -> dict[str, float]:
    indices = select_indices(job.samples.is_holdout)
    is_correct = classify(indices).numpy() == job.samples.labels[indices.numpy()]
    worst_accuracy = _compute_worst_mean(is_correct, groups[indices.numpy()])
    score = float(is_correct.mean()) if job.config.tune.objective == "mean" else worst_accuracy
    return {"score": score, "holdout/worst_domain_accuracy": worst_accuracy}


def select_reference_indices(samples: SampleTable) -> Tensor:
    """Return the unlabelled samples on which trials are compared with the defaults. There are none
    unless `select` chose some labels."""
    has_selected_labels = (samples.purposes == Purpose.TRAIN).any()
    mask = ~samples.is_labelled & ~samples.has_train_label & has_selected_labels
    return select_indices(mask, _REFERENCE_SAMPLE_SIZE)


def compute_label_scores(
    job: Job,
    out_of_fold: SamplePredictions,
    groups: np.ndarray,
    classify: Classify,
    default_probabilities: np.ndarray,
) -> dict[str, float]:
    """A label scores the mean of its correctness and its class's probability, since accuracy alone
    has many ties.

    `select` takes the images that the defaults find hardest, where almost any other model scores
    better. So the other images count too, with `default_probabilities` in place of labels.
    """
    is_correct = out_of_fold.is_top_class_correct
    probabilities = out_of_fold.probabilities[np.arange(len(out_of_fold)), out_of_fold.labels]
    scores = (is_correct + probabilities) / 2
    is_mean = job.config.tune.objective == "mean"
    score = scores.mean() if is_mean else _compute_worst_mean(scores, groups[out_of_fold.indices])
    metrics = {"cross_validated_accuracy": float(is_correct.mean())}
    if len(indices := select_reference_indices(job.samples)):
        agreement = default_probabilities[np.arange(len(indices)), classify(indices).numpy()].mean()
        selected_fraction = np.mean(job.samples.purposes[out_of_fold.indices] == Purpose.TRAIN)
        score += _REFERENCE_WEIGHT * selected_fraction * (agreement - score)
        metrics["default_agreement"] = float(agreement)
    return {"score": float(score), **metrics}


def _compute_worst_mean(values: np.ndarray, groups: np.ndarray) -> float:
    """All trials share `groups`, so that none can hide its worst domain by merging it."""
    names, sizes = np.unique(groups[groups != NOVEL], return_counts=True)
    means = [values[groups == name].mean() for name in names[sizes >= _MIN_GROUP_SIZE]]
    return float(min(means, default=values.mean()))


class LabelFreeScore:
    """No term is one that adaptation optimises. They use the source model's features and
    style points, which all trials share."""

    def __init__(self, job: Job, embedded: EmbeddedSamples) -> None:
        index_sets = [
            select_indices(mask, _SAMPLE_SIZE)
            for mask in (job.samples.is_labelled, ~job.samples.is_labelled)
        ]
        stages = embedded.network.general.stages
        self._source, self._target = (
            embedded.loader.infer(stages, indices).cpu() for indices in index_sets
        )
        self._labels, self._class_count = (
            torch.tensor(job.samples.labels)[index_sets[0]],
            len(job.classes),
        )
        self._indices, self._points = index_sets[1], embedded.points[index_sets[1]]

    def __call__(self, classify: Classify, silhouette: float) -> dict[str, float]:
        predictions, class_count = classify(self._indices), self._class_count
        reverse = compute_reverse_validation(
            self._source, self._labels, self._target, predictions, class_count
        )
        leak = compute_style_leak(self._points, predictions, class_count)
        score = reverse - _LEAK_WEIGHT * leak + _SILHOUETTE_WEIGHT * silhouette
        return {"score": score, "reverse_validation": reverse, "style_leak": leak}


def compute_reverse_validation(
    source: Tensor, labels: Tensor, target: Tensor, predictions: Tensor, class_count: int
) -> float:
    """Fit a ridge regression to the target `predictions`, and return the correlation of its
    outputs on the source with the source `labels`."""
    weights = _solve_ridge(
        _center(target), _center_one_hot(predictions, class_count), _FEATURE_RIDGE
    )
    predicted, expected = _center(source) @ weights, _center_one_hot(labels, class_count)
    return float(functional.cosine_similarity(predicted, expected).mean())


def compute_style_leak(points: Tensor, predictions: Tensor, class_count: int) -> float:
    """Return the fraction of the variance of `predictions` that style alone explains. It is high
    for a model that predicts domains instead of classes."""
    points, indicators = _center(points), _center_one_hot(predictions, class_count)
    if not indicators.any():
        return 1.0
    explained = points @ _solve_ridge(points, indicators, _STYLE_RIDGE)
    return float(explained.square().sum() / indicators.square().sum())


def compute_silhouette(points: Tensor, domain_ids: Tensor) -> float:
    """Return the mean silhouette coefficient; 0 for one domain. Importing scikit-learn would cost
    every trial process a second."""
    points, domain_ids = points[:_SILHOUETTE_SAMPLE_SIZE], domain_ids[:_SILHOUETTE_SAMPLE_SIZE]
    points, domain_ids = points[domain_ids != NOVEL], domain_ids[domain_ids != NOVEL]
    present, domain_ids = domain_ids.unique(return_inverse=True)
    if len(present) < 2:
        return 0.0
    one_hot = functional.one_hot(domain_ids).float()
    means = torch.cdist(points, points) @ one_hot / (one_hot.sum(0) - one_hot).clamp_min(1)
    intra_distance, inter_distance = (
        means[one_hot.bool()],
        means.masked_fill(one_hot.bool(), torch.inf).amin(1),
    )
    coefficients = (
        (inter_distance - intra_distance) / torch.maximum(intra_distance, inter_distance)
    ).nan_to_num()
    return float((coefficients * (one_hot.sum(0)[domain_ids] > 1)).mean())


def _center(values: Tensor) -> Tensor:
    return values - values.mean(0)


def _center_one_hot(labels: Tensor, class_count: int) -> Tensor:
    return _center(functional.one_hot(labels, class_count).float())


def _solve_ridge(inputs: Tensor, outputs: Tensor, strength: float) -> Tensor:
    gram = inputs.T @ inputs
    penalty = (strength * gram.diagonal().mean() + 1e-6) * torch.eye(len(gram))
    return torch.linalg.solve(gram + penalty, inputs.T @ outputs)
