"""Graphics shared by all cards. Results are cached, so callers must not mutate them."""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw

from polydomain.documents.fonts import load_font
from polydomain.synthetic.designs import CARD_SIZE, CardDesign, Color, Point

PORTRAIT_SIZE = (100, 124)
FIELD_LABELS = ("Surname", "Given name", "Date of birth", "Card number")
SPECIMEN_POSITION = (146, 212)

_SEAL_DIAMETER = 64
_HEADER_HEIGHT = 36
_LABEL_FONT, _TITLE_FONT = "DejaVuSans.ttf", "DejaVuSans-Bold.ttf"
# Pillow draws shapes without antialiasing, so they are supersampled.
_SUPERSAMPLING_FACTOR = 3


def draw_text(
    image: Image.Image, position: Point, text: str, color: Color, font: str, font_size: int
) -> None:
    """Draw `text` from cached glyphs: laying out every string would dominate the run time."""
    left, top = position
    for character in text:
        glyph, advance = _render_glyph(character, font, font_size)
        image.paste(color, (left, top), glyph)
        left += advance


def get_field_position(design: CardDesign, field_index: int) -> Point:
    """Return where the field's value starts. Its label is above it."""
    left, top = design.fields_position
    return left, top + field_index * design.field_spacing + 13


@cache
def _render_glyph(character: str, font_name: str, font_size: int) -> tuple[Image.Image, int]:
    font = load_font(font_name, font_size)
    mask = Image.new("L", (font_size * 3 // 2, font_size * 3 // 2))
    ImageDraw.Draw(mask).text((0, font_size), character, fill=255, font=font, anchor="ls")
    return mask, round(font.getlength(character))


@cache
def render_card_template(design: CardDesign) -> Image.Image:
    """The background pattern, country header, labels and SPECIMEN mark, without holder data."""
    card = Image.new("RGB", CARD_SIZE, design.background_color)
    card.paste(design.accent_color, mask=_render_security_pattern(design))
    card.paste(design.accent_color, (0, 0, CARD_SIZE[0], _HEADER_HEIGHT))
    title = f"REPUBLIC OF {design.country.upper()}"
    draw_text(card, (design.fields_position[0] // 3, 6), title, (240, 240, 236), _TITLE_FONT, 19)
    for field_index, label in enumerate(FIELD_LABELS):
        left, top = get_field_position(design, field_index)
        draw_text(card, (left, top - 13), label, design.accent_color, _LABEL_FONT, 11)
    draw_text(card, SPECIMEN_POSITION, "SPECIMEN", (190, 30, 30), _TITLE_FONT, 18)
    return card


def _render_security_pattern(design: CardDesign) -> Image.Image:
    width, height = CARD_SIZE
    y, x = np.mgrid[:height, :width]
    intensity = {
        "waves": np.sin(y * 0.55 + 4 * np.sin(x / 27 + y / 60)),
        "rings": np.sin(np.hypot(x - 200, y - 132) * 0.45),
        "lattice": np.maximum(np.sin((x + y) * 0.27), np.sin((x - y) * 0.23 + y**2 / 2000)),
        "stripes": np.sin((x + 0.5 * y) * 0.3 + 3 * np.sin(y / 40)),
    }[design.pattern]
    return Image.fromarray((intensity.clip(0, 1) ** 2 * 40).astype(np.uint8))


@cache
def render_seal_mask() -> Image.Image:
    """The mask of a round seal: a ring around a star."""
    side = _SEAL_DIAMETER * _SUPERSAMPLING_FACTOR
    mask = Image.new("L", (side, side))
    draw = ImageDraw.Draw(mask)
    draw.ellipse((0, 0, side - 1, side - 1), fill=50, outline=200, width=side // 14)
    angles = np.arange(10) * np.pi / 5
    radii = np.tile([0.33, 0.14], 5) * side
    vertices = zip(
        side / 2 + radii * np.sin(angles), side / 2 - radii * np.cos(angles), strict=True
    )
    draw.polygon(list(vertices), fill=200)
    return mask.reduce(_SUPERSAMPLING_FACTOR)


def render_silhouette_mask(rng: np.random.Generator) -> Image.Image:
    """The mask of a faceless head and shoulders."""
    width, height = (side * _SUPERSAMPLING_FACTOR for side in PORTRAIT_SIZE)
    mask = Image.new("L", (width, height))
    draw = ImageDraw.Draw(mask)
    center_x = width * rng.uniform(0.46, 0.54)
    head_radius, shoulder_radius = width * rng.uniform(0.19, 0.26), width * rng.uniform(0.38, 0.5)
    head_top, head_bottom = height * rng.uniform(0.1, 0.2), height * rng.uniform(0.58, 0.66)
    draw.ellipse((center_x - head_radius, head_top, center_x + head_radius, head_bottom), fill=255)
    draw.rectangle(
        (center_x - head_radius / 2, height / 2, center_x + head_radius / 2, height), fill=255
    )
    draw.ellipse(
        (center_x - shoulder_radius, head_bottom * 1.08, center_x + shoulder_radius, height * 1.4),
        fill=255,
    )
    return mask.reduce(_SUPERSAMPLING_FACTOR)
