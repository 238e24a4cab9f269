"""Choose a template's frame: an upright, frontal view of the document without its background."""

import cv2
import numpy as np

from polydomain.documents.registration import (
    View,
    extract_detail,
    list_corners,
    transform_points,
    warp_image,
)

type Member = tuple[View, np.ndarray]
"""An image, and the homography from the common frame to it."""

_MIN_SIDE = 96
_MAX_ROTATION = np.radians(30)
_MAX_IGNORED_SKEW_DEGREES = 0.7
_MIN_SHARED_ENERGY = 0.4
_MAX_MARGIN_FRACTION = 0.12


def find_frame(
    members: list[Member], max_shape: tuple[int, int]
) -> tuple[np.ndarray, tuple[int, int]] | None:
    """Return the homography from the frame to that of `members`, which is the first one's, and the
    frame's width and height."""
    seed_size = members[0][0].size
    side = 3 * max(seed_size) // 2
    frame = _compute_mean_view(
        members, list_corners(0, 0, *seed_size) / 2 + np.divide(seed_size, 4)
    )
    frame = frame @ _translate(-side // 6, -side // 6)
    shared_points = cv2.findNonZero(_find_shared_area(members, frame, side))
    if shared_points is None:
        return None
    skew = (cv2.minAreaRect(shared_points)[2] + 45) % 90 - 45
    skew = skew if abs(skew) > _MAX_IGNORED_SKEW_DEGREES else 0
    rotation = np.vstack([cv2.getRotationMatrix2D((side / 2, side / 2), skew, 1), [0, 0, 1]])
    upright_points = transform_points(shared_points.reshape(-1, 2), rotation).round().astype("i4")
    left, top, *size = cv2.boundingRect(upright_points)
    frame = frame @ np.linalg.inv(rotation) @ _translate(left, top)
    if min(size) < _MIN_SIDE:
        return None
    grays = np.stack(
        [warp_image(image.gray, h @ frame, (size[0], size[1])) for image, h in members]
    )
    (left, width), (top, height) = _trim_background(grays), _trim_background(grays.swapaxes(1, 2))
    frame = frame @ _translate(left, top)
    if _is_text_vertical(grays[:, top : top + height, left : left + width]):
        frame, width, height = frame @ [[0, 1, 0], [-1, 0, height - 1], [0, 0, 1]], height, width
    scale = min(1, max_shape[0] / height, max_shape[1] / width)
    return frame @ np.diag([1 / scale, 1 / scale, 1]), (int(width * scale), int(height * scale))


def _translate(x_offset: int, y_offset: int) -> np.ndarray:
    return np.array([[1, 0, x_offset], [0, 1, y_offset], [0, 0, 1]], float)


def _compute_mean_view(members: list[Member], corners: np.ndarray) -> np.ndarray:
    """Return the homography from the members' average view to their common frame. Averaging removes
    the perspective of any one photo."""
    quads = np.array([transform_points(corners, homography) for _, homography in members])
    points = quads[..., 0] + 1j * quads[..., 1]
    offsets = points - points.mean(1, keepdims=True)
    # Photos may be turned by quarters. Those in the most common orientation are averaged.
    is_parallel = np.abs(np.angle(offsets @ offsets.conj().T)) < _MAX_ROTATION
    mean = points[is_parallel[is_parallel.sum(1).argmax()]].mean(0)
    mean_corners = np.column_stack([mean.real, mean.imag])
    return cv2.getPerspectiveTransform(mean_corners.astype("f4"), corners.astype("f4"))


def _find_shared_area(members: list[Member], frame: np.ndarray, side: int) -> np.ndarray:
    """Return the mask of what most members show and agree on. A background differs between photos,
    so little of its detail survives averaging."""
    details, coverage, size = [], np.zeros((side, side), np.float32), (side, side)
    for image, homography in members:
        gray = warp_image(image.gray, homography @ frame, size, cv2.INTER_LINEAR)
        details.append(extract_detail(cv2.pyrDown(gray)))
        flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
        coverage += cv2.warpPerspective(
            np.ones_like(image.gray), homography @ frame, size, flags=flags
        )
    window = (side // 96 | 1,) * 2
    shared, total = (
        cv2.resize(cv2.blur(energy, window), size)
        for energy in (np.square(np.mean(details, 0)), np.square(details).mean(0))
    )
    is_shared = (coverage >= 0.6 * len(members)) & (shared > _MIN_SHARED_ENERGY * total)
    return cv2.morphologyEx(is_shared.astype(np.uint8), cv2.MORPH_OPEN, np.ones(window))


def _trim_background(grays: np.ndarray) -> tuple[int, int]:
    """Return the start and count of the columns between the margins in which the images differ."""
    profiles = grays.astype(np.float32)
    # The ratio of neighbouring columns does not depend on the lighting.
    profiles = np.log(cv2.blur(np.median(profiles, axis=1), (3, 1)) + 8)
    margin = round(_MAX_MARGIN_FRACTION * profiles.shape[1])
    counts = []
    for side in (profiles[:, :margin], profiles[:, : -margin - 1 : -1]):
        is_background = (side - np.median(side[:, margin // 2 :], axis=1, keepdims=True)).std(
            0
        ) > 0.1
        counts.append(int(is_background.argmin()))
    return counts[0], profiles.shape[1] - sum(counts)


def _is_text_vertical(grays: np.ndarray) -> bool:
    """The personal data lies in lines, so its blurred variance changes faster across than along."""
    details = np.stack([extract_detail(gray) for gray in grays])
    side = max(grays.shape[1:]) // 100
    variance = cv2.GaussianBlur(details.std(0), (0, 0), side)
    vertical_change, horizontal_change = (
        np.square(np.diff(variance, axis=a)).sum() for a in (0, 1)
    )
    return bool(horizontal_change > 1.5 * vertical_change)
