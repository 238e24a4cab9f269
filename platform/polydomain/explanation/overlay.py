"""Draw a score map over its image."""

import cv2
import numpy as np
from PIL import Image

_MAX_OPACITY = 0.7
_MIN_FULL_SCALE = 0.5
"""A map whose peak is lower is drawn faintly, so that noise does not look like evidence."""


def render_overlay(pixels: np.ndarray, score_map: np.ndarray) -> Image.Image:
    """Color uint8 RGB `pixels` where `score_map`, which is stretched over them, is above 0."""
    image = Image.fromarray(pixels)
    intensity = score_map.clip(min=0) / max(score_map.max(), _MIN_FULL_SCALE)
    levels = cv2.resize((intensity * 255).round().astype(np.uint8), image.size)
    colors = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)
    opacity = (levels * _MAX_OPACITY).astype(np.uint8)
    return Image.composite(Image.fromarray(colors), image, Image.fromarray(opacity))
