"""Align preprocessed images to the templates of a model. Training and serving share it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polydomain.data.preprocessor import PADDING_VALUE
from polydomain.documents.registration import View
from polydomain.documents.template import Alignment, Template, align_image

UNALIGNED = Alignment(-1, np.eye(3))


@dataclass(frozen=True)
class Aligner:
    templates: Sequence[Template]

    def find_alignment(self, pixels: np.ndarray) -> Alignment:
        return align_image(View.from_padded(pixels), self.templates) or UNALIGNED

    def apply_alignment(self, pixels: np.ndarray, alignment: Alignment) -> np.ndarray:
        """Return an image of the same shape with the document in its top left corner. An image
        that matches no template is returned as it is."""
        if alignment.template_index < 0:
            return pixels
        template = self.templates[alignment.template_index]
        document = template.normalize(View.from_padded(pixels), alignment.homography)
        canvas = np.full_like(pixels, PADDING_VALUE)
        canvas[: document.shape[0], : document.shape[1]] = document
        return canvas

    def align_batch(self, batch: np.ndarray) -> tuple[np.ndarray, list[Alignment]]:
        alignments = [self.find_alignment(pixels) for pixels in batch]
        return np.stack(list(map(self.apply_alignment, batch, alignments))), alignments
