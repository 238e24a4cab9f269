"""Add the labels of `data.labels` to a job's samples, beside those of its base model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from polydomain.config.loading import format_suggestion
from polydomain.data.cache import HASH_DTYPE
from polydomain.data.catalog_types import Catalog
from polydomain.data.class_spellings import select_spellings
from polydomain.data.diagnostics import IngestedCatalog
from polydomain.data.sample_table import OTHER_CLASS, Purpose, SampleTable
from polydomain.errors import PolydomainError
from polydomain.labelling.label_files import LabelFile, LabelRow
from polydomain.labelling.matching import ImageMatcher
from polydomain.labelling.spreadsheet_text import OriginalTexts

_MAX_LISTED_CLASSES = 10


@dataclass(frozen=True)
class LabelledSamples:
    samples: SampleTable
    classes: list[str]
    """The given ones, followed by those that train labels add."""
    warnings: list[str]


def attach_labels(
    files: Sequence[LabelFile],
    samples: SampleTable,
    parts: Sequence[IngestedCatalog],
    classes: list[str],
    *,
    allows_new_classes: bool,
) -> LabelledSamples:
    """A later label of an image replaces an earlier one."""
    if not files:
        return LabelledSamples(samples, classes, [])
    matcher = ImageMatcher(samples, parts)
    rows_by_hash: dict[bytes, LabelRow] = {}
    for file in files:
        rows_by_hash |= _drop_repeats(file.rows, matcher.match_rows(file.rows))
    locations = ", ".join(file.location for file in files)
    rows = _respell_labels(list(rows_by_hash.values()), classes, locations)
    rows_by_hash = dict(zip(rows_by_hash, rows, strict=True))
    is_matched = np.isin(samples.pixel_hashes, np.array(list(rows_by_hash), HASH_DTYPE))
    indices = np.flatnonzero(is_matched & ~samples.is_labelled)
    rows = [rows_by_hash[pixel_hash] for pixel_hash in samples.pixel_hashes[indices]]

    warnings = [warning for file in files for warning in file.warnings]
    purposes, was_trained = samples.purposes.copy(), samples.has_train_label
    purposes[indices] = [row.purpose for row in rows]
    if (is_reused := was_trained & (purposes == Purpose.AUDIT)).any():
        purposes[is_reused] = Purpose.TRAIN
        warnings.append(
            f"Audit rows whose images the model has trained on, and which stay train labels: "
            f"{is_reused.sum():,}."
        )
    is_train = purposes[indices] != Purpose.AUDIT
    new_rows = [
        r for r, flag in zip(rows, is_train, strict=True) if flag and r.label not in classes
    ]
    if new_rows and not allows_new_classes:
        raise PolydomainError(
            f"{new_rows[0].position}: {new_rows[0].label!r} would be a third class, but "
            f"data.positive_class needs two: {', '.join(classes)}."
        )
    all_classes = classes + sorted({row.label for row in new_rows})
    warnings += _describe_new_classes(rows, classes, all_classes)
    labels, class_indices = samples.target_labels.copy(), {c: i for i, c in enumerate(all_classes)}
    labels[indices] = [class_indices.get(row.label, OTHER_CLASS) for row in rows]
    is_label_new = (labels != samples.target_labels) | ~was_trained
    samples = samples.with_columns(target_label=labels, purpose=purposes, is_label_new=is_label_new)
    return LabelledSamples(samples, all_classes, warnings)


def _drop_repeats(rows: Sequence[LabelRow], hashes: Sequence[bytes]) -> dict[bytes, LabelRow]:
    """An image that one file lists for both purposes trains."""
    rows_by_hash: dict[bytes, LabelRow] = {}
    for row, pixel_hash in zip(rows, hashes, strict=True):
        first = rows_by_hash.setdefault(pixel_hash, row)
        if first.label != row.label:
            raise PolydomainError(
                f"{row.position}: the label is {row.label!r}, but the same image has "
                f"{first.label!r} in {first.position}. Remove one of the rows."
            )
        if first.purpose == Purpose.AUDIT:
            rows_by_hash[pixel_hash] = row
    return rows_by_hash


def _respell_labels(rows: list[LabelRow], classes: list[str], location: str) -> list[LabelRow]:
    texts = OriginalTexts(set(classes))
    originals = {label: texts.find_originals(label) for label in {row.label for row in rows}}
    names = {
        label: matches[0] if len(matches) == 1 else label for label, matches in originals.items()
    }
    catalog = Catalog(location, [], list(names.values()), [], [], {}, [])
    spellings = select_spellings([], [catalog], classes)
    return [replace(row, label=spellings.get(names[row.label], names[row.label])) for row in rows]


def _describe_new_classes(
    rows: Sequence[LabelRow], classes: list[str], all_classes: list[str]
) -> Iterator[str]:
    counts = Counter(row.label for row in rows if row.label not in classes)
    for name, count in counts.most_common(_MAX_LISTED_CLASSES):
        effect = (
            "is added to the model"
            if name in all_classes
            else "has no train label, so its audit images count as errors"
        )
        yield (
            f"The class {name!r} of data.labels is new and {effect} (labels: {count:,})."
            + format_suggestion(name, classes)
        )
