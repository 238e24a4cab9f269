"""Render random text in the fonts that Matplotlib ships, so that nothing is downloaded."""

import string
from functools import cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from polydomain.documents.fonts import get_font_directory, load_font

_FONT_PATTERNS = ("DejaVuSans*", "DejaVuSerif*", "STIXGeneral*", "cm[brst][1mst]*")
_FONT_SIZE, _BASELINE, _LINE_HEIGHT = 40, 42, 56
_ALPHABETS = (
    string.digits,
    string.digits * 2 + "-.-./",
    string.ascii_uppercase,
    string.ascii_uppercase + string.digits * 3,
    string.ascii_lowercase,
    string.ascii_lowercase,
)


def render_text(width: int, height: int, rng: np.random.Generator) -> np.ndarray:
    """Return the opacity, from 0 to 1, of a line of text of about this size."""
    fonts = _load_fonts()
    font, alphabet = fonts[rng.integers(len(fonts))], _ALPHABETS[rng.integers(len(_ALPHABETS))]
    characters = rng.choice(list(alphabet), max(1, round(1.4 * width / height))).tolist()
    glyphs = [_render_glyph(font, c) for c in (characters[0].upper(), *characters[1:])]
    line = np.hstack(glyphs)
    left, top, line_width, line_height = cv2.boundingRect(line)
    scaled_width = round(line_width * height / line_height * rng.uniform(0.8, 1.1))
    line = line[top : top + line_height, left : left + line_width]
    line = cv2.resize(line, (max(2, scaled_width), height), interpolation=cv2.INTER_AREA)
    return line.astype(np.float32) / 255


@cache
def _load_fonts() -> list[ImageFont.FreeTypeFont]:
    paths = (path for pattern in _FONT_PATTERNS for path in get_font_directory().glob(pattern))
    # The display variants hold only mathematical symbols.
    return [
        load_font(path.name, _FONT_SIZE) for path in sorted(paths) if "Display" not in path.name
    ]


@cache
def _render_glyph(font: ImageFont.FreeTypeFont, character: str) -> np.ndarray:
    image = Image.new("L", (max(1, round(font.getlength(character))), _LINE_HEIGHT))
    ImageDraw.Draw(image).text((0, _BASELINE), character, 255, font, anchor="ls")
    return np.asarray(image)
