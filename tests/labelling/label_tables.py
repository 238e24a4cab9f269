"""Label tables for the synthetic shapes, whose class follows from their id."""

import csv
from pathlib import Path

from tests.shapes import CLASSES

SWAPPED_CLASSES = ["down", "across", "plus"]
"""A labelling that no model of the source predicts."""


def get_label(image_id, classes=CLASSES):
    return classes[int(Path(image_id).stem) % len(classes)]


def write_rows(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def create_rows(domain, indices, purpose, classes=CLASSES):
    ids = [f"{domain}/{index}.png" for index in indices]
    return [{"id": name, "label": get_label(name, classes), "purpose": purpose} for name in ids]


def fill_labels(path, classes=CLASSES):
    rows = [row | {"label": get_label(row["id"], classes)} for row in read_rows(path)]
    return write_rows(path, rows)
