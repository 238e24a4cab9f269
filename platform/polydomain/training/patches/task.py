"""Teach a `PatchScorer` to tell generated edits from a document type's own images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from polydomain.documents import PATCH_SIDE
from polydomain.documents.crops import FORGED, GENUINE, Crop, DocumentPool, recompress
from polydomain.models.hardware import Hardware
from polydomain.models.layers import to_float_images
from polydomain.models.patch_scorer import MIN_LOGIT, PatchScorer
from polydomain.training.task import StepInputs, Task
from polydomain.training.worker import Worker

_EDITED_FRACTION, _SUSPECT_FRACTION = 3 / 8, 1 / 8
_TRIMMED_FRACTION, _MIN_TRIMMED_LOSS = 0.06, 1.5
"""The unedited crops that look most edited are left out of the loss: a pool may hold forgeries."""
_UNTRIMMED_STEP_FRACTION = 0.1
_SCAN_COUNT, _STEPS_PER_SCANNED_DOCUMENT = 4, 16
_HARD_PATCH_QUANTILE = 0.8
"""A patch that scores high in this many documents is a false alarm, since forgeries differ."""
_POSITION_RATE_SCALE = 5
"""Each position is in few crops, so its embedding needs larger steps."""


class Schedule(NamedTuple):
    steps: int
    batch_size: int
    learning_rate: float
    config_section: str


class _MinedPatches(nn.Module):
    """What the latest scan of one pool found. As buffers, they are checkpointed."""

    weights: Tensor
    suspects: Tensor

    def __init__(self, pool: DocumentPool) -> None:
        super().__init__()
        self.register_buffer("weights", torch.ones(pool.grid_shape).flatten())
        self.register_buffer("suspects", torch.full((len(pool.labels),), -1))


class EditDetectionTask(Task):
    """A scorer with a template trains on one pool. One without may train on several."""

    def __init__(
        self,
        stage: str,
        scorer: PatchScorer,
        pools: Sequence[DocumentPool],
        schedule: Schedule,
        worker: Worker,
    ) -> None:
        steps, batch_size, learning_rate, section = schedule
        super().__init__(stage, steps, anneal=True)
        self.scorer = scorer.train().requires_grad_()
        self.mined = nn.ModuleList(map(_MinedPatches, pools))
        self.pools, self.batch_size, self.worker = pools, batch_size, worker
        self.learning_rate_setting = f"{section}.learning_rate (currently {learning_rate:g})"
        layers = [p for p in scorer.parameters() if p is not scorer.position_embedding]
        groups = [
            {"params": layers, "lr": learning_rate},
            {"params": [scorer.position_embedding], "lr": _POSITION_RATE_SCALE * learning_rate},
        ]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)

    def draw_inputs(self, step: int, generator: torch.Generator) -> StepInputs:
        """Each rank generates only its own crops. They do not depend on the world size."""
        seeds = torch.randint(2**62, (self.batch_size,), generator=generator).tolist()
        crops, templates = [], []
        for index in range(self.batch_size)[self.worker.group.get_local_slice(self.batch_size)]:
            rng = np.random.default_rng(seeds[index])
            pool_index = int(rng.integers(len(self.pools)))
            crop = self._draw_crop(pool_index, index / self.batch_size, rng)
            crops.append(crop._replace(pixels=recompress(crop.pixels, rng)))
            templates.append(self.pools[pool_index].template.channels[crop.box.slices])
        columns: dict[str, list] = {
            "pixels": [crop.pixels for crop in crops],
            "templates": templates,
            "origins": [(crop.box.top, crop.box.left) for crop in crops],
            "targets": [crop.targets for crop in crops],
            "may_be_forged": [crop.may_be_forged for crop in crops],
        }
        return {name: torch.from_numpy(np.stack(values)) for name, values in columns.items()}

    def compute_losses(
        self, inputs: StepInputs, step: int, generator: torch.Generator
    ) -> dict[str, Tensor]:
        inputs = {name: values.to(self.worker.hardware.device) for name, values in inputs.items()}
        logits = self.scorer.compute_logits(self.extract_features(inputs)).flatten(1)
        targets = inputs["targets"].flatten(1)
        local_columns = [
            _compute_patch_loss(-logits, targets == FORGED, easiest=True),
            _compute_patch_loss(logits, targets == GENUINE, easiest=False),
            inputs["may_be_forged"].float(),
        ]
        columns = self.worker.group.all_gather(torch.stack(local_columns, 1), self.batch_size)
        edited_losses, plain_losses, may_be_forged = columns.unbind(1)
        if step >= _UNTRIMMED_STEP_FRACTION * self.steps:
            cutoff = plain_losses.topk(max(1, round(_TRIMMED_FRACTION * self.batch_size))).values[
                -1
            ]
            is_trimmed = (plain_losses >= cutoff.clamp_min(_MIN_TRIMMED_LOSS)) & (may_be_forged > 0)
            plain_losses = plain_losses.masked_fill(is_trimmed, 0)
        return {"edited": edited_losses.mean(), "plain": plain_losses.mean()}

    def extract_features(self, inputs: StepInputs) -> Tensor:
        images = to_float_images(inputs["pixels"])
        if not len(self.scorer.template):
            return self.scorer.extract_features(images)
        top, left = (inputs["origins"] // PATCH_SIDE).T[..., None, None]
        rows, columns = (torch.arange(n, device=top.device) for n in inputs["targets"].shape[1:])
        table = self.scorer.position_embedding
        # Unlike indexing, an embedding lookup sums its gradients in a fixed order.
        indices = (top + rows[:, None]) * table.shape[1] + left + columns
        positions = functional.embedding(indices, table.flatten(0, 1))
        return self.scorer.extract_features(images, inputs["templates"], positions)

    def end_round(self, completed_steps: int) -> dict[str, float]:
        scan_number = completed_steps * (_SCAN_COUNT + 1) // self.steps
        if self.extra_state.get("scan_number", 0) < scan_number <= _SCAN_COUNT:
            self.extra_state["scan_number"] = scan_number
            for pool, mined in zip(self.pools, self.mined, strict=True):
                self._scan_pool(pool, mined, scan_number)
            self.scorer.train()
        return {}

    def select_forged(self, labels: Tensor, logits: Tensor) -> Tensor:
        """Return which scanned documents have an edit to learn from."""
        return labels == FORGED

    def _scan_pool(self, pool: DocumentPool, mined: nn.Module, scan_number: int) -> None:
        """Find the patches that raise false alarms, and the edits in forged documents."""
        assert isinstance(mined, _MinedPatches)
        count = max(8, self.steps // _STEPS_PER_SCANNED_DOCUMENT // len(self.pools))
        indices = (torch.arange(count) + scan_number * count).remainder(len(pool.labels)).unique()
        documents = pool.documents[indices.numpy()]
        logits = score_documents(self.scorer, documents, self.worker.hardware).flatten(1)
        mined.weights.copy_(logits.quantile(_HARD_PATCH_QUANTILE, dim=0).sigmoid() + 1e-6)
        is_forged = self.select_forged(torch.from_numpy(pool.labels)[indices], logits)
        excess = logits - logits.median(0).values.clamp_min(0)
        mined.suspects[indices] = torch.where(is_forged, excess.argmax(1), -1)

    def _draw_crop(self, pool_index: int, batch_fraction: float, rng: np.random.Generator) -> Crop:
        pool, mined = self.pools[pool_index], self.mined[pool_index]
        assert isinstance(mined, _MinedPatches)
        # Edited crops alternate with others, so that each rank's BatchNorm sees both kinds.
        position = batch_fraction * 13 % 1
        if position < _EDITED_FRACTION:
            return pool.draw_edited_crop(rng)
        suspects = mined.suspects.numpy()
        # A few labelled forgeries would be memorized.
        if (
            position < _EDITED_FRACTION + _SUSPECT_FRACTION
            and rng.random() < (suspects >= 0).sum() / 32
        ):
            return pool.draw_suspect_crop(rng, suspects)
        return pool.draw_plain_crop(rng, mined.weights.numpy())


@torch.no_grad()
def score_documents(scorer: PatchScorer, documents: np.ndarray, hardware: Hardware) -> Tensor:
    """Return the patch logits of aligned documents, on the CPU."""
    scorer.eval()
    batch_size = hardware.get_inference_batch_size((documents.shape[1], documents.shape[2]))
    with hardware.autocast():
        batches = (batch.to(hardware.device) for batch in torch.tensor(documents).split(batch_size))
        return torch.cat([scorer.score_patches(to_float_images(batch)).cpu() for batch in batches])


def _compute_patch_loss(errors: Tensor, mask: Tensor, *, easiest: bool) -> Tensor:
    """Return each crop's logistic loss: the mean over the patches in `mask`, plus that of the ones
    which decide a document's score. `errors` are the logits of the wrong label."""
    mean = (functional.softplus(errors) * mask).sum(1) / mask.sum(1).clamp_min(1)
    if easiest:
        decisive = errors.masked_fill(~mask, -MIN_LOGIT).amin(1)
        return mean + functional.softplus(decisive) * mask.any(1)
    decisive = errors.masked_fill(~mask, MIN_LOGIT).topk(3).values.mean(1)
    return 2 * mean + functional.softplus(decisive)
