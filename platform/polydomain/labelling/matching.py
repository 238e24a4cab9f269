"""Find the target image that each row of a label file names."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from polydomain.data.catalog_types import list_image_files
from polydomain.data.diagnostics import IngestedCatalog
from polydomain.data.sample_table import SampleTable
from polydomain.errors import PolydomainError
from polydomain.labelling.label_files import LabelRow
from polydomain.labelling.spreadsheet_text import OriginalTexts


class ImageMatcher:
    """Images are identified by pixel hash, since `samples` has one row for all exact copies."""

    def __init__(self, samples: SampleTable, parts: Sequence[IngestedCatalog]) -> None:
        is_target = ~samples.is_labelled
        hashes = samples.pixel_hashes[is_target].tolist()
        self._hashes_by_sample_id = dict(
            zip(samples.sample_ids[is_target].tolist(), hashes, strict=True)
        )
        self._hashes_by_name: dict[str, set[bytes]] = defaultdict(set)
        for catalog, shards in parts:
            pixel_hashes = np.concatenate([shard.pixel_hashes for shard in shards]).tolist()
            sample_ids = np.concatenate([shard.content_hashes for shard in shards]).tolist()
            for index, file in enumerate(list_image_files(catalog)):
                if catalog.labels[index] is None and (pixel_hash := pixel_hashes[index]):
                    self._hashes_by_sample_id[sample_ids[index]] = pixel_hash
                    for name in filter(
                        None, (catalog.ids[index].strip(), file.location if file else "")
                    ):
                        self._hashes_by_name[name].add(pixel_hash)
        self._names = OriginalTexts(self._hashes_by_name)

    def match_rows(self, rows: Sequence[LabelRow]) -> list[bytes]:
        """Return the pixel hash of each row's image."""
        hashes = list(map(self._match_row, rows))
        if unmatched := [row for row, match in zip(rows, hashes, strict=True) if not match]:
            row = unmatched[0]
            raise PolydomainError(
                f"{row.position}: {row.image_id or row.path or 'its image'!r} is not a readable "
                f"target image (rows like it: {len(unmatched):,} of {len(rows):,}). Add the "
                "labelled images to data.target, or remove these rows. If their files have changed "
                "since `select`, remove the image_hash column."
            )
        return hashes

    def _match_row(self, row: LabelRow) -> bytes:
        """A hash survives any spreadsheet, and is all that a model's state knows of an image.
        An unknown one has no fallback, since another data set may have the same ids."""
        if row.sample_id is not None:
            return self._hashes_by_sample_id.get(row.sample_id, b"")
        for text in filter(None, (row.path, row.image_id)):
            names = self._names.find_originals(text)
            hashes = {value for name in names for value in self._hashes_by_name[name]}
            if len(hashes) > 1:
                raise PolydomainError(
                    f"{row.position}: {text!r} names {len(hashes):,} different target images. Keep "
                    "the image_hash column of `select`, or give every image a distinct id as text."
                )
            if hashes:
                return hashes.pop()
        return b""
