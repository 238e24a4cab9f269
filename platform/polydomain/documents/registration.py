"""Estimate the homography between two images of one document type, with OpenCV."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from polydomain.data.preprocessor import trim_padding

_KEYPOINT_IMAGE_SIDE = 400
_KEYPOINT_COUNT = 500
_MAX_DISTANCE_RATIO = 0.85
_MIN_INLIER_COUNT = 10
_MAX_SIDE_RATIO = 2.5
"""Between the scales of a warped rectangle's sides. A wrong homography usually exceeds it."""
_THUMBNAIL_SIZE = (48, 32)
_TRACKING_WINDOW = (21, 21)


@dataclass(frozen=True)
class View:
    """An image, with lazily computed features that every comparison of it shares."""

    pixels: np.ndarray
    mask: np.ndarray | None = None
    """Nonzero where keypoints may lie."""

    @classmethod
    def from_padded(cls, pixels: np.ndarray) -> "View":
        return cls(trim_padding(pixels))

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    @cached_property
    def gray(self) -> np.ndarray:
        return cv2.cvtColor(self.pixels, cv2.COLOR_RGB2GRAY)

    @cached_property
    def thumbnail(self) -> np.ndarray:
        """A unit vector. Two images' dot product is high if their content has the same position."""
        small = cv2.resize(
            self.gray, [4 * side for side in _THUMBNAIL_SIZE], interpolation=cv2.INTER_LINEAR
        )
        detail = extract_detail(cv2.resize(small, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA))
        return detail.ravel() / (np.linalg.norm(detail) + 1e-6)

    @cached_property
    def keypoints(self) -> tuple[np.ndarray, np.ndarray]:
        """SIFT positions, and descriptors of unit length."""
        scale = min(1, _KEYPOINT_IMAGE_SIDE / max(self.size))
        size = [max(1, round(side * scale)) for side in self.size]
        gray = cv2.resize(self.gray, size, interpolation=cv2.INTER_AREA)
        gray = cv2.normalize(gray, gray, 0, 255, cv2.NORM_MINMAX)
        mask = None if self.mask is None else cv2.resize(self.mask, size)
        detector = cv2.SIFT.create(_KEYPOINT_COUNT, contrastThreshold=0.02)
        points, descriptors = detector.detectAndCompute(gray, mask)
        if not points:
            return np.empty((0, 2), np.float32), np.empty((0, 128), np.float32)
        # The square roots of normalized histograms match better than the histograms.
        roots = np.sqrt(descriptors / descriptors.sum(1, keepdims=True).clip(min=1))
        return np.array([point.pt for point in points], np.float32) / scale, roots

    @cached_property
    def corners(self) -> np.ndarray | None:
        spacing = max(self.size) / 28
        return cv2.goodFeaturesToTrack(self.gray, 120, 0.01, spacing, mask=self.mask, blockSize=5)


def extract_detail(gray: np.ndarray) -> np.ndarray:
    """Remove noise and lighting with a band-pass filter."""
    values = gray.astype(np.float32)
    return cv2.blur(values, (2, 2), anchor=(1, 1)) - cv2.blur(values, (8, 8), anchor=(4, 4))


def match_keypoints(reference: View, image: View) -> tuple[np.ndarray, int] | None:
    """Return the homography from `reference` to `image`, and its inlier count."""
    (points, descriptors), (image_points, image_descriptors) = reference.keypoints, image.keypoints
    if min(len(points), len(image_points)) < _MIN_INLIER_COUNT:
        return None
    distances, rows = 1 - descriptors @ image_descriptors.T, np.arange(len(points))
    nearest = distances.argmin(1)
    is_mutual = distances.argmin(0)[nearest] == rows
    nearest_distances = distances[rows, nearest]
    distances[rows, nearest] = np.inf
    is_match = is_mutual & (nearest_distances < _MAX_DISTANCE_RATIO**2 * distances.min(1))
    tolerance = 2.5 * max(1, max(image.size) / _KEYPOINT_IMAGE_SIDE)
    return _fit_homography(points[is_match], image_points[nearest[is_match]], tolerance)


def refine_homography(reference: View, image: View, homography: np.ndarray) -> np.ndarray:
    """Track the reference's corners into the warped image, for subpixel accuracy."""
    if (corners := reference.corners) is None:
        return homography
    gray = warp_image(image.gray, homography, reference.size, cv2.INTER_LINEAR)
    # Tracking assumes equal brightness, so it compares local contrast.
    images = _normalize_contrast(reference.gray), _normalize_contrast(gray)
    tracked, is_tracked, _ = cv2.calcOpticalFlowPyrLK(
        *images, corners, corners.copy(), winSize=_TRACKING_WINDOW, maxLevel=1
    )
    is_tracked = is_tracked[:, 0] == 1
    result = _fit_homography(corners[is_tracked, 0], tracked[is_tracked, 0], tolerance=1)
    return homography if result is None else homography @ result[0]


def warp_image(
    pixels: np.ndarray,
    homography: np.ndarray,
    size: tuple[int, int],
    interpolation: int = cv2.INTER_CUBIC,
) -> np.ndarray:
    """`homography` maps positions in the result, of width and height `size`, to `pixels`."""
    if pixels.shape[1::-1] == size and (homography == np.eye(3)).all():
        return pixels
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpPerspective(
        pixels, homography, size, flags=flags, borderMode=cv2.BORDER_REPLICATE
    )


def transform_points(points: np.ndarray, homography: np.ndarray) -> np.ndarray:
    return cv2.perspectiveTransform(points[None].astype(np.float64), homography)[0]


def list_corners(left: float, top: float, width: float, height: float) -> np.ndarray:
    """Return a rectangle's corners, clockwise from the top left."""
    return np.array([[0, 0], [width, 0], [width, height], [0, height]], float) + np.array(
        [left, top]
    )


def _normalize_contrast(gray: np.ndarray) -> np.ndarray:
    detail = cv2.subtract(gray, cv2.blur(gray, (15, 15)), dtype=cv2.CV_16S)
    return cv2.convertScaleAbs(detail, alpha=24 / (cv2.meanStdDev(detail)[1].item() + 1), beta=128)


def _fit_homography(
    points: np.ndarray, image_points: np.ndarray, tolerance: float
) -> tuple[np.ndarray, int] | None:
    if len(points) < _MIN_INLIER_COUNT:
        return None
    homography, is_inlier = cv2.findHomography(
        points, image_points, cv2.USAC_DEFAULT, tolerance, maxIters=1000
    )
    if homography is None or is_inlier.sum() < _MIN_INLIER_COUNT:
        return None
    corners = list_corners(*cv2.boundingRect(points[is_inlier[:, 0] == 1]))
    warped = transform_points(corners, homography)
    sides, warped_sides = (np.roll(quad, -1, 0) - quad for quad in (corners, warped))
    scales = np.linalg.norm(warped_sides, axis=1) / np.linalg.norm(sides, axis=1)
    is_convex = (np.linalg.det(np.stack([warped_sides, np.roll(warped_sides, -1, 0)], 1)) > 0).all()
    if not is_convex or scales.max() > _MAX_SIDE_RATIO * scales.min():
        return None
    return homography, int(is_inlier.sum())
