"""The schema of `summary.json`. Its field names are the documented keys."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from polydomain.models.manifest import (
    GENERAL,
    BranchStatus,
    DomainStatus,
    DomainThreshold,
    Manifest,
)
from polydomain.pipeline.comparison import Comparisons
from polydomain.pipeline.target_accuracy import TargetSummary


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class DomainStatistics(_Record):
    name: str
    images: int
    labelled: int
    unlabelled: int
    spread: float
    distance_from_source: float | None
    """None in a job without labelled images, and for the patch head."""
    examples: list[str]


class DomainSummary(DomainStatistics):
    status: DomainStatus
    status_reason: str
    branch: str
    branch_status: BranchStatus
    verdict: str
    """The message of `branch_status`."""
    class_shares: dict[str, float] | None
    change: Literal["new", "retrained", "unchanged"]
    threshold: DomainThreshold | None = None


class DomainAccuracy(_Record):
    images: int
    accuracy: float
    general_accuracy: float
    """That of the general branch on the same images."""


class HoldoutSummary(_Record):
    images: int
    accuracy: float
    per_domain: dict[str, DomainAccuracy]


class AuditSummary(_Record):
    source_only: dict[str, Any]
    """An evaluation report, as `polydomain evaluate` returns it."""
    adapted: dict[str, Any]
    excluded: int
    """The number of audit images that overlap the source."""
    by_found_domain: dict[str, DomainAccuracy]


class DiscoverySummary(_Record):
    domains: Sequence[DomainStatistics]
    clusters: int
    novel_images: int
    class_dependence: float
    warnings: list[str]


class TrainingSummary(DiscoverySummary):
    """What the workers know."""

    domains: Sequence[DomainSummary]
    parameters: int
    text_prior: str | None = None
    """Whether this job used the class names as a prior, and if not, why."""
    holdout: HoldoutSummary | None
    target: TargetSummary | None = None
    comparison: Comparisons | None = None

    def collect_metrics(self) -> dict[str, float]:
        """Return the MLflow metrics that every run and trial has."""
        statuses = [domain.status for domain in self.domains]
        metrics = {
            "clusters": float(self.clusters),
            "domains": float(len(self.domains)),
            "branches": float(len({domain.branch for domain in self.domains} - {GENERAL})),
            "novel_images": float(self.novel_images),
            "unreliable_domains": float(statuses.count(DomainStatus.UNRELIABLE)),
        }
        if self.target:
            metrics |= self.target.collect_metrics("target")
            for domain_id, domain in enumerate(self.domains):
                if accuracy := self.target.per_domain.get(domain.name):
                    metrics |= accuracy.collect_metrics(f"target/{domain_id}")
        return metrics | ({"holdout/accuracy": self.holdout.accuracy} if self.holdout else {})


class JobSummary(TrainingSummary):
    """With what the driver adds."""

    classes: list[str]
    data: dict[str, Any]
    """The findings of `polydomain check`."""
    audit: AuditSummary | None
    unreadable: list[dict[str, str]]
    tracking: dict[str, str] | None
    report: str | None = None
    search: dict[str, Any] | None = None

    def collect_metrics(self) -> dict[str, float]:
        """Metrics that need `data.audit` start with `oracle`."""
        metrics = super().collect_metrics()
        if self.audit:
            for name in ("accuracy", "balanced_accuracy"):
                metrics[f"oracle/{name}"] = self.audit.adapted[name]
                metrics[f"oracle/source_only_{name}"] = self.audit.source_only[name]
        return metrics

    def to_json_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=None if self.search else {"search"})


def compute_domain_accuracies(
    manifest: Manifest,
    domain_ids: np.ndarray,
    is_correct: np.ndarray,
    is_general_correct: np.ndarray,
) -> dict[str, DomainAccuracy]:
    return {
        domain.name: DomainAccuracy(
            images=int(mask.sum()),
            accuracy=float(is_correct[mask].mean()),
            general_accuracy=float(is_general_correct[mask].mean()),
        )
        for domain_id, domain in enumerate(manifest.domains)
        if (mask := domain_ids == domain_id).any()
    }
