"""The findings about a job's data, which `check` and every verb that trains report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from polydomain.data.class_names import group_similar_names
from polydomain.data.diagnostics import IngestedCatalog, diagnose_data
from polydomain.data.near_duplicates import find_near_duplicates
from polydomain.data.sample_building import (
    concatenate_column,
    concatenate_pixel_hashes,
    select_thumbnails,
)
from polydomain.data.sample_table import SampleTable
from polydomain.driver.ingestion import IngestedData
from polydomain.events import EventCallback, Notice

# Stricter than for the holdout, since a false match removes a valid image from the score.
_MAX_COPY_DISTANCE = 0.06


@dataclass(frozen=True)
class DataFindings:
    data: IngestedData
    classes: list[str]
    audit_overlap: np.ndarray
    """A mask of the audit rows that are left out of the score."""

    @property
    def is_audit_scorable(self) -> bool:
        audit = self.data.audit
        return bool(audit) and bool((find_labelled_rows(audit) & ~self.audit_overlap).any())

    @cached_property
    def report(self) -> dict[str, Any]:
        data, spellings = self.data, self.data.class_spellings
        roles = {"source": data.source, "target": data.target, "audit": data.audit}
        report = diagnose_data(roles, self.classes)
        report["lookalike_classes"] += group_similar_names([*spellings, *spellings.values()])
        report["warnings"] += data.label_warnings
        report["excluded_audit_images"] = overlap_count = int(self.audit_overlap.sum())
        if overlap_count:
            example = concatenate_column(data.audit, "ids")[self.audit_overlap][0]
            report["warnings"].append(
                f"Audit images that overlap the source: {overlap_count:,}, such as {example}. They "
                "are copies of source images, share a group with them or have a train label, and "
                "are left out of the score."
            )
        if data.audit and not self.is_audit_scorable:
            warning = "No audit image is left to score. Set data.audit to other images."
            report["warnings"].append(warning)
        return report

    def emit_warnings(self, emit: EventCallback) -> None:
        for warning in self.report["warnings"]:
            emit(Notice(f"Warning: {warning}"))

    def add_to_summary(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        return {
            **summary,
            "classes": self.classes,
            "data": self.report,
            "unreadable": self.data.unreadable,
            "warnings": [*self.report["warnings"], *summary["warnings"]],
        }


def collect_findings(data: IngestedData, classes: list[str], samples: SampleTable) -> DataFindings:
    return DataFindings(data, classes, _find_audit_overlap(data, samples))


def _find_audit_overlap(data: IngestedData, samples: SampleTable) -> np.ndarray:
    """Return a mask of the audit rows that match a labelled training image or its group."""
    source, audit = data.source, data.audit
    if not audit:
        return np.zeros(0, bool)
    # An update's samples include those of its base model.
    is_trained = samples.is_labelled | samples.has_train_label
    overlap = np.isin(concatenate_pixel_hashes(audit), samples.pixel_hashes[is_trained])
    if source:
        groups = set(concatenate_column(source, "groups")[find_labelled_rows(source)]) - {""}
        overlap |= np.array([group in groups for group in concatenate_column(audit, "groups")])
        overlap |= _find_near_copies(source, audit)
    return overlap & find_labelled_rows(audit)


def _find_near_copies(
    source: Sequence[IngestedCatalog], audit: Sequence[IngestedCatalog]
) -> np.ndarray:
    """Return a mask of the audit rows that have a near-duplicate of their class in `source`."""
    parts = [*source, *audit]
    hashes, labels = concatenate_pixel_hashes(parts), concatenate_column(parts, "labels")
    source_count = sum(len(catalog) for catalog, _ in source)
    rows = np.flatnonzero(find_labelled_rows(parts))
    rows = rows[np.unique(hashes[rows], return_index=True)[1]]
    pairs = rows[find_near_duplicates(select_thumbnails(parts, rows), _MAX_COPY_DISTANCE)]
    first, second = np.sort(pairs, axis=1).T
    is_copy = (first < source_count) & (second >= source_count) & (labels[first] == labels[second])
    return np.isin(hashes[source_count:], hashes[second[is_copy]])


def find_labelled_rows(parts: Sequence[IngestedCatalog]) -> np.ndarray:
    return (concatenate_column(parts, "labels") != "") & (concatenate_pixel_hashes(parts) != b"")
