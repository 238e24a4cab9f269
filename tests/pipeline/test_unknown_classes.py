"""Unknown classes through whole jobs. The class is a hue, which random features capture too."""

import colorsys
import io

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import polydomain
from polydomain.methods.auto import Auto
from tests.quick_jobs import INLINE_CPU_OVERRIDES, train, write_parquet

KNOWN, UNKNOWN = ["0", "2", "4", "6"], ["mosaic"]
OVERRIDES = [
    *("model.backbone=dinov2", "model.image_size=28", "discovery.mode=off", "adapt.steps=20"),
    *("pretrain.steps=150", "pretrain.learning_rate=0.01"),
]


class RecordingMethod(Auto):
    target_sizes = []

    def __init__(self, problem, branch):
        super().__init__(problem, branch)
        self.target_sizes.append(len(problem.target))


def write_hues(path, labels, seed, count=40):
    generator, rows = np.random.default_rng(seed), []
    for index, label in enumerate(labels * count):
        quadrants = KNOWN if label in UNKNOWN else [label] * 4
        colors = np.array([colorsys.hsv_to_rgb(int(hue) / 8, 0.8, 0.8) for hue in quadrants])
        color = 255 * colors.reshape(2, 2, 3).repeat(14, 0).repeat(14, 1)
        pixels = color + generator.normal(0, 4, 3) + generator.normal(0, 8, (28, 28, 3))
        buffer = io.BytesIO()
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer, "PNG")
        rows.append({"image": {"bytes": buffer.getvalue(), "path": f"{index}.png"}, "label": label})
    return write_parquet(pa.Table.from_pylist(rows), path)


def assert_unknown_classes_are_flagged(model, data):
    review = polydomain.evaluate(model, data, config=INLINE_CPU_OVERRIDES)["review"]
    assert review["unknown_class_recall"] == 1
    assert review["unknown_class_false_positive_rate"] <= 0.03


@pytest.mark.parametrize("target_labels", [KNOWN, KNOWN + UNKNOWN], ids=["unseen", "in target"])
def test_unknown_classes_are_flagged_and_not_trained_on(target_labels, tiny_towers, tmp_path):
    source = write_hues(tmp_path / "source.parquet", KNOWN, seed=0)
    target = write_hues(tmp_path / "target.parquet", target_labels, seed=1)
    method = f"adapt.method={__name__}:RecordingMethod"
    train(tmp_path / "model", source, target, *OVERRIDES, method)
    assert RecordingMethod.target_sizes[-1] == 40 * len(KNOWN)
    test_data = write_hues(tmp_path / "test.parquet", KNOWN + UNKNOWN, seed=2)
    assert_unknown_classes_are_flagged(tmp_path / "model", test_data)

    few_images = write_hues(tmp_path / "new.parquet", KNOWN, seed=3, count=1)
    polydomain.update(
        tmp_path / "model",
        *INLINE_CPU_OVERRIDES,
        data={"target": few_images},
        output=tmp_path / "updated",
    )
    assert_unknown_classes_are_flagged(tmp_path / "updated", test_data)
