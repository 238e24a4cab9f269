"""Write the demo's source, target and audit sets as Parquet."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from polydomain.errors import PolydomainError
from polydomain.synthetic.capture import (
    COLD_WEBCAM,
    DIM_PHONE,
    FLATBED,
    GLARE,
    CaptureProfile,
    simulate_capture,
)
from polydomain.synthetic.cards import render_genuine_card, render_tampered_card
from polydomain.synthetic.designs import OSTRAVANE, QUILMARA, TESSARIM, VELDORIA, CardDesign

_TAMPERED_FRACTION, _TARGET_TAMPERED_FRACTION = 0.35, 0.1
"""Labelled sets are collected to hold forgeries. An unlabelled inbox has fewer."""
_IMAGE_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


@dataclass(frozen=True)
class SpecimenFiles:
    """Paths of the three Parquet files."""

    source: Path
    target: Path
    audit: Path


class _Domain(NamedTuple):
    design: CardDesign
    profile: CaptureProfile


class _Specimen(NamedTuple):
    jpeg: bytes
    label: str
    domain: str


_SOURCE_DOMAINS = [_Domain(VELDORIA, FLATBED)]
_TARGET_DOMAINS = [
    _Domain(OSTRAVANE, DIM_PHONE),
    _Domain(QUILMARA, GLARE),
    _Domain(TESSARIM, COLD_WEBCAM),
]


def write_specimens(
    output_directory: Path, *, seed: int = 0, per_domain: int = 120
) -> SpecimenFiles:
    """Write `genuine` and `tampered` cards to `output_directory`, deterministically for `seed`.

    The source is `per_domain` labelled cards from one domain. The target mixes
    `per_domain` cards from each of three other domains, with no labels or domain tags. The audit
    set is as many new cards from those three domains, with labels and domain tags.
    """
    if per_domain < 2:
        raise PolydomainError(f"per_domain must be at least 2, one per class; got {per_domain}.")
    if seed < 0:
        raise PolydomainError(f"seed must not be negative; got {seed}.")
    output_directory.mkdir(parents=True, exist_ok=True)
    files = SpecimenFiles(
        *(output_directory / f"{name}.parquet" for name in ("source", "target", "audit"))
    )
    source_rng, target_rng, audit_rng = np.random.default_rng(seed).spawn(3)

    source = _build_table("source", _generate_specimens(_SOURCE_DOMAINS, per_domain, source_rng))
    target = _build_table(
        "target",
        _generate_specimens(_TARGET_DOMAINS, per_domain, target_rng, _TARGET_TAMPERED_FRACTION),
    )
    audit = _build_table("audit", _generate_specimens(_TARGET_DOMAINS, per_domain, audit_rng))
    pq.write_table(source, files.source)
    pq.write_table(target.drop_columns(["label", "domain"]), files.target)
    pq.write_table(audit, files.audit)
    return files


def _generate_specimens(
    domains: list[_Domain],
    per_domain: int,
    rng: np.random.Generator,
    tampered_fraction: float = _TAMPERED_FRACTION,
) -> list[_Specimen]:
    """Cards of every domain, shuffled so that the row index reveals neither label nor domain."""
    tampered_count = round(per_domain * tampered_fraction)
    specimens = []
    for design, profile in domains:
        domain = f"{design.country.lower()}-{profile.name}"
        for label, render_card, count in (
            ("genuine", render_genuine_card, per_domain - tampered_count),
            ("tampered", render_tampered_card, tampered_count),
        ):
            specimens += [
                _Specimen(simulate_capture(render_card(design, rng), profile, rng), label, domain)
                for _ in range(count)
            ]
    return [specimens[index] for index in rng.permutation(len(specimens))]


def _build_table(split_name: str, specimens: list[_Specimen]) -> pa.Table:
    ids = [f"{split_name}-{index:05d}" for index in range(len(specimens))]
    images = [
        {"bytes": specimen.jpeg, "path": f"{image_id}.jpg"}
        for image_id, specimen in zip(ids, specimens, strict=True)
    ]
    return pa.table(
        {
            "image": pa.array(images, _IMAGE_TYPE),
            "id": ids,
            "label": [specimen.label for specimen in specimens],
            "domain": [specimen.domain for specimen in specimens],
        }
    )
