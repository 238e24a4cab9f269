"""MNIST to a mix of its own test images, restyled as other digit data sets are."""

import io
from collections.abc import Callable

import numpy as np
import pyarrow as pa
from PIL import Image, ImageFilter

from benchmarks.harness import (
    BenchmarkContext,
    format_mean_std,
    get_audit_score,
    get_or_create_parquet,
    print_table,
)


def binarize(image: Image.Image) -> Image.Image:
    return image.point(lambda value: 255 * (value >= 128))


def thicken(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.MaxFilter(3))


def stretch(image: Image.Image) -> Image.Image:
    return image.resize(image.size, box=binarize(image).getbbox())


STYLES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "binarized": binarize,
    "thickened": thicken,
    "stretched": stretch,
    "all three": lambda image: binarize(stretch(thicken(image))),
}


def restyle_digits(table: pa.Table) -> pa.Table:
    """Give each image one of the styles in turn, and name it in the domain column."""
    rows = table.to_pylist()
    for row, style in zip(rows, np.resize(list(STYLES), len(rows)), strict=True):
        buffer = io.BytesIO()
        STYLES[style](Image.open(io.BytesIO(row["image"]["bytes"]))).save(buffer, "PNG")
        row["image"]["bytes"], row["domain"] = buffer.getvalue(), str(style)
    return pa.Table.from_pylist(rows, table.schema)


def benchmark_restyled_digits(context: BenchmarkContext) -> None:
    target = get_or_create_parquet(
        "mnist-restyled", lambda: restyle_digits(context.read_table("digits/mnist-test"))
    )
    source = context.get_path("digits/mnist-train")
    runs = context.train_all_seeds("restyled-digits", source=source, target=target, audit=target)

    def format_row(model: str) -> list[str]:
        scores = [
            [100 * run["audit"][model]["per_domain"][style]["accuracy"] for run in runs]
            for style in STYLES
        ]
        scores.append([get_audit_score(run, model) for run in runs])
        return [model.replace("_", "-"), *map(format_mean_std, scores)]

    print_table(["MNIST →", *STYLES, "Mean"], map(format_row, ("source_only", "adapted")))
