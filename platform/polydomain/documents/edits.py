"""Generated forgeries. Each function edits `box` of the crop `pixels` in place."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from polydomain.documents.fields import Box
from polydomain.documents.lettering import render_text


class Sources(NamedTuple):
    """Other images of the crop's area."""

    donor: np.ndarray
    """From another document of the type."""
    background: np.ndarray
    """Without the holders' text."""


type Edit = Callable[[np.ndarray, Sources, Box, np.random.Generator], None]

_TEXT_MARGIN = 3
_BOLD_STROKE_FRACTION = 0.25
_CLEAN_ERASURE_FRACTION = 0.6


def rewrite_text(pixels: np.ndarray, sources: Sources, box: Box, rng: np.random.Generator) -> None:
    """Erase the text, and write other text in another font."""
    erased_opacity, color = _erase_ink(pixels, sources, box, rng)
    # Text in the exact place of the original differs from it only in its font.
    error = rng.integers(2)
    height = max(5, round(box.height * (rng.uniform(0.7, 1.2) if error else rng.uniform(0.88, 1))))
    opacity = np.pad(render_text(min(box.width, pixels.shape[1]), height, rng), _TEXT_MARGIN)
    # Sharp text on a blurred document would teach the network sharpness instead of fonts.
    variance = _estimate_blur(erased_opacity) ** 2 - _estimate_blur(opacity) ** 2
    if variance > 0:
        opacity = cv2.GaussianBlur(opacity, (0, 0), variance**0.5 * rng.uniform(0.7, 1.3))
        opacity = opacity / float(opacity.max()) ** rng.random()
    left = max(0, box.left) + rng.normal(0.5, 0.5 + error) - _TEXT_MARGIN
    top = box.top + (box.height - height) // 2 + round(rng.normal(0, 1.2 * error)) - _TEXT_MARGIN
    _draw_ink(pixels, opacity, np.array([[1, 0, left], [0, 1, top]]), color, rng)


def reshape_text(pixels: np.ndarray, sources: Sources, box: Box, rng: np.random.Generator) -> None:
    """Write the same text again with another size, slant, weight or position."""
    opacity, color = _erase_ink(pixels, sources, box, rng)
    linear, offset, sign = np.eye(2), rng.uniform(-0.5, 0.5, 2), rng.choice([-1, 1])
    match rng.integers(7):
        case 0:
            linear *= rng.uniform(1.12, 1.3) ** sign
        case 1:
            linear[0, 0] = rng.uniform(1.2, 1.4) ** sign
        case 2:
            linear[0, 1] = -rng.uniform(0.15, 0.3)
        case 3:
            offset[1] = sign * rng.uniform(0.15, 0.3) * box.height
        case _:
            opacity = _invert_weight(opacity, box.height, rng)
            linear[0, 1] = -rng.uniform(0.1, 0.25) * (rng.random() < 0.3)
    anchor = np.array([max(0, box.left), box.top + box.height / 2])
    transform = np.column_stack([linear, anchor - linear @ anchor + offset])
    _draw_ink(pixels, opacity, transform, color, rng)


def redraw_text(pixels: np.ndarray, sources: Sources, box: Box, rng: np.random.Generator) -> None:
    """Erase the text cleanly and write it back. The result counts as genuine, so the traces that
    drawing leaves are no shortcut to telling edits from other crops."""
    opacity, color = _separate_ink(pixels, box)
    _restore_background(pixels, sources.background, box)
    _draw_ink(pixels, opacity, np.column_stack([np.eye(2), rng.uniform(-0.3, 0.3, 2)]), color, rng)


def paste_region(pixels: np.ndarray, sources: Sources, box: Box, rng: np.random.Generator) -> None:
    """Paste the donor's field or portrait slightly out of position."""
    region = box.expand(*rng.integers(1, 5, 2).tolist())
    angle, distance = rng.uniform(0, 2 * np.pi), rng.uniform(1.2, 4)
    center = (pixels.shape[1] / 2, pixels.shape[0] / 2)
    transform = cv2.getRotationMatrix2D(center, rng.normal(0, 0.7), np.exp(rng.normal(0, 0.02)))
    transform[:, 2] += distance * np.array([np.cos(angle), np.sin(angle)])
    moved = cv2.warpAffine(
        sources.donor,
        transform,
        pixels.shape[1::-1],
        flags=cv2.INTER_CUBIC,
        borderMode=cv2.BORDER_REFLECT,
    )
    gain = np.exp(rng.normal(0, 0.1) + rng.normal(0, 0.03, 3)) if rng.random() < 0.3 else 1
    pixels[region.slices] = (moved[region.slices] * gain).clip(0, 255)


