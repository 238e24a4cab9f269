"""The simplest strong baseline: logistic regression on one frozen backbone's features."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from benchmarks.harness import RESULTS_DIRECTORY, BenchmarkContext, load_or_compute_result
from polydomain.data.images import decode
from polydomain.models.backbones.registry import build_backbone
from polydomain.models.hardware import select_hardware
from polydomain.models.layers import to_float_images

PROBE_BACKBONES = ("siglip2", "dinov2")
_PATCH_SIZES = {"siglip2": 16, "dinov2": 14}
_INVERSE_PENALTIES = (1, 10, 100, 1000)


def get_probe_accuracy(
    context: BenchmarkContext, backbone: str, image_size: int, source: str, targets: list[str]
) -> float:
    """Return the mean accuracy over `targets` in percent. The source selects the penalty."""

    def compute_accuracy() -> dict:
        def load(name: str) -> tuple[np.ndarray, np.ndarray]:
            return _load_features(context, name, backbone, image_size), context.read_labels(name)

        classifier = LogisticRegression(class_weight="balanced", max_iter=300)
        search = GridSearchCV(classifier, {"C": _INVERSE_PENALTIES}, cv=3).fit(*load(source))
        return {"accuracy": 100 * np.mean([search.score(*load(name)) for name in targets])}

    name = f"probe-{backbone}-{source}-{targets[0]}"
    return load_or_compute_result(name, compute_accuracy)["accuracy"]


def _load_features(
    context: BenchmarkContext, name: str, backbone: str, image_size: int
) -> np.ndarray:
    path = RESULTS_DIRECTORY / "features" / f"{name.replace('/', '.')}.{backbone}.npy"
    if not path.exists():
        network_size = -(-image_size // _PATCH_SIZES[backbone]) * _PATCH_SIZES[backbone]
        stages = build_backbone(backbone, network_size, download=True, trace=True, pretrained=True)
        network, parts = torch.nn.Sequential(*stages.stages).eval(), []
        for batch in context.read_table(name).to_batches(16):
            pixels = np.stack([decode(i["bytes"], image_size) for i in batch["image"].to_pylist()])
            with torch.inference_mode(), select_hardware("cpu").autocast():
                parts.append(network(to_float_images(torch.from_numpy(pixels))).numpy())
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.concatenate(parts))
    return np.load(path)
