"""How a model turns an encoded image into pixels. It is stored in `model.json`."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from polydomain.data.images import DECODER_VERSION, decode, measure_upright_size
from polydomain.image_size import ImageSize, to_shape
from polydomain.settings import Settings, stored_as

type ResizeMode = Literal["squash", "letterbox", "pad"]

PADDING_VALUE = 128
"""Of each channel, outside the image."""
_PADDING_PROBE_STEP = 32


class Preprocessor(Settings):
    model_config = stored_as(
        height="height", width="width", resize_mode="resize_mode", version="version"
    )

    height: int = Field(ge=1)
    width: int = Field(ge=1)
    resize_mode: ResizeMode = "squash"
    """`squash` fills a square. `letterbox` scales to fit with the aspect ratio kept, and pads the
    right or the bottom. `pad` does the same but never enlarges."""
    version: int = Field(default=DECODER_VERSION, ge=1, le=DECODER_VERSION)
    """The decoder version. A model keeps the one that it was trained with."""

    @classmethod
    def for_size(cls, image_size: ImageSize, version: int = DECODER_VERSION) -> Self:
        height, width = to_shape(image_size)
        resize_mode: ResizeMode = "squash" if isinstance(image_size, int) else "letterbox"
        return cls(height=height, width=width, resize_mode=resize_mode, version=version)

    @model_validator(mode="after")
    def _validate_square(self) -> Self:
        if self.resize_mode == "squash" and self.height != self.width:
            raise ValueError("height and width must be equal if resize_mode is squash")
        return self

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 3

    @property
    def image_size(self) -> ImageSize:
        return self.height if self.resize_mode == "squash" else (self.height, self.width)

    def compute_content_size(self, original_size: tuple[int, int]) -> tuple[int, int]:
        """Return the width and height that an image of this upright width and height covers, from
        the output's top left corner."""
        if self.resize_mode == "squash":
            return self.width, self.height
        width, height = original_size
        scale = min(self.width / width, self.height / height)
        if self.resize_mode == "pad":
            scale = min(scale, 1)
        return max(1, round(width * scale)), max(1, round(height * scale))

    def remove_padding(self, pixels: np.ndarray) -> np.ndarray:
        return pixels if self.resize_mode == "squash" else trim_padding(pixels)

    def __call__(self, content: bytes) -> np.ndarray:
        """Return uint8 RGB pixels of `output_shape`."""
        if self.resize_mode == "squash":
            return decode(content, self.height, self.version)
        width, height = self.compute_content_size(measure_upright_size(content))
        pixels = np.full(self.output_shape, PADDING_VALUE, np.uint8)
        pixels[:height, :width] = decode(content, (height, width), self.version)
        return pixels


def trim_padding(pixels: np.ndarray) -> np.ndarray:
    """Drop the bottom rows and right columns that hold only padding, judged by a sparse grid."""
    is_content_row = (pixels[:, ::_PADDING_PROBE_STEP] != PADDING_VALUE).any((1, 2))
    is_content_column = (pixels[::_PADDING_PROBE_STEP] != PADDING_VALUE).any(0).any(1)
    height, width = (
        len(mask) - mask[::-1].argmax() for mask in (is_content_row, is_content_column)
    )
    return pixels[:height, :width]
