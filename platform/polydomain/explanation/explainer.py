"""From encoded images to heatmaps and regions in their own coordinates."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from PIL import Image

from polydomain.data.catalog_types import Catalog
from polydomain.data.images import decode, measure_upright_size
from polydomain.data.pieces import UnreadableImage
from polydomain.data.preprocessor import Preprocessor
from polydomain.errors import PolydomainError
from polydomain.explanation.attribution import compute_score_maps
from polydomain.explanation.overlay import render_overlay
from polydomain.explanation.patch_maps import compute_patch_map
from polydomain.explanation.regions import Region, find_regions
from polydomain.inference.predictor import Predictor

_HEATMAP_FRAME = Preprocessor(height=1600, width=1600, resize_mode="pad")
"""A heatmap has the original's size, reduced to fit this."""


class Explanation(NamedTuple):
    heatmap: Image.Image
    regions: list[Region]


def explain_catalog(
    predictor: Predictor, catalog: Catalog
) -> Iterator[Explanation | UnreadableImage]:
    """Yield one result for each row, in order, with one image in memory at a time."""
    contents = chain.from_iterable(piece.read() for piece in catalog.pieces)
    for content, domain in zip(contents, catalog.domains, strict=True):
        yield _explain_image(predictor, content, domain)


def compute_score_map(
    predictor: Predictor, pixels: np.ndarray, given_domain: str | None = None
) -> np.ndarray:
    """Return a score for each of the preprocessed `pixels`. Above 0, it is evidence."""
    if predictor.aligner:
        return compute_patch_map(predictor, pixels)
    return compute_score_maps(predictor, pixels[None], [given_domain])[0]


def _explain_image(
    predictor: Predictor, content: bytes | UnreadableImage, given_domain: str | None
) -> Explanation | UnreadableImage:
    if isinstance(content, UnreadableImage):
        return content
    preprocessor = predictor.manifest.preprocessor
    try:
        original_size, pixels = measure_upright_size(content), preprocessor(content)
        heatmap_shape = _HEATMAP_FRAME.compute_content_size(original_size)[::-1]
        background = decode(content, heatmap_shape, preprocessor.version)
    except PolydomainError as error:
        return UnreadableImage(str(error))
    width, height = preprocessor.compute_content_size(original_size)
    score_map = compute_score_map(predictor, pixels, given_domain)[:height, :width]
    return Explanation(
        render_overlay(background, score_map), find_regions(score_map, original_size)
    )
