"""The fonts that Matplotlib ships, so that drawing text needs no download."""

from functools import cache
from pathlib import Path

from PIL import ImageFont


def get_font_directory() -> Path:
    import matplotlib

    return Path(matplotlib.get_data_path(), "fonts", "ttf")


@cache
def load_font(file_name: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(get_font_directory() / file_name, size)