def cover_region(pixels: np.ndarray, sources: Sources, box: Box, rng: np.random.Generator) -> None:
    """Cover the field with a plain label that has other text."""
    region = pixels[box.expand(*rng.integers(1, 5, 2).tolist()).slices]
    background = np.quantile(region.reshape(-1, 3), 0.8, axis=0) * rng.uniform(0.9, 1.25)
    opacity, color = _separate_ink(sources.donor, box)
    region[:] = background.clip(0, 255)
    _draw_ink(pixels, opacity, np.column_stack([np.eye(2), rng.uniform(-1, 1, 2)]), color, rng)


def _invert_weight(opacity: np.ndarray, text_height: int, rng: np.random.Generator) -> np.ndarray:
    """Return bold text as regular, and regular text as bold."""
    outline_length = np.abs(np.diff(opacity, axis=1)).sum() + 1e-6
    is_bold = 2 * opacity.sum() / outline_length > _BOLD_STROKE_FRACTION * text_height
    kernel = np.ones((int(rng.integers(1, 3)), 1 + max(1, round(text_height / 12))))
    return cv2.erode(opacity, kernel) if is_bold else cv2.dilate(opacity, kernel)


def _separate_ink(pixels: np.ndarray, box: Box) -> tuple[np.ndarray, np.ndarray]:
    """Return the opacity of the ink in `box`, over the whole crop, and its color."""
    slices = box.expand(1, 1).slices
    colors = pixels[slices].reshape(-1, 3)
    gray = cv2.cvtColor(pixels[slices], cv2.COLOR_RGB2GRAY).astype(np.float32)
    order = gray.argsort(None)
    ink_indices = order[: max(1, len(order) // 20)]
    ink_level, background_level = (
        gray.flat[ink_indices].mean(),
        gray.flat[order[len(order) * 2 // 3]],
    )
    opacity = np.zeros(pixels.shape[:2], np.float32)
    opacity[slices] = (background_level - gray) / max(1, background_level - ink_level)
    return ((opacity - 0.1) / 0.9).clip(0, 1), colors[ink_indices].mean(0)


def _erase_ink(
    pixels: np.ndarray, sources: Sources, box: Box, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Remove the ink with or without traces, and return `_separate_ink`'s result."""
    opacity, color = _separate_ink(pixels, box)
    if rng.random() < _CLEAN_ERASURE_FRACTION:
        _restore_background(pixels, sources.background, box)
        return opacity, color
    is_ink = (opacity > rng.uniform(0.1, 0.3)).astype(np.float32)
    mask = cv2.dilate(is_ink, np.ones((3, 3))) if rng.random() < 0.7 else is_ink
    # A normalized convolution: cv2.inpaint would take longer than the training step.
    weights, size = 1 - mask, (int(rng.choice([5, 7, 9])),) * 2
    total = cv2.blur(weights, size)[..., None]
    fallback = np.array(cv2.mean(pixels, weights.astype(np.uint8))[:3], np.float32)
    filled = (cv2.blur(pixels * weights[..., None], size) + 0.01 * fallback) / (total + 0.01)
    cv2.copyTo(filled.astype(np.uint8), mask.astype(np.uint8), pixels)
    return opacity, color


def _restore_background(pixels: np.ndarray, background: np.ndarray, box: Box) -> None:
    slices = box.expand(2, 2).slices
    region, blank = pixels[slices], background[slices]
    offset = np.quantile((region[..., 1].astype(np.int16) - blank[..., 1])[::2, ::2], 0.7)
    region[:] = (blank + offset).clip(0, 255)


def _estimate_blur(opacity: np.ndarray) -> float:
    """Return the standard deviation, in pixels, of the Gaussian with the ink's steepest slope."""
    slopes = np.abs(np.diff(opacity, axis=1))
    return 0.4 / max(0.2, float((slopes**3).sum() / ((slopes**2).sum() + 1e-6)))


def _draw_ink(
    pixels: np.ndarray,
    opacity: np.ndarray,
    transform: np.ndarray,
    color: np.ndarray,
    rng: np.random.Generator,
) -> None:
    opacity = cv2.warpAffine(opacity, transform, pixels.shape[1::-1], flags=cv2.INTER_CUBIC)
    # Without pale ink, the network would learn that edits are dark.
    opacity = opacity.clip(0, 1) * np.float32(min(1, rng.uniform(0.55, 1.3)))
    ink = np.empty_like(pixels)
    ink[:] = (color * rng.uniform(0.7, 1.1) + rng.uniform(-5, 15)).clip(0, 255)
    pixels[:] = cv2.blendLinear(ink, pixels, opacity, 1 - opacity)
