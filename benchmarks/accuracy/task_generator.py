"""Small random adaptation tasks, which vary the data, classes, class shares, sizes and backbone."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

DOMAINS = {
    "pacs": ("photo", "art_painting", "cartoon", "sketch"),
    "office31": ("amazon", "dslr", "webcam"),
    "plants": ("plantvillage", "plantdoc"),
    "blood-cells": ("barcelona", "bccd", "jiangxi"),
    "nyud-objects": ("rgb", "depth"),
}
BACKBONES = ("auto", "dinov2", "resnet18.tv_in1k")

_DATA_SET_PROBABILITIES = (0.4, 0.24, 0.12, 0.12, 0.12)
"""Roughly in proportion to the number of domain pairs."""
_SHARE_CONCENTRATIONS = (0.4, 1, 4, 100)
"""Of the Dirichlet distribution of the target's class shares, from very skewed to balanced."""
_SOURCE_CLASS_SIZES = (15, 40, 150)
_MIN_SOURCE_CLASS_SIZE = 6
_MIN_TARGET_SIZE, _MAX_TARGET_SIZE = 150, 600


@dataclass(frozen=True)
class GeneratedTask:
    data_set: str
    source: str
    target: str
    backbone: str
    source_indices: np.ndarray
    target_indices: np.ndarray


def generate_task(seed: int, read_labels: Callable[[str], np.ndarray]) -> GeneratedTask:
    """`read_labels` maps a name such as `pacs/photo` to that domain's labels."""
    generator = np.random.default_rng(seed)
    data_set = str(generator.choice(list(DOMAINS), p=_DATA_SET_PROBABILITIES))
    while True:
        source, target = map(str, generator.choice(DOMAINS[data_set], 2, replace=False))
        source_labels, target_labels = (read_labels(f"{data_set}/{d}") for d in (source, target))
        names, counts = np.unique(source_labels, return_counts=True)
        names = names[counts >= _MIN_SOURCE_CLASS_SIZE]
        classes = generator.choice(names, generator.integers(2, len(names) + 1), replace=False)
        shares = generator.dirichlet([generator.choice(_SHARE_CONCENTRATIONS)] * len(classes))
        target_counts = generator.multinomial(
            generator.integers(_MIN_TARGET_SIZE, _MAX_TARGET_SIZE), shares
        )
        source_counts = np.full(len(classes), generator.choice(_SOURCE_CLASS_SIZES))
        source_indices = _sample_classes(source_labels, classes, source_counts, generator)
        target_indices = _sample_classes(target_labels, classes, target_counts, generator)
        if len(target_indices) >= _MIN_TARGET_SIZE:
            backbone = BACKBONES[seed % len(BACKBONES)]
            return GeneratedTask(data_set, source, target, backbone, source_indices, target_indices)


def _sample_classes(
    labels: np.ndarray, classes: np.ndarray, counts: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Return the indices of up to `counts` rows of each class, in random order."""
    by_class = [
        generator.permutation(np.flatnonzero(labels == name))[:count]
        for name, count in zip(classes, counts, strict=True)
    ]
    return generator.permutation(np.concatenate(by_class))
