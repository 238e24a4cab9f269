"""The MLflow pyfunc wrapper: takes encoded images and returns the columns of `predict`."""

import base64
import re
import threading
from typing import TYPE_CHECKING, Any

from polydomain.data.class_names import normalize_class_name
from polydomain.data.pieces import UnreadableImage
from polydomain.inference.batch_prediction import Predictions, predict_encoded
from polydomain.inference.predictor import Predictor
from polydomain.inference.schema import build_prediction_table
from polydomain.models.hardware import select_hardware
from polydomain.models.model import Model
from polydomain.models.serialization import load_model

if TYPE_CHECKING:
    from mlflow.models import ModelSignature
    from pandas import DataFrame

_OUTPUT_COLUMN_TYPES = {
    "id": "string",
    "label": "string",
    "confidence": "float",
    "domain": "string",
    "novel": "boolean",
    "error": "string",
    "review": "boolean",
    "review_reason": "string",
}
_DATA_URI_PREFIX = re.compile(r"\A\s*data:[^,]*;base64,", re.IGNORECASE)
# Maps the URL-safe alphabet to the standard one, and deletes line breaks and spaces.
_BASE64_TRANSLATION = str.maketrans("-_", "+/", " \t\r\n")
# MLflow runs each request in its own thread. This bounds the memory for pixels and activations.
_BATCH_SEMAPHORE = threading.Semaphore(4)


def build_signature() -> "ModelSignature":
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema

    # For a binary column, MLflow decodes base64 in only some request formats, and one invalid row
    # fails the whole request. An untyped column reaches `ServedModel` unchanged.
    image = ColSpec(AnyType(), "image")
    optional = [ColSpec("string", name, required=False) for name in ("id", "domain")]
    outputs = [
        ColSpec(column_type, name, required=False)
        for name, column_type in _OUTPUT_COLUMN_TYPES.items()
    ]
    return ModelSignature(
        Schema([image, *optional]),
        Schema([*outputs]),
        ParamSchema([ParamSpec("probabilities", "boolean", False)]),
    )


class ServedModel:
    def __init__(self, model: Model) -> None:
        self._predictor = Predictor(model, select_hardware())
        self._batch_size = self._predictor.batch_size

    def predict(self, frame: "DataFrame", params: dict[str, Any] | None = None) -> "DataFrame":
        """An unreadable image gets its reason in `error`, and does not fail the request."""
        from pandas import DataFrame

        if len(frame) == 1 and isinstance(frame["image"].iloc[0], list):
            # MLflow converts a mapping of string lists into one row whose cells are those lists.
            frame = DataFrame(frame.iloc[0].to_dict())
        batch_starts = range(0, max(len(frame), 1), self._batch_size)
        predictions = Predictions.concatenate(
            [self._predict_batch(frame.iloc[i : i + self._batch_size]) for i in batch_starts]
        )
        ids = _get_column(frame, "id") if "id" in frame else frame.index
        table = build_prediction_table(
            self._predictor.manifest,
            [_format_id(value) for value in ids],  # type: ignore[misc]
            predictions,
            with_probabilities=bool((params or {}).get("probabilities")),
        )
        # The object dtype keeps a missing value null. A float would be NaN, which is invalid JSON.
        return DataFrame(table.to_pydict(), dtype=object)

    def _predict_batch(self, batch: "DataFrame") -> Predictions:
        with _BATCH_SEMAPHORE:
            images = [_parse_image_cell(cell) for cell in _get_column(batch, "image")]
            domains = [normalize_class_name(cell) for cell in _get_column(batch, "domain")]
            return predict_encoded(self._predictor, images, domains)


def _get_column(frame: "DataFrame", name: str) -> list[object]:
    """The column's cells, with None for each missing value."""
    if name not in frame:
        return [None] * len(frame)
    column = frame[name]
    return [None if is_null else cell for cell, is_null in zip(column, column.isna(), strict=True)]


def _format_id(value: object) -> str | None:
    # pandas converts an integer column to floats if one value is missing.
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return None if value is None else str(value)


def _parse_image_cell(cell: object) -> bytes | UnreadableImage:
    """Accepts bytes, base64, a base64 `data:` URI, or TensorFlow Serving's `{"b64": ...}`."""
    if isinstance(cell, dict) and "b64" in cell:
        cell = cell["b64"]
    if cell is None:
        return UnreadableImage("the row has no image")
    if isinstance(cell, bytes | bytearray):
        return bytes(cell)
    if not isinstance(cell, str):
        return UnreadableImage(f"expected the image as bytes or base64, got {type(cell).__name__}")
    text = _DATA_URI_PREFIX.sub("", cell).translate(_BASE64_TRANSLATION)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        return UnreadableImage("the image is not valid base64")


def _load_pyfunc(model_directory: str) -> ServedModel:
    """MLflow's entry point. Logged models refer to this module by name."""
    return ServedModel(load_model(model_directory))
