"""Resolve `model.head=auto`: validate both heads on a sample of the source, split by group."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from polydomain.config.schema import Config
from polydomain.data.catalog_types import Catalog
from polydomain.data.class_names import normalize_class_name
from polydomain.data.class_spellings import match_class
from polydomain.data.pieces import select_evenly
from polydomain.data.preprocessor import Preprocessor, trim_padding
from polydomain.documents.crops import DocumentPool
from polydomain.documents.registration import View
from polydomain.documents.template import MIN_HOLDER_COUNT, align_image
from polydomain.documents.type_search import find_templates
from polydomain.errors import PolydomainError
from polydomain.events import EventCallback, Notice, Progress
from polydomain.models.folding import copy_for_inference
from polydomain.models.hardware import Hardware, select_hardware
from polydomain.models.layers import to_float_images
from polydomain.models.manifest import Architecture
from polydomain.models.network import Network
from polydomain.models.patch_scorer import PatchScorer
from polydomain.training.patches.fitting import compute_document_scores
from polydomain.training.patches.task import EditDetectionTask, Schedule
from polydomain.training.trainer import fit
from polydomain.training.worker import Worker

_RUN_LENGTH, _RUNS_PER_CLASS = 16, 7
"""Rows are read in consecutive runs, which is faster than one by one."""
_MIN_ALIGNED_FRACTION = 0.25
_MAX_VALIDATED_COUNT = 120
_SCHEDULE = Schedule(300, 32, 4e-3, "pretrain")
_STAGE = "choose head"


class _Sample(NamedTuple):
    content: bytes
    is_positive: bool
    group: str


def validate_patch_head(
    config: Config,
    source: Sequence[Catalog],
    patch_preprocessor: Preprocessor,
    pooled_architecture: Architecture,
    emit: EventCallback,
) -> bool:
    """Return whether the source consists of documents, on which the patch head has the higher AUC.
    The sample's largest type is validated, on the driver."""
    from sklearn.metrics import roc_auc_score

    emit(Progress(_STAGE, 0, 3))
    samples, pool = _align_largest_type(config, source, patch_preprocessor)
    if pool is None or (split := _split_by_group(samples, config.seed)) is None:
        emit(Progress(_STAGE, 3, 3))
        return False
    # A cluster's driver may have no GPU although its workers do.
    device = "cpu" if config.runtime.device == "cpu" else "auto"
    worker = Worker(select_hardware(device, config.runtime.precision), config.seed)
    emit(Progress(_STAGE, 1, 3))
    patch_scores = _score_with_patches(pool, *split, worker)
    emit(Progress(_STAGE, 2, 3))
    pooled_scores = _score_with_probe(samples, *split, pooled_architecture, worker.hardware)
    emit(Progress(_STAGE, 3, 3))
    patch_auc, pooled_auc = (
        roc_auc_score(pool.labels[split[1]], s) for s in (patch_scores, pooled_scores)
    )
    head = "patch" if patch_auc > pooled_auc else "pooled"
    emit(
        Notice(
            f"model.head is {head}: on {len(split[1])} held-out source documents, the patch head's "
            f"AUC is {patch_auc:.2f} and the pooled head's {pooled_auc:.2f}."
        )
    )
    return head == "patch"


def _align_largest_type(
    config: Config, source: Sequence[Catalog], preprocessor: Preprocessor
) -> tuple[list[_Sample], DocumentPool | None]:
    def decode(sample: _Sample) -> tuple[_Sample, View] | None:
        with suppress(PolydomainError):  # Ingestion reports it.
            return sample, View(trim_padding(preprocessor(sample.content)).copy())
        return None

    samples = list(_read_samples(source, str(config.data.positive_class)))
    samples = [samples[i] for i in np.random.default_rng(config.seed).permutation(len(samples))]
    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        decoded = list(filter(None, executor.map(decode, samples)))
        views, shape = [view for _, view in decoded], (preprocessor.height, preprocessor.width)
        templates = find_templates(
            views, MIN_HOLDER_COUNT, config.discovery.max_branches, shape, executor.map
        )
        alignments = list(executor.map(lambda view: align_image(view, templates), views))
    template_indices = [alignment.template_index for alignment in alignments if alignment]
    if len(template_indices) <= _MIN_ALIGNED_FRACTION * len(views):
        return [], None
    index = int(np.bincount(template_indices).argmax())
    members = [
        (sample, view, alignment.homography)
        for (sample, view), alignment in zip(decoded, alignments, strict=True)
        if alignment and alignment.template_index == index
    ][:_MAX_VALIDATED_COUNT]
    documents = np.stack([templates[index].normalize(*member[1:]) for member in members])
    labels = np.array([member[0].is_positive for member in members], int)
    return [member[0] for member in members], DocumentPool(templates[index], documents, labels)


