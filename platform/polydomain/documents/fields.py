"""Find the parts of an aligned document that a forger would edit: text lines and portraits."""

from typing import NamedTuple

import cv2
import numpy as np

_MIN_TEXT_HEIGHT = 6
_MAX_TEXT_HEIGHT_FRACTION = 0.09
_MIN_PORTRAIT_FRACTION = 0.12
"""Both are relative to the document's shorter side."""
_MAX_PORTRAIT_AREA_FRACTION = 0.3
_MIN_PORTRAIT_DEVIATION = 0.05
_MIN_INK_CONTRAST = 25


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return np.s_[
            max(0, self.top) : self.top + self.height, max(0, self.left) : self.left + self.width
        ]

    def expand(self, x_margin: int, y_margin: int) -> "Box":
        left, top, width, height = self
        return Box(left - x_margin, top - y_margin, width + 2 * x_margin, height + 2 * y_margin)

    def contains(self, other: "Box") -> bool:
        """Return whether the center of `other` is inside."""
        x, y = other.left + other.width / 2 - self.left, other.top + other.height / 2 - self.top
        return 0 <= x <= self.width and 0 <= y <= self.height

    def shift(self, x_offset: int, y_offset: int) -> "Box":
        return self._replace(left=self.left + x_offset, top=self.top + y_offset)


def find_text_lines(pixels: np.ndarray, template: np.ndarray) -> list[Box]:
    """Return runs of dark neutral ink, and of ink of any color that `template` lacks. A run that is
    both is listed twice, so that it is edited more often."""
    max_height = round(_MAX_TEXT_HEIGHT_FRACTION * min(pixels.shape[:2]))
    kernel = np.ones((max_height // 4 | 1,) * 2, np.uint8)
    neutral_ink = cv2.morphologyEx(pixels.max(2), cv2.MORPH_BLACKHAT, kernel)
    difference = cv2.cvtColor(cv2.absdiff(pixels, template), cv2.COLOR_RGB2GRAY)
    variable_ink = cv2.morphologyEx(difference, cv2.MORPH_TOPHAT, kernel)
    lines = []
    for contrast in (neutral_ink, variable_ink):
        threshold = max(_MIN_INK_CONTRAST, 0.5 * np.quantile(contrast[::2, ::2], 0.995))
        is_ink = (contrast > threshold).astype(np.uint8)
        mask = cv2.morphologyEx(
            is_ink, cv2.MORPH_CLOSE, np.ones((1, max_height // 4 | 1), np.uint8)
        )
        lines += [
            box
            for box, area in _list_components(mask)
            if _MIN_TEXT_HEIGHT <= box.height <= max_height
            and box.width >= 0.4 * box.height
            and area >= 0.35 * box.width * box.height
        ]
    return lines


def find_portraits(grays: np.ndarray) -> list[Box]:
    """Return the large areas whose mean brightness differs between the aligned documents `grays`.
    Text changes too little of an area for that."""
    side = round(_MIN_PORTRAIT_FRACTION * min(grays.shape[1:]))
    window = (side * 2 // 3,) * 2
    deviation = np.std([cv2.blur(gray, window) for gray in grays], axis=0, dtype=np.float32)
    threshold = max(_MIN_PORTRAIT_DEVIATION * measure_contrast(grays), 0.3 * float(deviation.max()))
    is_variable = (deviation > threshold).astype(np.uint8)
    mask = cv2.morphologyEx(is_variable, cv2.MORPH_OPEN, np.ones((side // 3,) * 2))
    return [
        box
        for box, _ in _list_components(mask)
        if min(box.width, box.height) >= side
        and box.width * box.height <= _MAX_PORTRAIT_AREA_FRACTION * mask.size
    ]


def measure_contrast(grays: np.ndarray) -> float:
    return float(np.ptp(np.quantile(grays[..., ::4, ::4], [0.01, 0.99])))


def _list_components(mask: np.ndarray) -> list[tuple[Box, int]]:
    """Return each connected component's bounding box and area."""
    statistics = cv2.connectedComponentsWithStats(mask)[2][1:].tolist()
    return [(Box(*row[:4]), row[4]) for row in statistics]
