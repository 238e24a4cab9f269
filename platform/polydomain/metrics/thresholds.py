"""Selection of a binary decision threshold for a target error rate."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, logit

from polydomain.errors import PolydomainError

# 0.29 * 100 is 28.999... in floating point, and must still allow 29 rejections.
_ROUNDING_TOLERANCE = 1e-9
_SCORE_EPSILON = 1e-7
_MIN_SEPARATION = 4.0
"""In within-group standard deviations. The two halves of a Gaussian are 2.7 apart."""
_MIN_AGREEMENT = 0.9
_MIN_GROUP_SIZE = 10


def threshold_for_bpcer(bona_fide_scores: ArrayLike, bpcer: float) -> float:
    """The lowest threshold that rejects at most `bpcer` of these bona fide images.

    An image is classified as an attack when its score is strictly above the threshold.

    >>> threshold_for_bpcer([0.1, 0.2, 0.3, 0.9], bpcer=0.25)
    0.3
    """
    if not 0 < bpcer < 1:
        raise PolydomainError(f"BPCER must be above 0 and below 1 (0.01 is 1%); got {bpcer}.")
    scores = np.sort(np.asarray(bona_fide_scores, dtype=np.float64), axis=None)
    if not np.isfinite(scores).all():
        raise PolydomainError("Cannot set a threshold: some bona fide scores are not finite.")
    max_rejection_count = math.floor(bpcer * len(scores) + _ROUNDING_TOLERANCE)
    if max_rejection_count == 0:
        min_sample_count = math.ceil((1 - _ROUNDING_TOLERANCE) / bpcer)
        raise PolydomainError(
            f"A BPCER of {bpcer:g} needs at least {min_sample_count} bona fide images to measure; "
            f"got {len(scores)}. Add images or increase the target BPCER."
        )
    return float(scores[max(len(scores) - 1 - max_rejection_count, 0)])


def count_required_labels(bpcer: float, confidence: float) -> int:
    """The fewest bona fide images whose largest score holds `bpcer` at `confidence`.

    >>> count_required_labels(0.05, 0.95)
    59
    """
    return math.ceil(math.log(1 - confidence) / math.log(1 - bpcer))


def fit_confident_threshold(bona_fide_scores: np.ndarray, bpcer: float, confidence: float) -> float:
    """The lowest of the scores that rejects at most `bpcer` of their population, at `confidence`.

    This is a distribution-free tolerance bound. With fewer scores than `count_required_labels`, it
    is the largest one.
    """
    count = len(bona_fide_scores)
    is_allowed = bdtr(np.arange(1, count), count, bpcer) <= 1 - confidence
    return float(np.sort(bona_fide_scores)[count - 1 - is_allowed.sum()])


def fit_unlabelled_threshold(
    scores: np.ndarray, source_scores: np.ndarray, bpcer: float
) -> tuple[float, bool]:
    """Return the threshold that rejects `bpcer` of the lower of two Gaussian components of the
    scores' logits, and whether that component is established to be the bona fide images.

    Self-training makes any scores bimodal. So the evidence comes from `source_scores`, which an
    unadapted model gave the same images: it must separate the components, on the correct sides.
    """
    from sklearn.mixture import GaussianMixture  # scikit-learn is slow to import.

    logits, source_logits = (
        logit(values.astype(np.float64).clip(_SCORE_EPSILON, 1 - _SCORE_EPSILON))
        for values in (scores, source_scores)
    )
    if not np.ptp(logits):
        return float(scores[0]), False
    mixture = GaussianMixture(2, covariance_type="tied", random_state=0).fit(logits[:, None])
    weights = mixture.predict_proba(logits[:, None])[:, mixture.means_.argmin()]
    threshold = float(np.quantile(scores, 1 - bpcer, weights=weights, method="inverted_cdf"))
    lower, upper = source_logits[weights >= 0.5], source_logits[weights < 0.5]
    if min(len(lower), len(upper)) < _MIN_GROUP_SIZE:
        return threshold, False
    pooled_std = math.sqrt((lower.var() + upper.var()) / 2)
    is_separated = upper.mean() - lower.mean() >= _MIN_SEPARATION * pooled_std
    agreement = min((lower < 0).mean(), (upper > 0).mean())
    return threshold, bool(is_separated and agreement >= _MIN_AGREEMENT)
