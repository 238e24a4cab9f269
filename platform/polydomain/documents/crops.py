"""Training crops of one document type: unedited, with a generated edit, or on a real one."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from polydomain.documents import PATCH_SIDE, edits
from polydomain.documents.fields import Box, find_portraits, find_text_lines
from polydomain.documents.template import Template

CROP_HEIGHT, CROP_WIDTH = 48, 96
GENUINE, FORGED, IGNORED = 0, 1, -1
"""Labels of documents and of patches. A document without a label is IGNORED."""

_TEXT_EDITS = (edits.rewrite_text, edits.reshape_text, edits.paste_region, edits.cover_region)
_TEXT_EDIT_FRACTIONS = (0.45, 0.3, 0.22, 0.03)
_PORTRAIT_EDIT_FRACTION = 0.1
_PLAIN_CROP_FRACTIONS = (0.55, 0.2, 0.1, 0.15)
"""On text, on frequent false alarms, on portraits, and anywhere."""
_REDRAWN_FRACTION = 0.3
_MIN_CHANGE = 25
_MIN_CHANGED_FRACTION = 0.1
_FIELD_DOCUMENT_COUNT, _BACKGROUND_DOCUMENT_COUNT = 128, 32
_MIN_BACKGROUND_INK, _MIN_PAPER_LEVEL = 60, 150


class Crop(NamedTuple):
    pixels: np.ndarray
    box: Box
    document_index: int
    targets: np.ndarray
    """The label of each patch."""
    may_be_forged: bool
    """Whether a patch labelled GENUINE may be a real edit in an unlabelled document."""


@dataclass(frozen=True)
class DocumentPool:
    template: Template
    documents: np.ndarray
    """uint8 (n, height, width, 3), in the template's frame."""
    labels: np.ndarray

    @property
    def grid_shape(self) -> tuple[int, int]:
        return self.documents.shape[1] // PATCH_SIDE, self.documents.shape[2] // PATCH_SIDE

    def draw_edited_crop(self, rng: np.random.Generator) -> Crop:
        document_index, field = self._draw_text_line(rng)
        edit = _TEXT_EDITS[rng.choice(len(_TEXT_EDITS), p=_TEXT_EDIT_FRACTIONS)]
        if is_portrait := bool(self._portraits) and rng.random() < _PORTRAIT_EDIT_FRACTION:
            field, edit = self._draw_portrait(rng), edits.paste_region
            field = field.expand(*(rng.uniform(0, 0.2, 2) * field[2:]).astype(int).tolist())
        crop = self._cut_crop(document_index, field, rng)
        original, field = crop.pixels.copy(), field.shift(-crop.box.left, -crop.box.top)
        edit(crop.pixels, self._draw_sources(crop.box, rng), field, rng)
        difference = cv2.cvtColor(cv2.absdiff(crop.pixels, original), cv2.COLOR_RGB2GRAY)
        is_changed = difference > _MIN_CHANGE
        is_visible = is_changed.copy()
        if is_portrait:  # Another face is no sign of an edit. The seam and a moved design are.
            interior = field.expand(-2, -2).slices
            is_visible[interior] &= self.template.channels[crop.box.slices][interior][..., 5] > 0
        is_near_change = cv2.dilate(_pool_patches(is_changed), np.ones((3, 5))) > 0
        crop.targets[is_near_change] = IGNORED
        crop.targets[_pool_patches(is_visible) > _MIN_CHANGED_FRACTION] = FORGED
        return crop

    def draw_plain_crop(self, rng: np.random.Generator, patch_weights: np.ndarray) -> Crop:
        """`patch_weights` is high for the patches that raise false alarms."""
        document_index, field = self._draw_text_line(rng)
        source = rng.choice(len(_PLAIN_CROP_FRACTIONS), p=_PLAIN_CROP_FRACTIONS)
        if source == 1:
            cumulative = patch_weights.cumsum()
            field = self._get_patch_box(int(cumulative.searchsorted(rng.random() * cumulative[-1])))
        elif source == 2 and self._portraits:
            field = self._draw_portrait(rng)
        elif source != 0:
            field = Box(0, 0, *self.template.view.size)
        crop = self._cut_crop(document_index, field, rng)
        if source == 0 and rng.random() < _REDRAWN_FRACTION:
            field = field.shift(-crop.box.left, -crop.box.top)
            edits.redraw_text(crop.pixels, self._draw_sources(crop.box, rng), field, rng)
        return crop

    def draw_suspect_crop(self, rng: np.random.Generator, suspect_patches: np.ndarray) -> Crop:
        """`suspect_patches` has each forged document's most suspicious patch, and -1 for others."""
        document_index = int(rng.choice(np.flatnonzero(suspect_patches >= 0)))
        patch = self._get_patch_box(int(suspect_patches[document_index]))
        crop = self._cut_crop(document_index, patch.expand(2 * PATCH_SIDE, 0), rng)
        crop.targets[:] = IGNORED
        row, column = (np.subtract(patch[:2], crop.box[:2]) // PATCH_SIDE)[::-1]
        crop.targets[row, column] = FORGED
        return crop

    def draw_forgery(self, rng: np.random.Generator) -> np.ndarray:
        """Return a whole document with a generated edit."""
        crop = self.draw_edited_crop(rng)
        document = self.documents[crop.document_index].copy()
        document[crop.box.slices] = crop.pixels
        return document

    @cached_property
    def _base_indices(self) -> np.ndarray:
        """The documents that crops are cut from: those not known to be forged, if they suffice."""
        indices = np.flatnonzero(self.labels != FORGED)
        return indices if 4 * len(indices) >= len(self.labels) else np.arange(len(self.labels))

    @cached_property
    def _portraits(self) -> list[Box]:
        documents = self.documents[:_FIELD_DOCUMENT_COUNT:2]
        return find_portraits(np.stack([cv2.cvtColor(d, cv2.COLOR_RGB2GRAY) for d in documents]))

    @cached_property
    def _text_lines(self) -> tuple[list[tuple[int, Box]], np.ndarray]:
        """Each line with its document's index, and the lines' cumulative sampling weights."""
        # No crop covers the pixels beyond the last whole patch.
        height, width = (PATCH_SIDE * count for count in self.grid_shape)
        blank = self.template.view.pixels[:height, :width]
        lines = [
            (index, box)
            for index in self._base_indices.tolist()
            for box in find_text_lines(self.documents[index, :height, :width], blank)
        ]
        # A document without text is edited anywhere.
        lines = lines or [
            (index, Box(left, top, CROP_WIDTH // 2, CROP_HEIGHT // 3))
            for index in self._base_indices.tolist()
            for left in range(0, width - CROP_WIDTH // 2, CROP_WIDTH)
            for top in range(0, height - CROP_HEIGHT // 3, CROP_HEIGHT)
        ]
        return lines, np.cumsum([self._weigh_text_line(box) for _, box in lines])

    def _weigh_text_line(self, box: Box) -> float:
        """Prefer long lines of full-size text. Most detections on a portrait or on a dark band are
        not text."""
        surroundings = self.template.channels[box.expand(2, 2).slices][::2, ::2, :3].max(2)
        is_doubtful = np.median(surroundings) < _MIN_PAPER_LEVEL or any(
            portrait.contains(box) for portrait in self._portraits
        )
        weight = min(6, max(2, box.width / box.height)) * min(1, box.height / 10) ** 2
        return 0.05 * weight if is_doubtful else weight

    @cached_property
    def _background(self) -> np.ndarray:
        """Dark text covers a pixel in few documents, so a high quantile has none."""
        documents = self.documents[:_BACKGROUND_DOCUMENT_COUNT]
        background = np.sort(documents, axis=0)[len(documents) * 7 // 8]
        # Text that most documents share remains, and is closed over.
        side = min(background.shape[:2]) // 50 | 1
        closed = cv2.morphologyEx(background, cv2.MORPH_CLOSE, np.ones((side, side)))
        is_ink = (cv2.absdiff(closed, background).max(2) > _MIN_BACKGROUND_INK).astype(np.uint8)
        return cv2.copyTo(closed, cv2.dilate(is_ink, np.ones((3, 3))), background)

    def _draw_sources(self, box: Box, rng: np.random.Generator) -> edits.Sources:
        donor = self.documents[rng.choice(self._base_indices)]
        return edits.Sources(donor[box.slices], self._background[box.slices])

    def _draw_text_line(self, rng: np.random.Generator) -> tuple[int, Box]:
        lines, cumulative = self._text_lines
        return lines[cumulative.searchsorted(rng.random() * cumulative[-1])]

    def _draw_portrait(self, rng: np.random.Generator) -> Box:
        return self._portraits[rng.integers(len(self._portraits))]

    def _get_patch_box(self, patch_index: int) -> Box:
        row, column = divmod(patch_index, self.grid_shape[1])
        return Box(column * PATCH_SIDE, row * PATCH_SIDE, PATCH_SIDE, PATCH_SIDE)

    def _cut_crop(self, document_index: int, field: Box, rng: np.random.Generator) -> Crop:
        """Return a crop on the patch grid, centered near a random point of `field`."""
        x = field.left + rng.random() * field.width
        y = field.top + rng.random() * field.height + rng.uniform(-6, 6)
        left, top = (
            PATCH_SIDE
            * min(max(0, round((center - side / 2) / PATCH_SIDE)), count - side // PATCH_SIDE)
            for center, side, count in zip(
                (x, y), (CROP_WIDTH, CROP_HEIGHT), self.grid_shape[::-1], strict=True
            )
        )
        box = Box(left, top, CROP_WIDTH, CROP_HEIGHT)
        targets = np.full((CROP_HEIGHT // PATCH_SIDE, CROP_WIDTH // PATCH_SIDE), GENUINE, np.int8)
        pixels = self.documents[document_index][box.slices].copy()
        return Crop(pixels, box, document_index, targets, self.labels[document_index] != GENUINE)


def recompress(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply random exposure, glare and JPEG, so that none of them tells an edit apart."""
    if rng.random() < 0.5:
        options = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(75, 98))]
        decoded = cv2.imdecode(cv2.imencode(".jpg", pixels, options)[1], cv2.IMREAD_COLOR)
        assert decoded is not None
        pixels = decoded
    gain, glare = np.exp(rng.normal(0, 0.04) + rng.normal(0, 0.015, 3)), max(0, rng.normal(0, 0.1))
    return cv2.transform(pixels, np.column_stack([np.diag(gain * (1 - glare)), [220 * glare] * 3]))


def _pool_patches(mask: np.ndarray) -> np.ndarray:
    scale = 1 / PATCH_SIDE
    return cv2.resize(mask.astype("f4"), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
