"""What the documents of one type have in common, and the alignment of an image to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import cv2
import numpy as np

from polydomain.documents.fields import find_portraits, measure_contrast
from polydomain.documents.registration import (
    View,
    list_corners,
    match_keypoints,
    refine_homography,
    transform_points,
    warp_image,
)

MIN_HOLDER_COUNT = 8
"""A template is a median over at least this many documents with different personal data."""

_VARIABLE_CONTRAST = 0.15
"""The spread between documents, relative to their contrast, above which a pixel is personal."""
_MIN_SIMILARITY, _MIN_SCAN_SIMILARITY = 0.7, 0.9
_MIN_THUMBNAIL_SIMILARITY = 0.5
_MAX_IGNORED_SHIFT = 0.3
_MIN_COVERAGE = 0.85
_MAX_CANDIDATE_COUNT = 3
_LIGHTING_GRID_SIDE, _LIGHTING_WINDOW = 160, (17, 17)


@dataclass(frozen=True)
class Template:
    channels: np.ndarray
    """uint8 (height, width, 6): the blank document in RGB; the documents' standard deviation and
    mean ink, both blurred along the lines; and 255 where all documents agree."""

    @classmethod
    def from_documents(cls, documents: np.ndarray) -> Self:
        """`documents` is uint8 (n, height, width, 3), aligned with each other."""
        blank = np.median(documents, axis=0).astype(np.uint8)
        grays = np.stack([cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) for pixels in documents])
        # Smoothing hides differences in focus, which would mark printed labels as personal.
        smoothed = np.sort([cv2.GaussianBlur(gray, (0, 0), 1.2) for gray in grays], axis=0)
        margin = len(documents) // 8
        spread = smoothed[-1 - margin] - smoothed[margin]
        is_variable = (spread > _VARIABLE_CONTRAST * measure_contrast(grays)).astype(np.uint8)
        side = max(blank.shape) // 50 | 1
        is_variable = cv2.morphologyEx(is_variable, cv2.MORPH_CLOSE, np.ones((3, side)))
        is_variable = cv2.dilate(is_variable, np.ones((3, 3)))
        cv2.copyTo(cv2.medianBlur(blank, side), is_variable, blank)
        deviation = grays.std(0, dtype=np.float32)
        for box in find_portraits(grays):
            inner = box.expand(-box.width // 10, -box.height // 10).slices
            blank[inner] = cv2.blur(blank[inner], (box.width // 3, box.height // 3))
            is_variable[inner] = 1
        mean_ink = cv2.cvtColor(blank, cv2.COLOR_RGB2GRAY) - grays.mean(0, dtype=np.float32)
        blurred = [cv2.blur(np.abs(plane), (2 * side + 1, 1)) for plane in (deviation, mean_ink)]
        return cls(np.dstack([blank, *blurred, 255 - 255 * is_variable]).astype(np.uint8))

    @classmethod
    def from_image(cls, pixels: np.ndarray) -> Self:
        """Return a template that takes every pixel to be printed on all documents."""
        return cls(np.pad(pixels, ((0, 0), (0, 0), (0, 3)), constant_values=255))

    @cached_property
    def view(self) -> View:
        return View(self.channels[..., :3].copy(), self.channels[..., 5].copy())

    def measure_similarity(self, image: View, homography: np.ndarray) -> float:
        """Return the correlation of the image's detail with the template's, outside the personal
        data. It is 0 if the image shows too little of the document."""
        corners = transform_points(list_corners(0, 0, *self.view.size), homography).astype("f4")
        frame = list_corners(0, 0, *image.size).astype("f4")
        if not cv2.isContourConvex(corners) or (
            cv2.intersectConvexConvex(corners, frame)[0] < _MIN_COVERAGE * cv2.contourArea(corners)
        ):
            return 0
        gray = warp_image(image.gray, homography, self.view.size, cv2.INTER_LINEAR)
        detail = self._extract_stable_detail(gray)
        return float(detail @ self._detail)

    def normalize(self, image: View, homography: np.ndarray) -> np.ndarray:
        """Return the image in the template's frame, with its local brightness and contrast."""
        pixels = warp_image(image.pixels, homography, self.view.size)
        (mean, variance), (template_mean, template_variance) = (
            self._measure_lighting(pixels),
            self._lighting,
        )
        gain = np.sqrt(template_variance / variance)
        gain, offset = (
            cv2.resize(plane, self.view.size)
            for plane in (gain.repeat(3, 2), template_mean - gain * mean)
        )
        pixels = cv2.add(cv2.multiply(pixels, gain, dtype=cv2.CV_32F), offset, dtype=cv2.CV_8U)
        # The edge that warping repeats beyond the image would look like an edit.
        is_outside = np.ones(pixels.shape[:2], np.uint8)
        outline = list_corners(-0.5, -0.5, *image.size)
        outline = transform_points(outline, np.linalg.inv(homography)) * 16
        cv2.fillConvexPoly(
            is_outside, outline.clip(-(2**24), 2**24).round().astype("i4"), 0, shift=4
        )
        return cv2.copyTo(self.view.pixels, is_outside, pixels)

    @cached_property
    def _detail(self) -> np.ndarray:
        return self._extract_stable_detail(self.view.gray)

    @cached_property
    def _lighting(self) -> tuple[np.ndarray, np.ndarray]:
        return self._measure_lighting(self.view.pixels)

    @cached_property
    def _stability(self) -> np.ndarray:
        """1 in the cells of the lighting grid that hold no personal data."""
        scale = min(1, _LIGHTING_GRID_SIDE / max(self.view.size))
        mask = cv2.resize(
            self.channels[..., 5], None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA
        )
        return (mask == 255).astype(np.float32)

    def _reduce(self, pixels: np.ndarray) -> np.ndarray:
        return cv2.resize(pixels, self._stability.shape[::-1], interpolation=cv2.INTER_AREA)

    def _extract_stable_detail(self, gray: np.ndarray) -> np.ndarray:
        """Return a unit vector. The root keeps a few strong edges from deciding the similarity."""
        weights, values = self._stability, self._reduce(gray).astype(np.float32)
        mean = cv2.blur(values * weights, (7, 7)) / (cv2.blur(weights, (7, 7)) + 1e-3)
        detail = ((values - mean) * weights).ravel()
        detail /= np.sqrt(np.abs(detail) + detail.std() + 1e-6)
        return detail / (np.linalg.norm(detail) + 1e-6)

    def _measure_lighting(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the local mean color and variance. Global values fill in where data is sparse."""
        weights, values = self._stability[..., None], self._reduce(pixels).astype(np.float32)

        def smooth(planes: np.ndarray) -> np.ndarray:
            stack = np.dstack([planes * weights, weights])
            total = cv2.blur(cv2.blur(stack, _LIGHTING_WINDOW), _LIGHTING_WINDOW).clip(min=0)
            total += 0.02 * np.array(cv2.mean(stack)[: stack.shape[2]], np.float32) + 1e-6
            return total[..., :-1] / total[..., -1:]

        mean = smooth(values)
        variance = smooth(
            cv2.transform(np.square(values - mean), np.full((1, 3), 1 / 3))[..., None]
        )
        return mean, variance + 0.5 * variance.mean() + 1


class Alignment(NamedTuple):
    template_index: int
    homography: np.ndarray
    """From the template to the image."""


def align_image(image: View, templates: Sequence[Template]) -> Alignment | None:
    """Return the template that the image matches, if any. A cropped scan needs no keypoints."""
    similarities = [image.thumbnail @ template.view.thumbnail for template in templates]
    if max(similarities, default=0) >= _MIN_THUMBNAIL_SIMILARITY:
        index = int(np.argmax(similarities))
        scaling = np.diag([*np.divide(image.size, templates[index].view.size), 1])
        similarity, alignment = _refine(image, templates, Alignment(index, scaling))
        if similarity >= _MIN_SCAN_SIMILARITY:
            return alignment
    matches = [
        (match[1], Alignment(index, match[0]))
        for index, template in enumerate(templates)
        if (match := match_keypoints(template.view, image))
    ]
    matches.sort(key=lambda match: -match[0])
    results = [_refine(image, templates, match[1]) for match in matches[:_MAX_CANDIDATE_COUNT]]
    accepted = [result for result in results if result[0] >= _MIN_SIMILARITY]
    return max(accepted, key=lambda result: result[0])[1] if accepted else None


def _refine(
    image: View, templates: Sequence[Template], initial: Alignment
) -> tuple[float, Alignment]:
    template = templates[initial.template_index]
    homography = refine_homography(template.view, image, initial.homography)
    # Resampling blurs the traces of an edit, so an image that is in position stays as it is.
    corners = list_corners(0, 0, *template.view.size)
    if np.abs(transform_points(corners, homography) - corners).max() <= _MAX_IGNORED_SHIFT:
        homography = np.eye(3)
    return template.measure_similarity(image, homography), initial._replace(homography=homography)
