"""The job of `select`: run a model on a sample of images, and select those to label."""

from dataclasses import dataclass

import numpy as np
import torch

from polydomain.inference.predictor import Predictor
from polydomain.labelling.selection import Pool, select_images
from polydomain.models.serialization import load_model
from polydomain.pipeline.job import Job
from polydomain.pipeline.runner import embed_with_base
from polydomain.pipeline.sample_prediction import run_branch
from polydomain.pipeline.state import BaseModelState
from polydomain.training.worker import Worker


@dataclass(frozen=True)
class Selection:
    indices: np.ndarray
    """Into the job's samples."""
    is_audit: np.ndarray
    predicted_labels: np.ndarray
    domain_names: np.ndarray


def run_selection(count: int, audit_fraction: float, job: Job, worker: Worker) -> Selection:
    """A frozen model's features stay in the cache, for the update that follows."""
    model = load_model(str(job.base_model_directory))
    base_model = BaseModelState.from_model(model, worker.hardware)
    embedded = embed_with_base(job, base_model, worker, finds_types=False)
    predictor, indices = Predictor(model, worker.hardware), torch.arange(len(job.samples))
    names, codes = job.samples.encode_given_domains()
    given_ids = predictor.get_given_ids([names[code] for code in codes])
    domain_ids = worker.group.broadcast_from_rank_zero(
        lambda: predictor.route(embedded.points, embedded.pixel_statistics, given_ids).cpu()
    )
    features = torch.empty(len(indices), model.network.general.classifier.in_features)
    probabilities = np.empty((len(indices), len(job.classes)), np.float32)
    for domain_id in domain_ids.unique().tolist():
        mask, branch = domain_ids == domain_id, predictor.get_branch(domain_id)
        features[mask], probabilities[mask.numpy()] = run_branch(branch, embedded, indices[mask])
    pool = Pool(probabilities, domain_ids.numpy(), features, job.samples.has_train_label)
    generator = np.random.default_rng(job.config.seed)
    rows, is_audit = select_images(pool, count, audit_fraction, generator)
    return Selection(
        rows,
        is_audit,
        model.manifest.select_labels(probabilities[rows], pool.domain_ids[rows]),
        model.manifest.get_domain_names(pool.domain_ids[rows]),
    )
