"""Text embeddings of a job's classes, cached by prompt so that a rerun loads no text encoder."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import batched

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from polydomain import storage
from polydomain.data.cache_directories import FEATURE_DIRECTORY, Cache, derive_key
from polydomain.errors import PolydomainError
from polydomain.events import EventCallback, Progress
from polydomain.garbage_collection import trim_heap
from polydomain.models.backbones.text import embed_texts, has_text_encoder
from polydomain.models.backbones.towers import FOUNDATION_TOWERS
from polydomain.pipeline.job import Job
from polydomain.storage.object_store import MAX_PARALLEL_REQUESTS
from polydomain.stored_names import Key

PROMPT_TEMPLATES = ("a photo of a {}.", "{}")
_CHUNK_SIZE = 256  # An interrupted job keeps each finished chunk.


def add_class_embeddings(job: Job, cache: Cache, emit: EventCallback) -> Job:
    """Return `job` with `class_embeddings`, if it can use them."""
    config, backbone = job.config, job.architecture.backbone
    is_enabled = config.pretrain.text_prior or "pretrain.text_prior" in config.tune.search
    has_encoder = job.architecture.has_linear_head and has_text_encoder(backbone)
    if job.base_model_directory or not (is_enabled and has_encoder):
        return job
    descriptions = config.data.class_descriptions
    texts = [descriptions.get(name, "").strip() or split_words(name) for name in job.classes]
    prompts = [template.format(text) for text in texts for template in PROMPT_TEMPLATES]
    embeddings = _embed_prompts(backbone, prompts, cache, emit)
    means = embeddings.reshape(len(texts), len(PROMPT_TEMPLATES), -1).mean(1)
    return replace(job, class_embeddings=means / np.linalg.norm(means, axis=1, keepdims=True))


def split_words(class_name: str) -> str:
    """Replace underscores, hyphens and camel case boundaries with spaces."""
    spaced_name = re.sub(r"[_-]|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", class_name)
    return " ".join(spaced_name.split())


def _embed_prompts(
    backbone: str, prompts: Sequence[str], cache: Cache, emit: EventCallback
) -> np.ndarray:
    encoder_key = derive_key(FOUNDATION_TOWERS[backbone])
    directory = storage.join(cache.persistent_directory, FEATURE_DIRECTORY, encoder_key)
    cache.create_directory(directory)
    locations = {p: storage.join(directory, f"{derive_key(p)}.safetensors") for p in prompts}
    with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as pool:
        cached = zip(locations, pool.map(_read_embedding, locations.values()), strict=True)
        embeddings = {prompt: vector for prompt, vector in cached if vector is not None}
        missing = [prompt for prompt in locations if prompt not in embeddings]
        for chunk in batched(missing, _CHUNK_SIZE):
            emit(Progress("embed class names", len(embeddings), len(locations)))
            vectors = embed_texts(backbone, chunk).numpy()
            embeddings.update(zip(chunk, vectors, strict=True))
            list(pool.map(_write_embedding, map(locations.get, chunk), vectors))
    if missing:
        trim_heap()  # The tokenizer took hundreds of MiB.
        emit(Progress("embed class names", len(locations), len(locations)))
    return np.stack([embeddings[prompt] for prompt in prompts])


def _read_embedding(location: str) -> np.ndarray | None:
    with suppress(PolydomainError, SafetensorError):  # The file is missing or truncated.
        return load(storage.read_bytes(location))[Key.EMBEDDINGS]
    return None


def _write_embedding(location: str, embedding: np.ndarray) -> None:
    with suppress(PolydomainError):  # A read-only cache is still usable.
        storage.write_bytes(location, save({Key.EMBEDDINGS: embedding}))
