"""Simulated phone photos of flat documents: perspective, background, blur, glare and JPEG."""

import io

import cv2
import numpy as np
from PIL import Image

from polydomain.documents.registration import list_corners

_MARGIN = 1.35
"""The photo's width relative to the document's."""


def simulate_photo(content: bytes, rng: np.random.Generator) -> bytes:
    document = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    height, width = document.shape[:2]
    size = (round(_MARGIN * width), round(_MARGIN * width * 0.8))
    corners = list_corners(0, 0, width, height)
    placement = cv2.getRotationMatrix2D((0, 0), rng.uniform(-8, 8), rng.uniform(0.85, 1.05))
    quad = (corners - corners.mean(0)) @ placement[:, :2].T + np.divide(size, 2)
    quad += width * (rng.uniform(-0.04, 0.04, (4, 2)) + rng.uniform(-0.04, 0.04, 2))
    homography = cv2.getPerspectiveTransform(corners.astype("f4"), quad.astype("f4"))
    opacity = cv2.warpPerspective(np.ones((height, width), "f4"), homography, size)[..., None]
    warped = cv2.warpPerspective(document, homography, size, borderMode=cv2.BORDER_REPLICATE)
    photo = opacity * warped + (1 - opacity) * _generate_background(size, rng)

    y, x = np.mgrid[: size[1], : size[0]].astype("f4")[..., None] / size[0]
    shading = 1 + rng.uniform(-0.3, 0.3) * (x - 0.5) + rng.uniform(-0.3, 0.3) * (y - 0.4)
    photo *= shading * (rng.uniform(0.65, 1) * rng.uniform(0.92, 1.05, 3)).astype("f4")
    squared_distance = (x - rng.uniform(0.2, 0.8)) ** 2 + (y - rng.uniform(0.15, 0.65)) ** 2
    glare = rng.uniform(0, 0.6) * np.exp(-squared_distance / rng.uniform(0.06, 0.2) ** 2)
    photo = cv2.GaussianBlur(photo + (255 - photo) * glare, (0, 0), rng.uniform(0.3, 1.1))
    photo += rng.uniform(1, 4) * rng.standard_normal(photo.shape, "f4")
    buffer = io.BytesIO()
    image = Image.fromarray(photo.clip(0, 255).astype(np.uint8))
    image.save(buffer, "JPEG", quality=int(rng.integers(60, 91)))
    return buffer.getvalue()


def _generate_background(size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Return a colored texture with a few objects on it."""
    background = np.full((*size[::-1], 3), rng.uniform(30, 220, 3), "f4")
    for cell_count in (4, 24, 120):
        noise = rng.standard_normal((cell_count, rng.integers(2, cell_count + 1)), "f4")
        background += rng.uniform(0, 20) * cv2.resize(noise, size)[..., None]
    for _ in range(rng.integers(6)):
        start, end = rng.integers(size, size=(2, 2)).tolist()
        cv2.line(background, start, end, rng.uniform(0, 255, 3).tolist(), int(rng.integers(2, 40)))
    return background
