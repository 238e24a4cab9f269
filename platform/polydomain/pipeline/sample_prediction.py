"""Run a `Predictor` on a job's samples, reusing their cached features and points."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polydomain.inference.predictor import Predictor
from polydomain.models.branch import Branch
from polydomain.models.router import NOVEL
from polydomain.pipeline.stages.discover import DiscoveryResult
from polydomain.pipeline.stages.embed import EmbeddedSamples


@dataclass(frozen=True)
class SamplePredictions:
    """One row for each of some samples, in the job's order."""

    indices: np.ndarray
    labels: np.ndarray
    domain_ids: np.ndarray
    probabilities: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def select_rows(self, mask: np.ndarray) -> Self:
        return type(self)(*(column[mask] for column in vars(self).values()))

    @property
    def is_top_class_correct(self) -> np.ndarray:
        """Whatever the decision threshold."""
        return self.probabilities.argmax(1) == self.labels


def predict_samples(
    predictor: Predictor,
    embedded: EmbeddedSamples,
    discovery: DiscoveryResult,
    indices: Tensor,
    all_labels: np.ndarray,
) -> SamplePredictions:
    """Route and classify as serving does. `all_labels` has a row for each of the job's samples."""
    domain_ids = route_samples(predictor, embedded, discovery, indices)
    probabilities = classify_samples(predictor, embedded, indices, domain_ids)
    rows = indices.numpy()
    return SamplePredictions(rows, all_labels[rows], domain_ids.numpy(), probabilities)


def route_samples(
    predictor: Predictor, embedded: EmbeddedSamples, discovery: DiscoveryResult, indices: Tensor
) -> Tensor:
    """Return the domain ids that serving gives these samples. Every rank gets the same ids."""
    statistics, given_ids = embedded.pixel_statistics, discovery.domain_ids[indices]
    # A base model lacks the domains that its update adds.
    given_ids[given_ids >= len(predictor.manifest.domains)] = NOVEL
    return embedded.loader.worker.group.broadcast_from_rank_zero(
        lambda: predictor.route(
            embedded.points[indices],
            None if statistics is None else statistics[indices],
            given_ids if predictor.manifest.domains_given else None,
        ).cpu()
    )


def classify_samples(
    predictor: Predictor, embedded: EmbeddedSamples, indices: Tensor, domain_ids: Tensor
) -> np.ndarray:
    """Return each sample's class probabilities, from the branch of its entry in `domain_ids`."""
    probabilities = torch.empty(len(indices), len(predictor.manifest.classes))
    for domain_id in domain_ids.unique().tolist():
        classify, mask = partial(_classify_domain, predictor, domain_id), domain_ids == domain_id
        probabilities[mask] = embedded.loader.infer(classify, indices[mask]).cpu()
    return probabilities.numpy()


@torch.no_grad()
def run_branch(branch: Branch, embedded: EmbeddedSamples, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the samples' normalized features and class probabilities."""
    features = embedded.loader.infer(branch.encode, indices)
    probabilities = branch.to_probabilities(branch.classify(features))
    return functional.normalize(features).cpu(), probabilities.cpu()


def _classify_domain(predictor: Predictor, domain_id: int, features: Tensor) -> Tensor:
    return predictor.classify_domain(features, domain_id).probabilities