def _read_samples(source: Sequence[Catalog], positive_class: str) -> Iterator[_Sample]:
    """Yield some labelled images of each of the two classes, from all over the source."""
    names = sorted({label for catalog in source for label in catalog.labels if label is not None})
    positive_name = normalize_class_name(positive_class) or ""
    is_positive = {name: match_class(positive_name, [name]) is not None for name in names}
    runs = []
    for catalog in source:
        offset = 0
        for run in (run for piece in catalog.pieces for run in piece.split(_RUN_LENGTH)):
            runs.append((catalog, run, slice(offset, offset := offset + len(run))))
    for expected in (False, True):
        matching_names = {name for name in names if is_positive[name] == expected}
        matches = [run for run in runs if not matching_names.isdisjoint(run[0].labels[run[2]])]
        for catalog, run, rows in select_evenly(matches, _RUNS_PER_CLASS):
            columns = catalog.labels[rows], catalog.groups[rows], catalog.ids[rows]
            for content, label, group, image_id in zip(run.read(), *columns, strict=True):
                if isinstance(content, bytes) and label in matching_names:
                    yield _Sample(content, expected, group or image_id)


def _split_by_group(samples: list[_Sample], seed: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the indices of two halves, or None unless both have both classes."""
    from sklearn.model_selection import GroupShuffleSplit

    labels, groups = np.array([s.is_positive for s in samples]), [s.group for s in samples]
    if len(set(groups)) < 2:
        return None
    splits = GroupShuffleSplit(20, test_size=0.5, random_state=seed).split(labels, groups=groups)
    return next((s for s in splits if all(len(set(labels[half])) == 2 for half in s)), None)


def _score_with_patches(
    pool: DocumentPool, train_indices: np.ndarray, test_indices: np.ndarray, worker: Worker
) -> np.ndarray:
    with worker.fork_rng(_STAGE):
        scorer = PatchScorer().to(memory_format=torch.channels_last).to(worker.hardware.device)
    scorer.set_template(pool.template.channels)
    train = DocumentPool(pool.template, pool.documents[train_indices], pool.labels[train_indices])
    fit(EditDetectionTask(_STAGE, scorer, [train], _SCHEDULE, worker), worker)
    return compute_document_scores(scorer, pool.documents[test_indices], worker.hardware)


@torch.no_grad()
def _score_with_probe(
    samples: list[_Sample],
    train_indices: np.ndarray,
    test_indices: np.ndarray,
    architecture: Architecture,
    hardware: Hardware,
) -> np.ndarray:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    trunk = copy_for_inference(Network(architecture, 2, download=True).trunk, bf16=hardware.bf16)
    preprocessor, trunk = Preprocessor.for_size(architecture.image_size), trunk.to(hardware.device)
    pixels = torch.from_numpy(np.stack([preprocessor(sample.content) for sample in samples]))
    batches = pixels.split(hardware.get_inference_batch_size(architecture.image_size))
    with hardware.autocast():
        outputs = [trunk(to_float_images(batch.to(hardware.device))).float() for batch in batches]
    features, labels = torch.cat(outputs).cpu().numpy(), np.array([s.is_positive for s in samples])
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    probe.fit(features[train_indices], labels[train_indices])
    return probe.decision_function(features[test_indices])
