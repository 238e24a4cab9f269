"""What a user would try on SIDTD with timm alone, at the documents' own resolution."""

from functools import partial

import numpy as np
import pyarrow as pa
import timm
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.accuracy.sidtd import (
    DOCUMENT_TYPES,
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
from polydomain.models.hardware import select_hardware

_BACKBONE = "resnet18.tv_in1k"
_EPOCH_COUNT, _BATCH_SIZE = 6, 8


def benchmark_forgery_baselines(context: BenchmarkContext) -> None:
    methods = {"Nearest patch, no labels": _score_nearest, "Fine-tuned, labelled": _score_finetuned}

    def measure(title: str, name: str, seed: int) -> dict:
        pool, test = split_by_group(context, name, seed)
        torch.manual_seed(seed)
        with select_hardware("cpu").autocast():
            return measure_detection(get_forged_mask(test), methods[title](pool, test))

    def format_cell(title: str, name: str) -> str:
        keys = {seed: f"baseline-{title}-{name}-seed{seed}" for seed in context.seeds}
        runs = [load_or_compute_result(keys[s], partial(measure, title, name, s)) for s in keys]
        return format_mean_std((run["auc"] for run in runs), 3)

    rows = ([title, *(format_cell(title, name) for name in DOCUMENT_TYPES)] for title in methods)
    print_table([f"AUC with `{_BACKBONE}`", *DOCUMENT_TYPES], rows)


def _load_images(table: pa.Table) -> Tensor:
    return (
        torch.from_numpy(np.stack(decode_images(table))).permute(0, 3, 1, 2) / 255 - 0.45
    ) / 0.225


@torch.no_grad()
def _score_nearest(pool: pa.Table, test: pa.Table) -> np.ndarray:
    """A patch's score is its distance to the third nearest one at its position in the pool,
    relative to that position's median."""
    model = timm.create_model(
        _BACKBONE, pretrained=True, features_only=True, out_indices=[2]
    ).eval()
    pool_maps, test_maps = (
        torch.cat([model(batch)[0].float() for batch in _load_images(table).split(_BATCH_SIZE)])
        .flatten(2)
        .permute(2, 0, 1)
        for table in (pool, test)
    )
    distances = torch.cdist(test_maps, pool_maps).kthvalue(3).values
    usual = torch.cdist(pool_maps, pool_maps).kthvalue(6).values.quantile(0.5, dim=1, keepdim=True)
    return (distances / (usual + usual.mean())).topk(6, dim=0).values.mean(0).numpy()


def _score_finetuned(pool: pa.Table, test: pa.Table) -> np.ndarray:
    model = timm.create_model(_BACKBONE, pretrained=True, num_classes=2)
    model = model.to(memory_format=torch.channels_last)
    images, labels = _load_images(pool), torch.from_numpy(get_forged_mask(pool)).long()
    batches = [
        b for _ in range(_EPOCH_COUNT) for b in torch.randperm(len(labels)).split(_BATCH_SIZE)
    ]
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-4, total_steps=len(batches))
    for batch in batches:
        torch.clear_autocast_cache()  # It would keep the first step's weights.
        optimizer.zero_grad()
        functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        scheduler.step()
    torch.clear_autocast_cache()
    with torch.no_grad():
        logits = torch.cat([model.eval()(batch) for batch in _load_images(test).split(_BATCH_SIZE)])
    return logits.float().diff()[:, 0].numpy()
