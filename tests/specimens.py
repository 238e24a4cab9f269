"""Specimen cards as arrays and as Parquet files, for the tests of the patch head."""

import io

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from polydomain.documents.registration import list_corners
from polydomain.synthetic.cards import render_genuine_card, render_tampered_card
from polydomain.synthetic.designs import CARD_SIZE


def render_cards(design, count, seed=0):
    rng = np.random.default_rng(seed)
    return [np.array(render_genuine_card(design, rng)) for _ in range(count)]


def take_photo(card, rng, quarter_turns=0):
    """Return a tilted, dimmed view on a random background, and where the card's corners are."""
    corners = list_corners(0, 0, *CARD_SIZE)
    quad = corners + rng.uniform(-14, 14, (4, 2)) + (48, 120)
    for _ in range(quarter_turns):
        quad = np.column_stack([479 - quad[:, 1], quad[:, 0]])
    homography = cv2.getPerspectiveTransform(corners.astype("f4"), quad.astype("f4"))
    photo = cv2.resize(rng.integers(0, 256, (6, 6, 3), np.uint8), (480, 480))
    cv2.warpPerspective(card, homography, (480, 480), photo, borderMode=cv2.BORDER_TRANSPARENT)
    return (photo * rng.uniform(0.6, 1)).astype(np.uint8), quad


def encode_jpeg(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=92)
    return buffer.getvalue()


def write_images(path, images, **columns):
    contents = [{"bytes": encode_jpeg(pixels), "path": None} for pixels in images]
    ids = [f"{path.stem}-{index}" for index in range(len(images))]
    pq.write_table(pa.table({"image": contents, "id": ids, **columns}), path)
    return str(path)


def write_cards(path, design, count, seed=0):
    """Every third card is tampered."""
    rng, labels = np.random.default_rng(seed), ["tampered", "genuine", "genuine"] * count
    renderers = {"tampered": render_tampered_card, "genuine": render_genuine_card}
    images = [np.array(renderers[label](design, rng)) for label in labels[:count]]
    return write_images(path, images, label=labels[:count], domain=[design.country] * count)
