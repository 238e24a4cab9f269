"""The parts of a trained model, as they are stored. `inference.Predictor` runs them."""

from dataclasses import dataclass, replace
from typing import Self

from polydomain.config.schema import Decision
from polydomain.models.manifest import Manifest
from polydomain.models.network import Network
from polydomain.models.novelty import NoveltyDetector
from polydomain.models.router import Projection, Router
from polydomain.models.unknown_classes import UnknownClassDetector


@dataclass(frozen=True)
class Model:
    manifest: Manifest
    network: Network
    projection: Projection
    router: Router
    novelty_detector: NoveltyDetector | None = None
    unknown_class_detector: UnknownClassDetector | None = None

    def with_manifest_fields(self, **fields: object) -> Self:
        return replace(self, manifest=self.manifest.model_copy(update=fields))

    def with_threshold(self, threshold: float | None) -> Self:
        return replace(self, manifest=self.manifest.with_threshold(threshold))

    def with_min_confidence(self, decision: Decision) -> Self:
        """Only a value that the user has set overrides the model's."""
        fields = decision.model_dump(include={"min_confidence"}, exclude_unset=True)
        return self.with_manifest_fields(**fields)
