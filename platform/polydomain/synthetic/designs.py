"""Card layouts and colours of the fictional countries."""

from dataclasses import dataclass
from typing import Literal

type Color = tuple[int, int, int]
type Point = tuple[int, int]

CARD_SIZE = (384, 240)


@dataclass(frozen=True)
class CardDesign:
    """One country's card layout. Positions are top-left corners, in pixels."""

    country: str
    background_color: Color
    accent_color: Color
    text_color: Color
    portrait_background_color: Color
    pattern: Literal["waves", "rings", "lattice", "stripes"]
    font: str
    """Of the holder's data: a file that Matplotlib ships."""
    portrait_position: Point
    seal_position: Point
    fields_position: Point
    field_spacing: int


VELDORIA = CardDesign(
    country="Veldoria",
    background_color=(196, 212, 230),
    accent_color=(32, 66, 132),
    text_color=(24, 32, 60),
    portrait_background_color=(160, 182, 210),
    pattern="waves",
    font="DejaVuSans.ttf",
    portrait_position=(20, 60),
    seal_position=(84, 146),
    fields_position=(164, 48),
    field_spacing=40,
)
OSTRAVANE = CardDesign(
    country="Ostravane",
    background_color=(208, 206, 200),
    accent_color=(84, 48, 60),
    text_color=(40, 24, 24),
    portrait_background_color=(172, 170, 168),
    pattern="rings",
    font="DejaVuSansMono-Bold.ttf",
    portrait_position=(262, 52),
    seal_position=(226, 134),
    fields_position=(22, 46),
    field_spacing=41,
)
QUILMARA = CardDesign(
    country="Quilmara",
    background_color=(194, 220, 196),
    accent_color=(24, 96, 68),
    text_color=(20, 36, 30),
    portrait_background_color=(160, 190, 170),
    pattern="lattice",
    font="DejaVuSerif.ttf",
    portrait_position=(34, 74),
    seal_position=(98, 48),
    fields_position=(190, 54),
    field_spacing=38,
)
TESSARIM = CardDesign(
    country="Tessarim",
    background_color=(224, 202, 212),
    accent_color=(108, 48, 108),
    text_color=(32, 20, 48),
    portrait_background_color=(196, 168, 188),
    pattern="stripes",
    font="DejaVuSans-Bold.ttf",
    portrait_position=(244, 80),
    seal_position=(306, 46),
    fields_position=(44, 56),
    field_spacing=37,
)
