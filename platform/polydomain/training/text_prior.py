"""Class names as a prior: the zero-shot classifier of their text embeddings joins the probe."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from polydomain.models.backbones.necks import AdapterNeck
from polydomain.models.branch import Branch

_LOGIT_SCALE = 112.0
"""SigLIP 2's own factor from cosine similarity to logits."""
_MIN_ALIGNMENT = 0.08
"""Unrelated text aligns with a class at 0 ± 0.04. With few classes, the minimum is up to double."""
_MISMATCH_MARGIN = 0.15
_MAX_MISMATCHED_FRACTION = 0.05


def measure_alignment(class_means: Tensor, text_embeddings: Tensor) -> Tensor:
    """Return the cosine similarity of each class's mean feature (rows) and each class's text
    embedding (columns), both centered over the classes."""
    is_text_column = text_embeddings.any(0)  # Another tower's columns would only dilute it.
    means, texts = (
        functional.normalize((values - values.mean(0))[:, is_text_column])
        for values in (class_means, text_embeddings)
    )
    return means @ texts.T


def find_mismatched_classes(alignment: Tensor) -> Tensor:
    """Return a mask of the classes that clearly match another class's text better than their own.

    The matching is one-to-one, so a text that suits many classes displaces none.
    """
    rows, columns = linear_sum_assignment(alignment.cpu().numpy(), maximize=True)
    return alignment[rows, columns] - alignment.diagonal() > _MISMATCH_MARGIN


def get_rejection_reason(alignment: Tensor, classes: list[str]) -> str | None:
    """Say why the classes' texts do not describe the source's images, if they do not."""
    is_mismatched = find_mismatched_classes(alignment)
    if is_mismatched.float().mean() > _MAX_MISMATCHED_FRACTION:
        return (
            f"{int(is_mismatched.sum())} of {len(classes)} classes match another class's name "
            f"better than their own, such as {classes[int(is_mismatched.int().argmax())]!r}"
        )
    mean = float(alignment.diagonal().mean())
    minimum = _MIN_ALIGNMENT * (1 + (len(classes) - 1) ** -0.5)
    if mean < minimum:
        return f"their alignment with the images is {mean:.3f}, below the minimum {minimum:.3f}"
    return None


@torch.no_grad()
def add_zero_shot_logits(branch: Branch, text_embeddings: Tensor, origin: Tensor) -> None:
    """Add the zero-shot classifier to the branch's. It gives the feature vector `origin` equal
    logits, so the mean of the class means removes the texts' bias towards some classes."""
    neck = branch.neck
    assert isinstance(neck, AdapterNeck)
    weights = _LOGIT_SCALE * (text_embeddings - text_embeddings.mean(0))
    branch.classifier.weight.add_(weights / neck.scale)
    branch.classifier.bias.add_(weights @ (neck.mean - origin))
