"""Write the table of `select`."""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from polydomain import storage
from polydomain.data.table_writer import validate_table_location, write_table
from polydomain.errors import PolydomainError
from polydomain.labelling.label_files import (
    HASH_COLUMN,
    PREDICTED_COLUMN,
    PURPOSE_COLUMN,
    format_image_hash,
    is_unfilled_selection,
)

_LABEL_STUDIO_SUFFIX = ".json"


def build_selection_table(
    ids: Sequence[str],
    is_audit: np.ndarray,
    predicted: Sequence[str],
    domains: Sequence[str],
    paths: Sequence[str | None],
    sample_ids: np.ndarray,
) -> pa.Table:
    columns = {
        "id": ids,
        "label": [None] * len(ids),
        PURPOSE_COLUMN: np.where(is_audit, "audit", "train"),
        PREDICTED_COLUMN: predicted,
        "domain": domains,
        **({"path": paths} if any(paths) else {}),
        HASH_COLUMN: list(map(format_image_hash, sample_ids)),
    }
    return pa.table({name: pa.array(values, pa.string()) for name, values in columns.items()})


def validate_selection_location(location: str) -> None:
    """Only an earlier selection without labels may be overwritten."""
    if not location.lower().endswith(_LABEL_STUDIO_SUFFIX):
        validate_table_location(location)
    info = storage.get_file_info(location)
    if info and info.size and not is_unfilled_selection(location):
        raise PolydomainError(
            f"The output {location} may hold labels or other data. Choose another output."
        )


def write_selection(table: pa.Table, location: str) -> None:
    """A `.json` file is a list of Label Studio tasks."""
    if not location.lower().endswith(_LABEL_STUDIO_SUFFIX):
        write_table([table], location)
        return
    tasks = [{"data": row | {"label": ""}} for row in table.to_pylist()]
    storage.write_bytes(location, json.dumps(tasks, indent=2, ensure_ascii=False).encode())
