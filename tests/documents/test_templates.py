import cv2
import numpy as np
import pytest

from polydomain.documents.aligner import Aligner
from polydomain.documents.fields import Box
from polydomain.documents.registration import View, list_corners, transform_points
from polydomain.documents.template import align_image
from polydomain.documents.type_search import find_templates
from polydomain.synthetic import artwork
from polydomain.synthetic.designs import CARD_SIZE, OSTRAVANE, QUILMARA, VELDORIA
from tests.data.photos import create_photo
from tests.specimens import render_cards, take_photo


def search(images, min_support=10):
    return find_templates(list(map(View, images)), min_support, 16, (480, 480))


@pytest.fixture(scope="module")
def templates():
    return search(render_cards(VELDORIA, 12) + render_cards(OSTRAVANE, 12))


def test_each_design_gets_one_template_of_the_cards_size(templates):
    assert [template.view.size for template in templates] == [CARD_SIZE] * 2
    for index, design in enumerate((VELDORIA, OSTRAVANE)):
        for card in render_cards(design, 4, seed=1):
            alignment = align_image(View(card), templates)
            assert alignment.template_index == index
            np.testing.assert_array_equal(alignment.homography, np.eye(3))


@pytest.mark.parametrize("quarter_turns", range(4))
def test_a_photo_is_aligned_within_a_pixel(templates, quarter_turns):
    rng = np.random.default_rng(quarter_turns)
    photo, quad = take_photo(render_cards(OSTRAVANE, 1, seed=2)[0], rng, quarter_turns)
    alignment = align_image(View(photo), templates)
    assert alignment.template_index == 1
    corners = transform_points(list_corners(0, 0, *CARD_SIZE), alignment.homography)
    assert np.abs(corners - quad).max() < 1


def test_other_images_match_no_template_and_stay_unchanged(templates):
    card = render_cards(VELDORIA, 1, seed=3)[0]
    half_card = np.full_like(card, 128)
    half_card[:, :192] = card[:, :192]
    noise = np.random.default_rng(0).integers(0, 256, card.shape, np.uint8)
    images = [*render_cards(QUILMARA, 2), half_card, noise, card[:, ::-1], card * 0, card * 0 + 128]
    aligned, alignments = Aligner(templates).align_batch(np.stack(images))
    assert [alignment.template_index for alignment in alignments] == [-1] * len(images)
    np.testing.assert_array_equal(aligned, images)


@pytest.mark.parametrize("shape", [(1, 1), (2, 400), (400, 3)])
def test_a_tiny_image_matches_no_template(templates, shape):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    assert align_image(View(pixels), templates) is None


@pytest.mark.parametrize("quarter_turns", [0, 1])
def test_a_template_from_photos_is_level_and_has_no_background(quarter_turns):
    rng = np.random.default_rng(0)
    cards = render_cards(VELDORIA, 14)
    (template,) = search([take_photo(card, rng, quarter_turns)[0] for card in cards])
    assert template.view.size == pytest.approx(CARD_SIZE, rel=0.06)


def test_a_template_shows_no_holders_text_even_if_one_holder_predominates():
    cards, rng = render_cards(VELDORIA, 12), np.random.default_rng(0)
    copies = [(cards[0] * rng.uniform(0.8, 1)).astype(np.uint8) for _ in range(30)]
    (template,) = search(copies + cards)
    name = Box(*artwork.get_field_position(VELDORIA, 0), 100, 22).slices
    edges = [
        cv2.Laplacian(pixels[name][..., 1], cv2.CV_32F).ravel()
        for pixels in (cards[0], template.view.pixels)
    ]
    assert np.corrcoef(edges)[0, 1] < 0.15
    assert np.abs(edges[1]).mean() < 0.2 * np.abs(edges[0]).mean()


def test_photos_of_one_holder_make_no_template():
    card, rng = render_cards(VELDORIA, 1)[0], np.random.default_rng(0)
    assert search([take_photo(card, rng)[0] for _ in range(12)]) == []


def test_unrelated_photos_make_no_template():
    assert search([np.array(create_photo(seed).resize((256, 256))) for seed in range(12)]) == []
