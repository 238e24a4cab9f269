"""Collect the report's per-image data: a 2D map, branches' effects, and uncertain predictions."""

import base64
import io
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from polydomain.inference.predictor import Predictor
from polydomain.models.manifest import GENERAL, Manifest
from polydomain.models.router import NOVEL
from polydomain.pipeline.job import Job
from polydomain.pipeline.sample_prediction import route_samples, run_branch
from polydomain.pipeline.stages.discover import DiscoveryResult
from polydomain.pipeline.stages.embed import EmbeddedSamples
from polydomain.training.array_store import select_indices

_MAP_POINTS_PER_ROLE = 600
_MAX_CACHED_TARGET_SAMPLES = 10_000
_CANDIDATE_COUNT = 24
_THUMBNAILS_PER_DOMAIN = 6
_THUMBNAIL_SIZE, _HEATMAP_SIZE = 64, 320
_PATCH_HEATMAPS_PER_DOMAIN = 3
"""A pooled head gets one, since it takes a dozen backward passes."""


def collect_report_data(
    job: Job, embedded: EmbeddedSamples, discovery: DiscoveryResult, predictor: Predictor
) -> dict[str, Any]:
    """Return JSON data, from one pass over a subsample."""
    is_labelled, manifest = job.samples.is_labelled, predictor.manifest
    source_limit, target_limit = _MAP_POINTS_PER_ROLE // 2, _MAP_POINTS_PER_ROLE
    if embedded.network.is_head_only:
        source_limit, target_limit = _MAP_POINTS_PER_ROLE, _MAX_CACHED_TARGET_SAMPLES
    source_indices = select_indices(is_labelled & embedded.is_available, source_limit)
    target_indices = select_indices(~is_labelled & embedded.is_available, target_limit)
    indices = torch.cat([source_indices, target_indices])
    is_target = torch.arange(len(indices)) >= len(source_indices)
    domain_ids = route_samples(predictor, embedded, discovery, indices)

    features_before, before = run_branch(predictor.get_branch(NOVEL), embedded, indices)
    features_after, after = features_before.clone(), before.clone()
    effects = []
    for domain_id, domain in enumerate(manifest.domains):
        mask = domain_ids == domain_id
        if domain.branch != GENERAL and mask.any():
            branch = predictor.get_branch(domain_id)
            features_after[mask], after[mask] = run_branch(branch, embedded, indices[mask])
        mask = mask & is_target if (mask & is_target).any() else mask
        is_changed = before[mask].argmax(1) != after[mask].argmax(1)
        examples = indices[mask][:_THUMBNAILS_PER_DOMAIN].tolist()
        heatmaps = []
        if job.config.report.thumbnails and embedded.loader.worker.group.is_rank_zero:
            heatmaps = _encode_heatmaps(job, predictor, indices[mask], after[mask], domain.name)
        effects.append(
            {
                "changed": float(is_changed.float().mean()) if mask.any() else None,
                "thumbnails": list(filter(None, (_encode_thumbnail(job, i) for i in examples))),
                "heatmaps": heatmaps,
            }
        )

    on_map = slice(len(source_indices) + _MAP_POINTS_PER_ROLE)
    map_before, map_after = _project_to_plane(features_before[on_map], features_after[on_map])
    return {
        "map": {
            "before": map_before,
            "after": map_after,
            "domains": domain_ids[on_map].tolist(),
            "is_target": is_target[on_map].tolist(),
        },
        "effects": effects,
        "to_label": _select_label_candidates(
            job, manifest, target_indices, domain_ids[is_target], after[is_target]
        ),
        "considered": len(target_indices),
    }


def _project_to_plane(before: Tensor, after: Tensor) -> list[list[list[float]]]:
    """Both use the same two principal axes, so that their coordinates are comparable."""
    features = torch.cat([before, after]).nan_to_num()
    features -= features.mean(0)
    # In single precision, eigh fails to converge where many units are dead.
    axes = torch.linalg.eigh((features.T @ features).double()).eigenvectors[:, -2:].flip(1)
    return [half.tolist() for half in (features @ axes.to(features.dtype)).chunk(2)]


def _select_label_candidates(
    job: Job, manifest: Manifest, indices: Tensor, domain_ids: Tensor, probabilities: Tensor
) -> list[dict[str, Any]]:
    """Return the samples with the smallest margins, round-robin over the domains."""
    top = probabilities.topk(2)
    order = (top.values[:, 0] - top.values[:, 1]).argsort(stable=True)
    order = order[torch.from_numpy(job.samples.is_ingested[indices.numpy()])[order]]
    ranks = torch.zeros_like(order)
    for domain_id in domain_ids.unique():
        mask = domain_ids[order] == domain_id
        ranks[mask] = torch.arange(int(mask.sum()))
    selected = order[ranks.argsort(stable=True)][:_CANDIDATE_COUNT]
    domain_names = manifest.get_domain_names(domain_ids.numpy())
    image_ids = job.samples.get_image_ids(indices[selected].numpy())
    return [
        {
            "id": image_id,
            "domain": domain_names[row],
            "classes": [manifest.classes[index] for index in top.indices[row].tolist()],
            "probabilities": top.values[row].tolist(),
            "thumbnail": _encode_thumbnail(job, int(indices[row])),
        }
        for row, image_id in zip(selected.tolist(), image_ids, strict=True)
    ]


def _encode_thumbnail(job: Job, sample_index: int) -> str | None:
    """Return a base64 JPEG, only on request: the images may be identity documents."""
    if not job.config.report.thumbnails or job.samples.positions[sample_index] < 0:
        return None
    pixels = _load_pixels(job, sample_index)
    return _encode_jpeg(Image.fromarray(job.preprocessor.remove_padding(pixels)), _THUMBNAIL_SIZE)


def _encode_heatmaps(
    job: Job, predictor: Predictor, indices: Tensor, probabilities: Tensor, domain_name: str
) -> list[str]:
    """Return those of the samples likeliest to be of the positive class, or else of any class."""
    from polydomain.explanation.explainer import compute_score_map
    from polydomain.explanation.overlay import render_overlay

    positive_class, scores = predictor.manifest.positive_class, probabilities.amax(1)
    if positive_class is not None:
        scores = probabilities[:, job.classes.index(positive_class)]
    ranked = indices[scores.argsort(descending=True, stable=True)].numpy()
    count, heatmaps = _PATCH_HEATMAPS_PER_DOMAIN if predictor.aligner else 1, []
    for sample_index in ranked[job.samples.is_ingested[ranked]][:count]:
        pixels = _load_pixels(job, sample_index)
        content = job.preprocessor.remove_padding(pixels)
        score_map = compute_score_map(predictor, pixels, domain_name)
        overlay = render_overlay(content, score_map[: content.shape[0], : content.shape[1]])
        heatmaps.append(_encode_jpeg(overlay, _HEATMAP_SIZE))
    return heatmaps


def _load_pixels(job: Job, sample_index: int) -> np.ndarray:
    position, offsets = job.samples.positions[sample_index], np.cumsum([0, *map(len, job.shards)])
    shard_index = int(np.searchsorted(offsets, position, side="right")) - 1
    return np.array(job.shards[shard_index].load_pixels()[position - offsets[shard_index]])


def _encode_jpeg(image: Image.Image, max_side: int) -> str:
    image.thumbnail((max_side, max_side))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue()).decode()
