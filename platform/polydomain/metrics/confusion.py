"""Per-class recalls, and a confusion matrix of bounded size."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

MAX_CLASSES = 100
OTHER_CLASS_NAME = "(other)"


def compute_class_recalls(
    labels: np.ndarray, correct_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the recall and the image count of each class in `labels`."""
    _, class_indices, class_counts = np.unique(labels, return_inverse=True, return_counts=True)
    return np.bincount(class_indices, weights=correct_mask) / class_counts, class_counts


def compute_confusion_matrix(
    labels: np.ndarray, predictions: np.ndarray, class_names: Sequence[str]
) -> dict[str, Any]:
    """Counts with true classes as rows and predicted classes as columns, ordered as `class_names`.

    Above `MAX_CLASSES`, the classes with the most errors are retained and the rest are pooled.
    """
    retained_classes, pooled_classes = list(class_names), []
    if len(class_names) > MAX_CLASSES:
        error_mask = labels != predictions
        error_counts = Counter([*labels[error_mask], *predictions[error_mask]])
        most_confused = set(sorted(class_names, key=lambda name: -error_counts[name])[:MAX_CLASSES])
        retained_classes, pooled_classes = (
            [name for name in class_names if name in most_confused],
            [OTHER_CLASS_NAME],
        )

    index_by_class = {name: index for index, name in enumerate(retained_classes)}
    row_indices = [index_by_class.get(name, len(retained_classes)) for name in labels]
    column_indices = [index_by_class.get(name, len(retained_classes)) for name in predictions]
    matrix_labels = retained_classes + pooled_classes
    matrix = np.zeros((len(matrix_labels), len(matrix_labels)), dtype=np.int64)
    np.add.at(matrix, (row_indices, column_indices), 1)
    return {"labels": matrix_labels, "matrix": matrix.tolist()}
