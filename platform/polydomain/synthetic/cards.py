"""Rendering of genuine and tampered specimen cards."""

import numpy as np
from PIL import Image

from polydomain.synthetic import artwork
from polydomain.synthetic.designs import CardDesign

_FONT_SIZE = 17
_FIELD_SIZE = (140, 23)
_BOLD_FONTS = ("DejaVuSans-BoldOblique.ttf", "DejaVuSerif-BoldItalic.ttf", "DejaVuSerif-Bold.ttf")
_REGULAR_FONTS = ("DejaVuSansMono-Oblique.ttf", "DejaVuSerif-Italic.ttf", "STIXGeneral.ttf")
# Names have only consonants, so that none matches a real name.
_CONSONANTS = list("BCDFGHJKLNPRSTVXZ")


def render_genuine_card(design: CardDesign, rng: np.random.Generator) -> Image.Image:
    """A card with a silhouette, random field values and a seal across the portrait's corner."""
    card = artwork.render_card_template(design).copy()
    card.paste(_render_portrait(design, rng), design.portrait_position)
    for index in range(len(artwork.FIELD_LABELS)):
        position, value = artwork.get_field_position(design, index), _generate_value(index, rng)
        artwork.draw_text(card, position, value, design.text_color, design.font, _FONT_SIZE)
    card.paste(design.accent_color, design.seal_position, artwork.render_seal_mask())
    return card


def render_tampered_card(design: CardDesign, rng: np.random.Generator) -> Image.Image:
    """A genuine card with one local edit: a rewritten field, or a pasted field or portrait."""
    card = render_genuine_card(design, rng)
    field_index = int(rng.integers(len(artwork.FIELD_LABELS)))
    left, top = artwork.get_field_position(design, field_index)
    field_box = (left - 2, top, left + _FIELD_SIZE[0], top + _FIELD_SIZE[1])
    x_offset, y_offset = (rng.choice([-1, 1], 2) * rng.integers(3, 5, 2)).tolist()
    match rng.choice(["rewritten field", "pasted field", "portrait"], p=[0.5, 0.25, 0.25]):
        case "rewritten field":
            card.paste(artwork.render_card_template(design).crop(field_box), field_box)
            fonts = _REGULAR_FONTS if "Bold" in design.font else _BOLD_FONTS
            value, font = _generate_value(field_index, rng), str(rng.choice(fonts))
            artwork.draw_text(card, (left, top), value, design.text_color, font, _FONT_SIZE)
        case "pasted field":
            card.paste(artwork.render_card_template(design).crop(field_box), field_box)
            field = render_genuine_card(design, rng).crop(field_box)
            card.paste(field, (field_box[0] + x_offset, top + y_offset))
        case _:
            left, top = design.portrait_position
            card.paste(_render_portrait(design, rng), (left + x_offset, top + y_offset))
    return card


def _render_portrait(design: CardDesign, rng: np.random.Generator) -> Image.Image:
    portrait = Image.new("RGB", artwork.PORTRAIT_SIZE, design.portrait_background_color)
    red, green, blue = (rng.integers(30, 130) + rng.integers(-20, 21, 3)).tolist()
    portrait.paste((red, green, blue), mask=artwork.render_silhouette_mask(rng))
    return portrait


def _generate_value(field_index: int, rng: np.random.Generator) -> str:
    match artwork.FIELD_LABELS[field_index]:
        case "Date of birth":
            return f"{rng.integers(1, 29):02}.{rng.integers(1, 13):02}.{rng.integers(1940, 2010)}"
        case "Card number":
            return f"{rng.integers(10**9):09}"
        case _:
            return "".join(rng.choice(_CONSONANTS, rng.integers(5, 10)))
