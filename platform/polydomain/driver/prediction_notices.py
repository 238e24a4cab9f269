"""What `predict` reports about its rows: counts, and whether an update is worth running."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from polydomain.data.cache import HASH_DTYPE
from polydomain.driver.base_model import BaseModelInfo
from polydomain.errors import PolydomainError
from polydomain.inference.review import REASON_NAMES
from polydomain.inference.schema import PIXEL_HASH_COLUMN

_MIN_NOVEL_FRACTION, _MIN_NOVEL_COUNT = 0.1, 20
"""Thresholds for the new-domain notice. Known domains also have a small novel fraction."""


class PredictionTally:
    def __init__(self) -> None:
        self.row_count = self._error_count = 0
        self._reason_counts: Counter[str | None] = Counter()
        self._pixel_hashes: list[np.ndarray] = []
        self._novel_hashes: list[np.ndarray] = []

    def add_rows(self, table: pa.Table) -> None:
        """`table` is from `predict_tables`."""
        readable = table.filter(table["error"].is_null())
        self.row_count += len(table)
        self._error_count += len(table) - len(readable)
        self._reason_counts.update(readable["review_reason"].to_pylist())
        hashes = np.array(readable[PIXEL_HASH_COLUMN].to_pylist(), HASH_DTYPE)
        self._pixel_hashes.append(hashes)
        self._novel_hashes.append(hashes[readable["novel"].to_numpy().astype(bool)])

    def format_notices(self, model_directory: str) -> Iterator[str]:
        counts = {name: self._reason_counts[name] for name in REASON_NAMES}
        counts["unreadable"] = self._error_count
        details = ", ".join(f"{name}: {count:,}" for name, count in counts.items() if count)
        total = f"Images under review: {sum(counts.values()):,} of {self.row_count:,}"
        yield f"{total} ({details})." if details else f"{total}."
        if self._error_count:
            yield f"Unreadable images: {self._error_count:,}. See the error column for the reasons."
        if advice := self._format_update_advice(model_directory):
            yield advice

    def _format_update_advice(self, model_directory: str) -> str | None:
        """An update learns only from images that the model has not seen, and needs
        `discovery.min_support` distinct ones for a domain."""
        if sum(map(len, self._novel_hashes)) < _MIN_NOVEL_COUNT:
            return None
        try:
            model = BaseModelInfo.load(model_directory)
        except PolydomainError:  # An update would fail in the same way, such as without `state/`.
            return None
        unseen_count, novel_count = (
            len(np.setdiff1d(np.concatenate(hashes), model.samples.pixel_hashes))
            for hashes in (self._pixel_hashes, self._novel_hashes)
        )
        min_support = model.config.discovery.min_support
        if min_support == "auto" or novel_count < max(
            min_support, _MIN_NOVEL_COUNT, _MIN_NOVEL_FRACTION * unseen_count
        ):
            return None
        requirement = " and a domain column" if model.manifest.domains_given else ""
        return (
            f"{novel_count:,} of the {unseen_count:,} images that the model has not seen are "
            "novel, which suggests a new domain. To add it, run `polydomain update` with these "
            f"images as data.target{requirement}."
        )
