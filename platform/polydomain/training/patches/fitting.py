"""Train a branch of the patch head on pools of documents, and calibrate it."""

from collections.abc import Sequence

import numpy as np
import torch

from polydomain.documents.crops import DocumentPool
from polydomain.models.branch import Branch
from polydomain.models.hardware import Hardware
from polydomain.models.patch_scorer import TOP_PATCH_COUNT, PatchScorer, get_scorer
from polydomain.training.patches.calibration import ScoreCalibration, fit_calibration
from polydomain.training.patches.task import EditDetectionTask, Schedule, score_documents
from polydomain.training.trainer import fit
from polydomain.training.worker import Worker

_CALIBRATION_DOCUMENT_COUNT, _GENERATED_FORGERY_COUNT = 192, 48


def fit_patch_branch(
    stage: str,
    branch: Branch,
    pools: Sequence[DocumentPool],
    schedule: Schedule,
    positive_index: int,
    worker: Worker,
) -> ScoreCalibration:
    """Train `branch` in place. Its classifier becomes the calibration of the mean top logit."""
    scorer = get_scorer(branch)
    fit(EditDetectionTask(stage, scorer, pools, schedule, worker), worker)
    branch.eval().requires_grad_(False)
    rng = np.random.default_rng(worker.create_generator(stage).initial_seed())
    calibration = worker.group.broadcast_from_rank_zero(
        lambda: _calibrate_scorer(scorer, pools, worker.hardware, rng)
    )
    weight, bias = branch.classifier.weight.zero_(), branch.classifier.bias.zero_()
    weight[positive_index] = calibration.slope / TOP_PATCH_COUNT
    bias[positive_index] = calibration.intercept
    return calibration


def compute_document_scores(
    scorer: PatchScorer, documents: np.ndarray, hardware: Hardware
) -> np.ndarray:
    logits = score_documents(scorer, documents, hardware).flatten(1)
    return torch.topk(logits, TOP_PATCH_COUNT).values.mean(1).double().numpy()


def _calibrate_scorer(
    scorer: PatchScorer, pools: Sequence[DocumentPool], hardware: Hardware, rng: np.random.Generator
) -> ScoreCalibration:
    rows, columns = slice(_CALIBRATION_DOCUMENT_COUNT // len(pools)), []
    for pool in pools:
        forgeries = [pool.draw_forgery(rng) for _ in range(_GENERATED_FORGERY_COUNT // len(pools))]
        scores = compute_document_scores(scorer, pool.documents[rows], hardware)
        generated_scores = compute_document_scores(scorer, np.stack(forgeries), hardware)
        columns.append((scores, pool.labels[rows], generated_scores))
    return fit_calibration(*map(np.concatenate, zip(*columns, strict=True)))
