"""Find the document types among images, by geometric verification against a seed image."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import cv2
import numpy as np

from polydomain.documents.fields import measure_contrast
from polydomain.documents.framing import Member, find_frame
from polydomain.documents.registration import (
    View,
    extract_detail,
    match_keypoints,
    refine_homography,
    warp_image,
)
from polydomain.documents.template import MIN_HOLDER_COUNT, Template, align_image

type MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

_MAX_FAILED_SEEDS = 12
_SEED_MEMBER_COUNT, _TEMPLATE_MEMBER_COUNT = 16, 48
_MIN_SEED_SIMILARITY = 0.4
_CONTRAST, _WHITE_LEVEL, _MAX_GAIN = 200, 235, 3
_MIN_CHANGED_FRACTION = 0.006
"""Of the area, between the documents of two holders."""


def find_templates(
    images: Sequence[View],
    min_support: int,
    max_count: int,
    max_shape: tuple[int, int],
    map_items: MapFunction = map,
) -> list[Template]:
    """Return a template, at most `max_shape` in size, for each type with `min_support` images."""
    templates: list[Template] = []
    remaining, failure_count = list(images), 0
    min_support = max(min_support, MIN_HOLDER_COUNT)
    while (
        len(remaining) >= min_support
        and len(templates) < max_count
        and failure_count < _MAX_FAILED_SEEDS
    ):
        template = _grow_template(remaining, max_shape, map_items)
        members = _align_members(remaining, template, map_items) if template else []
        if template and len(members) >= min_support:
            templates.append(template)
            member_ids, failure_count = {id(image) for image, _ in members}, 0
            remaining = [image for image in remaining if id(image) not in member_ids]
        else:
            remaining, failure_count = [*remaining[1:], remaining[0]], failure_count + 1
    return templates


def _grow_template(
    images: Sequence[View], max_shape: tuple[int, int], map_items: MapFunction
) -> Template | None:
    """Build a draft from the first image's closest matches, and a template from the draft's."""
    seed = images[0]
    matches = [m for m in map_items(lambda image: _match_seed(seed, image), images) if m]
    matches.sort(key=lambda match: -match[0])
    if len(matches) < MIN_HOLDER_COUNT:
        return None
    # Documents of other types may share a part with the seed, and correlate less than its own.
    min_similarity = 0.8 * matches[MIN_HOLDER_COUNT - 1][0]
    members = [member for score, member in matches[:_SEED_MEMBER_COUNT] if score >= min_similarity]
    if not (draft := _build_draft(members, max_shape)):
        return None
    members = _align_members(images, draft, map_items)
    documents = _select_distinct(draft.normalize(*member) for member in members)
    return Template.from_documents(documents) if len(documents) >= MIN_HOLDER_COUNT else None


def _match_seed(seed: View, image: View) -> tuple[float, Member] | None:
    if not (match := match_keypoints(seed, image)):
        return None
    homography = refine_homography(seed, image, match[0])
    gray = warp_image(image.gray, homography, seed.size, cv2.INTER_LINEAR)
    # A photo's margin shows its background.
    center = tuple(slice(side // 6, -side // 6) for side in gray.shape)
    details = [extract_detail(cv2.pyrDown(values[center])).ravel() for values in (seed.gray, gray)]
    similarity = details[0] @ details[1] / (np.prod(np.linalg.norm(details, axis=1)) + 1e-6)
    return (similarity, (image, homography)) if similarity >= _MIN_SEED_SIMILARITY else None


def _align_members(
    images: Sequence[View], template: Template, map_items: MapFunction
) -> list[Member]:
    alignments = map_items(lambda image: align_image(image, [template]), images)
    return [(image, a.homography) for image, a in zip(images, alignments, strict=True) if a]


def _build_draft(members: list[Member], max_shape: tuple[int, int]) -> Template | None:
    if (frame := find_frame(members, max_shape)) is None:
        return None
    transform, size = frame
    members = [(image, homography @ transform) for image, homography in members]
    documents = [warp_image(image.pixels, homography, size) for image, homography in members]
    # Every type gets the same contrast, however dim its photos are.
    mean = np.mean(documents, axis=0)
    low, high = np.quantile(mean[::2, ::2], [0.002, 0.99])
    gain = min(_MAX_GAIN, _CONTRAST / (high - low + 1))
    lighting = Template.from_image(
        ((mean - high) * gain + _WHITE_LEVEL).clip(0, 255).astype(np.uint8)
    )
    return Template.from_documents(np.stack([lighting.normalize(*member) for member in members]))


def _select_distinct(documents: Iterable[np.ndarray]) -> np.ndarray:
    """Keep one document for each holder. A holder with many images would show in their median."""
    selected: list[np.ndarray] = []
    bounds: list[tuple[np.ndarray, np.ndarray]] = []
    kernel = np.ones((2, 2), np.uint8)
    for pixels in documents:
        gray = cv2.pyrDown(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))
        margin = 0.2 * measure_contrast(gray)
        # The bounds tolerate half a pixel of misalignment, and differences in focus.
        changed_fractions = (np.mean((gray < low) | (gray > high)) for low, high in bounds)
        if all(fraction >= _MIN_CHANGED_FRACTION for fraction in changed_fractions):
            selected.append(pixels)
            bounds.append((cv2.erode(gray, kernel) - margin, cv2.dilate(gray, kernel) + margin))
        if len(selected) == _TEMPLATE_MEMBER_COUNT:
            break
    return np.array(selected)
