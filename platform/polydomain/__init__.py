"""Domain-adaptive image classifiers."""

import importlib
from typing import TYPE_CHECKING, Any

from polydomain.errors import PolydomainError

if TYPE_CHECKING:
    from polydomain.api.check import check
    from polydomain.api.demo import demo
    from polydomain.api.discover import discover
    from polydomain.api.download import download
    from polydomain.api.evaluate import evaluate
    from polydomain.api.explain import explain
    from polydomain.api.predict import predict
    from polydomain.api.select import select
    from polydomain.api.submit import submit
    from polydomain.api.train import train
    from polydomain.api.tune import tune
    from polydomain.api.update import update

__version__ = "0.1.0"
__all__ = [
    "PolydomainError",
    "check",
    "demo",
    "discover",
    "download",
    "evaluate",
    "explain",
    "predict",
    "select",
    "submit",
    "train",
    "tune",
    "update",
]


def __getattr__(name: str) -> Any:
    """Import API functions lazily, because importing PyTorch, Ray and MLflow takes seconds."""
    if name not in __all__:
        raise AttributeError(f"module 'polydomain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"polydomain.api.{name}"), name)
