import numpy as np
import pytest

from polydomain.documents import PATCH_SIDE
from polydomain.documents.crops import FORGED, GENUINE, IGNORED, DocumentPool
from polydomain.documents.fields import Box, find_portraits, find_text_lines
from polydomain.documents.template import Template
from polydomain.synthetic import artwork
from polydomain.synthetic.designs import VELDORIA
from tests.specimens import render_cards


def create_pool(documents, labels=IGNORED):
    documents = np.stack(documents)
    labels = np.broadcast_to(labels, len(documents))
    return DocumentPool(Template.from_documents(documents), documents, labels)


@pytest.fixture(scope="module")
def pool():
    return create_pool(render_cards(VELDORIA, 12))


def test_every_field_and_the_portrait_are_found(pool):
    lines = find_text_lines(pool.documents[0], pool.template.view.pixels)
    for index in range(len(artwork.FIELD_LABELS)):
        field = Box(*artwork.get_field_position(VELDORIA, index), 140, 23)
        assert any(field.contains(line) and line.width > 30 for line in lines)
    (portrait,) = find_portraits(pool.documents[..., 1])
    assert Box(*VELDORIA.portrait_position, *artwork.PORTRAIT_SIZE).contains(portrait)


def test_patches_are_labelled_forged_only_where_pixels_changed(pool):
    rng, original, forged_count = np.random.default_rng(0), pool.documents.copy(), 0
    for _ in range(200):
        crop = pool.draw_edited_crop(rng)
        difference = np.abs(
            crop.pixels.astype(int) - original[crop.document_index][crop.box.slices]
        )
        peaks = difference.reshape(6, PATCH_SIDE, 12, PATCH_SIDE, 3).mean(4).max((1, 3))
        assert (peaks[crop.targets == FORGED] > 15).all()
        assert (peaks[crop.targets == GENUINE] < 40).all()
        forged_count += (crop.targets == FORGED).any()
    assert forged_count > 170
    np.testing.assert_array_equal(pool.documents, original)


def test_labelled_forgeries_are_not_used_as_genuine_crops():
    pool, rng = (
        create_pool(render_cards(VELDORIA, 12), [GENUINE, FORGED] * 6),
        np.random.default_rng(0),
    )
    crops = [pool.draw_plain_crop(rng, np.ones(48 * 30)) for _ in range(50)]
    assert {crop.document_index % 2 for crop in crops} == {0}
    assert not any(crop.may_be_forged for crop in crops)


@pytest.mark.parametrize("shape", [(96, 96), (103, 111), (97, 300), (240, 103)])
@pytest.mark.parametrize("content", ["noise", "plain", "card"])
def test_any_pool_yields_whole_crops(shape, content):
    rng, (height, width) = np.random.default_rng(0), shape
    documents = {
        "noise": rng.integers(0, 256, (8, *shape, 3), np.uint8),
        "plain": np.zeros((8, *shape, 3), np.uint8),
        "card": [card[-height:, 300 - width : 300].copy() for card in render_cards(VELDORIA, 8)],
    }[content]
    pool = create_pool(documents)
    weights, last_patch = np.ones(pool.grid_shape).ravel(), np.prod(pool.grid_shape) - 1
    for _ in range(60):
        crops = (
            pool.draw_edited_crop(rng),
            pool.draw_plain_crop(rng, weights),
            pool.draw_suspect_crop(rng, np.array([0, last_patch] * 4)),
        )
        assert {crop.pixels.shape for crop in crops} == {(48, 96, 3)}
