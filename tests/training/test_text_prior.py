"""Class names count only if the source confirms them."""

import pytest
import torch
from torch.nn import functional

from polydomain.models.backbones.necks import AdapterNeck
from polydomain.models.branch import Branch
from polydomain.training.text_prior import (
    add_zero_shot_logits,
    find_mismatched_classes,
    get_rejection_reason,
    measure_alignment,
)

DIM = 768


def create_embeddings(class_count, seed=0):
    """Return class means, and texts that align with them at about 0.4, as real names do."""
    generator = torch.Generator().manual_seed(seed)
    means, noise = torch.randn(2, class_count, DIM, generator=generator)
    return functional.normalize(means + 2), functional.normalize(means + 2.2 * noise - 1)


def get_reason(means, texts):
    return get_rejection_reason(
        measure_alignment(means, texts), [f"c{i}" for i in range(len(means))]
    )


@pytest.mark.parametrize("class_count", [2, 7, 31])
def test_descriptive_names_are_used(class_count):
    assert get_reason(*create_embeddings(class_count)) is None


@pytest.mark.parametrize("seed", range(1, 6))
@pytest.mark.parametrize("class_count", [2, 7, 31])
def test_unrelated_names_are_rejected(class_count, seed):
    assert get_reason(create_embeddings(class_count)[0], create_embeddings(class_count, seed)[1])


@pytest.mark.parametrize("class_count", [2, 7, 31])
def test_one_swapped_pair_rejects_the_names(class_count):
    means, texts = create_embeddings(class_count)
    texts[[0, 1]] = texts[[1, 0]]
    assert get_reason(means, texts).startswith(f"2 of {class_count} classes match another")


def test_among_many_classes_only_the_swapped_pair_is_mismatched():
    means, texts = create_embeddings(100)
    texts[[3, 8]] = texts[[8, 3]]
    assert get_reason(means, texts) is None
    mismatched = find_mismatched_classes(measure_alignment(means, texts))
    assert mismatched.nonzero().flatten().tolist() == [3, 8]


@torch.no_grad()
def test_branch_gains_the_scaled_similarities_to_the_texts():
    means, texts = create_embeddings(4)
    branch, origin = Branch([], AdapterNeck(DIM), DIM, 4), means[:2].mean(0)
    branch.neck.fit_statistics(means)
    logits = branch(means)
    add_zero_shot_logits(branch, texts, origin)
    expected = 112 * (means - origin) @ (texts - texts.mean(0)).T
    torch.testing.assert_close(branch(means) - logits, expected, atol=1e-3, rtol=0)
