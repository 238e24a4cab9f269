"""What each part of the patch head's training adds, on photos of a type without labels."""

import copy
from contextlib import nullcontext
from functools import cache, partial
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.accuracy.sidtd import (
    DOCUMENT_TYPES,
    convert_to_photos,
    decode_images,
    get_forged_mask,
    measure_detection,
    split_by_group,
)
from benchmarks.harness import (
    BenchmarkContext,
    format_mean_std,
    load_or_compute_result,
    print_table,
)
from polydomain.documents import crops
from polydomain.documents.crops import IGNORED, DocumentPool
from polydomain.documents.registration import View
from polydomain.documents.template import align_image
from polydomain.documents.type_search import find_templates
from polydomain.models.hardware import select_hardware
from polydomain.models.layers import to_float_images
from polydomain.models.patch_scorer import TOP_PATCH_COUNT, PatchScorer
from polydomain.training.patches import task
from polydomain.training.patches.fitting import compute_document_scores
from polydomain.training.patches.task import EditDetectionTask, Schedule
from polydomain.training.trainer import fit
from polydomain.training.worker import Worker

_PRETRAINING, _ADAPTATION = Schedule(400, 32, 4e-3, "pretrain"), Schedule(500, 32, 4e-3, "adapt")
_CHANGES = {
    "Default": nullcontext,
    "No source": nullcontext,
    "No template": nullcontext,
    "No rendered fonts": lambda: patch.object(crops, "_TEXT_EDIT_FRACTIONS", (0, 0.55, 0.4, 0.05)),
    "No pasted fields": lambda: patch.object(crops, "_TEXT_EDIT_FRACTIONS", (0.6, 0.4, 0, 0)),
    "No swapped portraits": lambda: patch.object(crops, "_PORTRAIT_EDIT_FRACTION", 0),
    "No trimmed loss": lambda: patch.object(task, "_UNTRIMMED_STEP_FRACTION", 1),
    "With self-training": nullcontext,
    "With adversarial alignment": nullcontext,
}


class SelfTrainingTask(EditDetectionTask):
    """Documents that score well above the pool's lower quartile count as labelled forgeries."""

    def select_forged(self, labels: Tensor, logits: Tensor) -> Tensor:
        scores = logits.topk(TOP_PATCH_COUNT).values.mean(1)
        return scores > scores.quantile(0.25) + 4


class AdversarialTask(EditDetectionTask):
    """As in ADDA, patch features learn to pass for those of the frozen source network."""

    def attach_source(self, scorer: PatchScorer, pool: DocumentPool) -> None:
        self.source = EditDetectionTask("source", scorer, [pool], _ADAPTATION, self.worker)
        self.source.eval().requires_grad_(False)
        self.discriminator = nn.Sequential(nn.Conv2d(64, 64, 1), nn.ReLU(), nn.Conv2d(64, 1, 1))
        self.discriminator_optimizer = torch.optim.Adam(self.discriminator.parameters(), 1e-3)

    def extract_features(self, inputs: dict[str, Tensor]) -> Tensor:
        self.features = super().extract_features(inputs)
        return self.features

    def compute_losses(self, inputs: dict, step: int, generator: torch.Generator) -> dict:
        losses = super().compute_losses(inputs, step, generator)
        source_images = to_float_images(self.source.draw_inputs(step, generator)["pixels"])
        source_logits = self.discriminator(self.source.scorer.extract_features(source_images))
        target_logits = self.discriminator(self.features.detach())
        self.discriminator_optimizer.zero_grad()
        (functional.softplus(-source_logits) + functional.softplus(target_logits)).mean().backward()
        self.discriminator_optimizer.step()
        torch.clear_autocast_cache()
        confusion = functional.softplus(-self.discriminator(self.features).float()).mean()
        return losses | {"adversarial": 0.1 * confusion}


def benchmark_patch_ablation(context: BenchmarkContext) -> None:
    @cache
    def load_pools(name: str, seed: int) -> list[DocumentPool]:
        """Return the pool and the test documents, both with their labels."""
        rng = np.random.default_rng(seed)
        tables = [t.take(rng.permutation(len(t))) for t in split_by_group(context, name, seed)]
        views = [list(map(View, decode_images(convert_to_photos(t, rng)))) for t in tables]
        (template,) = find_templates(views[0], 16, 1, (1024, 1024))
        return [
            DocumentPool(
                template,
                np.stack(
                    [template.normalize(v, align_image(v, [template]).homography) for v in part]
                ),
                get_forged_mask(table).astype(int),
            )
            for part, table in zip(views, tables, strict=True)
        ]

    def create_scorer(seed: int) -> PatchScorer:
        torch.manual_seed(seed)
        return PatchScorer().to(memory_format=torch.channels_last)

    @cache
    def pretrain(name: str, seed: int) -> PatchScorer:
        scorer, worker = create_scorer(seed), Worker(select_hardware("cpu"), seed)
        fit(
            EditDetectionTask("pretrain", scorer, load_pools(name, seed)[:1], _PRETRAINING, worker),
            worker,
        )
        return scorer

    def measure(variant: str, seed: int) -> dict:
        (source_name, name), worker = DOCUMENT_TYPES, Worker(select_hardware("cpu"), seed)
        (pool, test), source_scorer = load_pools(name, seed), pretrain(source_name, seed)
        pool = DocumentPool(pool.template, pool.documents, np.full_like(pool.labels, IGNORED))
        scorer = create_scorer(seed) if variant == "No source" else copy.deepcopy(source_scorer)
        if variant != "No template":
            scorer.set_template(pool.template.channels)
        task_types = {
            "With self-training": SelfTrainingTask,
            "With adversarial alignment": AdversarialTask,
        }
        training = task_types.get(variant, EditDetectionTask)(
            "adapt", scorer, [pool], _ADAPTATION, worker
        )
        if isinstance(training, AdversarialTask):
            training.attach_source(copy.deepcopy(source_scorer), load_pools(source_name, seed)[0])
        with _CHANGES[variant]():
            fit(training, worker)
        return measure_detection(
            test.labels, compute_document_scores(scorer, test.documents, worker.hardware)
        )

    def format_cell(variant: str) -> str:
        keys = {seed: f"ablation-{variant}-seed{seed}" for seed in context.seeds}
        runs = [load_or_compute_result(keys[s], partial(measure, variant, s)) for s in keys]
        return format_mean_std((run["auc"] for run in runs), 3)

    print_table(["Training", "AUC"], ([variant, format_cell(variant)] for variant in _CHANGES))
