"""Drawings that a pretrained model recognizes: the class is a shape, and the domain a palette."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw

PALETTES = {"ink": ("white", "black"), "chalk": ("darkgreen", "yellow")}
SIDE_COUNTS = {"triangle": 3, "square": 4, "circle": 60}


def write_drawings(path, domain, count, names=None):
    """`names` maps each shape to its label."""
    generator, rows = np.random.default_rng(list(PALETTES).index(domain)), []
    background, foreground = PALETTES[domain]
    for index, shape in enumerate(np.resize(list(SIDE_COUNTS), count)):
        image, buffer = Image.new("RGB", (96, 96), background), io.BytesIO()
        circle = (*generator.uniform(40, 56, 2), generator.uniform(22, 38))
        ImageDraw.Draw(image).regular_polygon(circle, SIDE_COUNTS[shape], fill=foreground)
        image.save(buffer, "PNG")
        cell = {"bytes": buffer.getvalue(), "path": f"{domain}/{index}.png"}
        rows.append(
            {"image": cell, "label": (names or {}).get(shape, str(shape)), "domain": domain}
        )
    pq.write_table(pa.Table.from_pylist(rows), path)
    return str(path)
