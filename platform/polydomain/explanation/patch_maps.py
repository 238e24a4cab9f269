"""Score maps of the patch head: its own patch scores, mapped back through the alignment."""

import cv2
import numpy as np
import torch

from polydomain.documents import PATCH_SIDE
from polydomain.inference.predictor import Predictor
from polydomain.models.layers import to_float_images
from polydomain.models.patch_scorer import get_scorer

_MIN_LOG_ODDS = -20


@torch.no_grad()
def compute_patch_map(predictor: Predictor, pixels: np.ndarray) -> np.ndarray:
    """Map uint8 (height, width, 3) to float32 (height, width): the log-odds of a forgery, if the
    document's top patches all scored as this one does."""
    assert predictor.aligner is not None
    aligned, (alignment,) = predictor.aligner.align_batch(pixels[None])
    branch, device = predictor.get_branch(alignment.template_index), predictor.hardware.device
    with predictor.hardware.autocast():
        logits = get_scorer(branch).score_patches(
            to_float_images(torch.tensor(aligned, device=device))
        )
    features = logits[0, ..., None].expand(-1, -1, branch.classifier.in_features)
    positive = predictor.manifest.classes.index(str(predictor.manifest.positive_class))
    class_logits = branch.classify(features).cpu().numpy()
    log_odds = (class_logits[..., positive] - class_logits[..., 1 - positive]).clip(_MIN_LOG_ODDS)
    # A field's patches alternate with the gaps between its letters, which would split its region.
    log_odds = cv2.morphologyEx(log_odds, cv2.MORPH_CLOSE, np.ones((1, 3)))
    center = (PATCH_SIDE - 1) / 2
    to_template = np.array([[PATCH_SIDE, 0, center], [0, PATCH_SIDE, center], [0, 0, 1]])
    transform, size = alignment.homography @ to_template, pixels.shape[1::-1]
    return cv2.warpPerspective(log_odds, transform, size, borderValue=_MIN_LOG_ODDS)
