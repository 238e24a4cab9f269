"""The bounding boxes of a score map's peaks."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

_MAX_REGION_COUNT = 5
_MIN_FRACTION_OF_BEST = 0.1


class Region(NamedTuple):
    x: int
    y: int
    width: int
    height: int
    score: float


def find_regions(score_map: np.ndarray, image_size: tuple[int, int]) -> list[Region]:
    """Return regions in descending order of score, in the pixels of an image whose width and height
    are `image_size` and which `score_map` covers exactly.

    A region is the connected area above half a peak's score. Only the first may score 0 or less.
    """
    best_score = score_map.max()
    if best_score <= 0:
        peak = np.unravel_index(score_map.argmax(), score_map.shape)
        mask = _select_component(score_map >= (best_score + np.median(score_map)) / 2, peak)
        return [_measure_region(mask, best_score, image_size)]

    is_peak = score_map == ndimage.maximum_filter(score_map, 3)
    peaks = np.argwhere(is_peak & (score_map >= _MIN_FRACTION_OF_BEST * best_score))
    regions: list[Region] = []
    is_visited = np.zeros(score_map.shape, bool)
    for peak in map(tuple, peaks[np.argsort(-score_map[*peaks.T], kind="stable")]):
        if is_visited[peak] or len(regions) == _MAX_REGION_COUNT:
            continue
        mask = _select_component(score_map >= score_map[peak] / 2, peak)
        if not is_visited[mask].any():  # Otherwise it is connected to a higher peak.
            regions.append(_measure_region(mask, score_map[peak], image_size))
        is_visited |= mask
    return regions


def _select_component(mask: np.ndarray, position: tuple) -> np.ndarray:
    labels, _ = ndimage.label(mask)
    return labels == labels[position]


def _measure_region(mask: np.ndarray, score: float, image_size: tuple[int, int]) -> Region:
    """Round outwards to the image's pixels."""
    rows, columns = ndimage.find_objects(mask.astype(np.uint8))[0]
    (left, right), (top, bottom) = (
        (extent.start * side // map_side, -(-extent.stop * side // map_side))
        for extent, side, map_side in zip(
            (columns, rows), image_size, mask.shape[::-1], strict=True
        )
    )
    return Region(left, top, right - left, bottom - top, float(score))
