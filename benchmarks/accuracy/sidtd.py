"""The SIDTD documents, split by group, as scans or as simulated phone photos."""

import io

import numpy as np
import pyarrow as pa
from PIL import Image
from sklearn.metrics import roc_auc_score, roc_curve

from benchmarks.accuracy.phone_photos import simulate_photo
from benchmarks.harness import BenchmarkContext

DOCUMENT_TYPES = ("alb_id", "lva_passport")


def split_by_group(context: BenchmarkContext, name: str, seed: int) -> tuple[pa.Table, pa.Table]:
    """Return the pool and the test documents: each has half of the groups."""
    table = context.read_table(f"sidtd/{name}")
    groups = np.array(table["group"].to_pylist())
    order = np.random.default_rng(seed).permutation(np.unique(groups))
    is_in_pool = np.isin(groups, order[: len(order) // 2])
    return table.filter(is_in_pool), table.filter(~is_in_pool)


def convert_to_photos(table: pa.Table, rng: np.random.Generator) -> pa.Table:
    images = [
        image | {"bytes": simulate_photo(image["bytes"], rng)}
        for image in table["image"].to_pylist()
    ]
    return table.set_column(0, "image", pa.array(images, table["image"].type))


def decode_images(table: pa.Table) -> list[np.ndarray]:
    return [np.array(Image.open(io.BytesIO(row["bytes"]))) for row in table["image"].to_pylist()]


def get_forged_mask(table: pa.Table) -> np.ndarray:
    return np.array(table["label"].to_pylist()) == "forged"


def measure_detection(is_forged: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    false_positives, true_positives, _ = roc_curve(is_forged, scores, drop_intermediate=False)
    errors = np.array([false_positives, 1 - true_positives])
    equal_error_rate = errors[:, np.abs(errors[0] - errors[1]).argmin()].mean()
    return {"auc": float(roc_auc_score(is_forged, scores)), "eer": float(equal_error_rate)}
