"""Gaussian class clusters that stand in for pretrained features, with a linear probe of them."""

import numpy as np
import torch
from torch.nn import functional

from polydomain.config.schema import Augment
from polydomain.methods.base import Problem
from polydomain.models.backbones.necks import AdapterNeck
from polydomain.models.branch import Branch
from polydomain.training.array_store import ArrayStore
from polydomain.training.batch_loader import BatchLoader

FEATURE_DIM = 32
CLASS_DISTANCE = 6.0


def sample_features(class_sizes, seed=0):
    """Return features and labels. Class c is centered on axis c, with unit noise."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.repeat_interleave(torch.tensor(class_sizes))
    labels = labels[torch.randperm(len(labels), generator=generator)]
    noise = torch.randn(len(labels), FEATURE_DIM, generator=generator)
    return CLASS_DISTANCE * functional.one_hot(labels, FEATURE_DIM) + noise, labels


def create_offset(axis, length):
    return length * functional.one_hot(torch.tensor(axis), FEATURE_DIM)


def create_probe(class_count):
    """Its logits are the first `class_count` features."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        probe = Branch([], AdapterNeck(FEATURE_DIM), FEATURE_DIM, class_count).requires_grad_(False)
    probe.classifier.weight.copy_(torch.eye(class_count, FEATURE_DIM))
    probe.classifier.bias.zero_()
    return probe


def create_feature_problem(worker, target, class_count, **options):
    device = worker.hardware.device

    def create_loader(features):
        files = [(features.numpy, len(features))]
        store = ArrayStore(files, np.arange(len(features)), 2**30, device)
        return BatchLoader(store, None, torch.arange(len(features)), Augment(), worker, 2048)

    source, labels = sample_features([40] * class_count, seed=99)
    return Problem(
        source_model=create_probe(class_count).to(device),
        source=create_loader(source),
        source_labels=labels.to(device),
        source_prior=torch.full((class_count,), 1 / class_count, device=device),
        target=create_loader(target),
        steps=100,
        batch_size=64,
        **options,
    )


def compute_accuracy(scores, labels):
    return float((scores.argmax(1).cpu() == labels).float().mean())
