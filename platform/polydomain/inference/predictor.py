"""Route and classify. Training, auditing, tuning and serving all predict through this class."""

import copy
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from polydomain.inference.review import NO_REVIEW, compute_review_reasons
from polydomain.models.branch import Branch
from polydomain.models.folding import copy_for_inference
from polydomain.models.hardware import Hardware
from polydomain.models.layers import to_float_images
from polydomain.models.manifest import GENERAL, Manifest
from polydomain.models.model import Model
from polydomain.models.novelty import compute_pixel_statistics
from polydomain.models.router import NOVEL

if TYPE_CHECKING:
    from polydomain.documents.aligner import Aligner


class PredictorOutput(NamedTuple):
    probabilities: Tensor
    domain_ids: Tensor
    is_novel: Tensor
    review: Tensor
    review_reasons: Tensor
    """A `ReviewReason`, or NO_REVIEW."""


class Classification(NamedTuple):
    probabilities: Tensor
    is_unknown_class: Tensor


class EncodedBatch(NamedTuple):
    features: Tensor
    """The trunk's output."""
    points: Tensor
    """The projected embeddings."""
    pixel_statistics: Tensor | None


class Predictor(nn.Module):
    """Holds one inference copy of the model's network. It has no mutable state, so threads can
    share it, and a pooled head's `forward` can be exported with `torch.export`."""

    def __init__(self, model: Model, hardware: Hardware) -> None:
        super().__init__()
        self.manifest, self.hardware, device = model.manifest, hardware, hardware.device
        self.network = copy_for_inference(model.network, bf16=hardware.bf16).to(device)
        self.projection, self.router = model.projection.to(device), model.router.to(device)
        self.novelty_detector = model.novelty_detector and model.novelty_detector.to(device)
        detector = model.unknown_class_detector
        self.unknown_class_detector = detector and detector.to(device)
        self.batch_size = hardware.get_inference_batch_size(model.manifest.architecture.image_size)
        self.aligner: Aligner | None = None
        if model.manifest.architecture.has_patch_head:
            from polydomain.documents import aligner  # Other models need no OpenCV.

            self.aligner = aligner.Aligner(model.network.templates.list_templates())

    def with_manifest(self, manifest: Manifest) -> Self:
        """Return a predictor that shares this one's tensors."""
        predictor = copy.copy(self)
        predictor.manifest = manifest
        return predictor

    def forward(
        self, pixels: Tensor, given_ids: Tensor | None = None, *, source_only: bool = False
    ) -> PredictorOutput:
        """`pixels` is uint8 (n, height, width, 3). `source_only` uses the general branch alone."""
        batch = self.encode(pixels)
        domain_ids = self.route(batch.points, batch.pixel_statistics, given_ids)
        branch_domain_ids = self.map_to_general(domain_ids) if source_only else domain_ids
        probabilities, is_unknown_class = self.classify(batch.features, branch_domain_ids)
        reasons = compute_review_reasons(self.manifest, probabilities, domain_ids, is_unknown_class)
        return PredictorOutput(
            probabilities, domain_ids, domain_ids == NOVEL, reasons != NO_REVIEW, reasons
        )

    @torch.no_grad()
    def predict(
        self,
        pixels: np.ndarray,
        given_domains: Sequence[str | None] = (),
        *,
        source_only: bool = False,
    ) -> PredictorOutput:
        """Run `forward` on any number of decoded images, and return CPU tensors."""
        outputs = [
            self(batch, self.get_given_ids(given_domains[rows]), source_only=source_only)
            for rows, batch in self.split_batches(pixels)
        ]
        if not outputs:
            no_ids = torch.empty(0, dtype=torch.long)
            probabilities = torch.empty(0, len(self.manifest.classes))
            outputs = [(probabilities, no_ids, no_ids.bool(), no_ids.bool(), no_ids)]
        return PredictorOutput(*(torch.cat(column).cpu() for column in zip(*outputs, strict=True)))

    def split_batches(self, pixels: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(pixels), self.batch_size):
            rows = slice(start, start + self.batch_size)
            yield rows, torch.tensor(pixels[rows], device=self.hardware.device)

    def encode(self, pixels: Tensor) -> EncodedBatch:
        if self.aligner:
            aligned, alignments = self.aligner.align_batch(pixels.cpu().numpy())
            points = torch.tensor([[float(alignment.template_index)] for alignment in alignments])
            return EncodedBatch(to_float_images(torch.from_numpy(aligned).to(pixels)), points, None)
        with self.hardware.autocast():
            features, embeddings = self.network(to_float_images(pixels))
        statistics = compute_pixel_statistics(pixels) if self.novelty_detector else None
        return EncodedBatch(features, self.projection(embeddings), statistics)

    def route(
        self, points: Tensor, pixel_statistics: Tensor | None, given_ids: Tensor | None = None
    ) -> Tensor:
        """Return each sample's domain id, or NOVEL. An id in `given_ids` overrides the router."""
        device = self.hardware.device
        domain_ids = self.router(points.to(device))
        if self.novelty_detector and pixel_statistics is not None:
            is_novel = self.novelty_detector.detect_novel(pixel_statistics.to(device), domain_ids)
            domain_ids = domain_ids.masked_fill(is_novel, NOVEL)
        if given_ids is None:
            return domain_ids
        given_ids = given_ids.to(device)
        return torch.where(given_ids == NOVEL, domain_ids, given_ids)

    def map_to_general(self, domain_ids: Tensor) -> Tensor:
        """Replace the id of each domain that has its own branch with NOVEL. The others keep their
        unknown-class prototypes, which are in the general branch's feature space."""
        has_branch = [domain.branch != GENERAL for domain in self.manifest.domains]
        mask = torch.tensor(has_branch, device=domain_ids.device)[domain_ids]
        return domain_ids.masked_fill(mask, NOVEL)

    def classify(self, features: Tensor, domain_ids: Tensor) -> Classification:
        """Classify each row with the branch of its domain. Probabilities are calibrated."""
        features, domain_ids = (
            tensor.to(self.hardware.device) for tensor in (features, domain_ids)
        )
        probabilities = torch.zeros(
            features.shape[0], len(self.manifest.classes), device=features.device
        )
        is_unknown_class = torch.zeros_like(domain_ids, dtype=torch.bool)
        if torch.compiler.is_exporting():  # A graph cannot select rows by their values.
            for domain_id in (NOVEL, *range(len(self.manifest.domains))):
                mask, result = domain_ids == domain_id, self.classify_domain(features, domain_id)
                probabilities += mask[:, None] * result.probabilities
                is_unknown_class = is_unknown_class | (mask & result.is_unknown_class)
            return Classification(probabilities, is_unknown_class)
        for domain_id in domain_ids.unique().tolist():
            mask = domain_ids == domain_id
            probabilities[mask], is_unknown_class[mask] = self.classify_domain(
                features if mask.all() else features[mask], domain_id
            )
        return Classification(probabilities, is_unknown_class)

    def classify_domain(self, features: Tensor, domain_id: int) -> Classification:
        branch, detector = self.get_branch(domain_id), self.unknown_class_detector
        with self.hardware.autocast():
            neck_inputs = branch.stages(features)
            logits = branch.classify(branch.neck(neck_inputs))
        is_unknown_class = (
            logits.new_zeros(logits.shape[0], dtype=torch.bool)
            if detector is None
            else detector.detect_unknown(neck_inputs, domain_id)
        )
        return Classification(branch.to_probabilities(logits), is_unknown_class)

    def get_branch(self, domain_id: int) -> Branch:
        return self.network.get_branch(self.manifest.get_branch_name(domain_id))

    def get_given_ids(self, names: Sequence[str | None]) -> Tensor | None:
        """Return the id of each named domain, or None if the model ignores the domain column."""
        if not (self.manifest.domains_given and len(names)):
            return None
        ids = {domain.name: index for index, domain in enumerate(self.manifest.domains)}
        return torch.tensor([ids.get(name or "", NOVEL) for name in names])
