"""The job specification that the driver sends to every worker."""

from dataclasses import dataclass, field

import numpy as np

from polydomain import storage
from polydomain.config.resolved import ResolvedConfig
from polydomain.data.cache import PixelShard
from polydomain.data.preprocessor import Preprocessor
from polydomain.data.sample_table import SampleTable
from polydomain.models.manifest import Architecture
from polydomain.stored_names import WorkPath
from polydomain.training.array_store import ArrayFile


@dataclass(frozen=True)
class Job:
    config: ResolvedConfig
    architecture: Architecture
    preprocessor: Preprocessor
    classes: list[str]
    samples: SampleTable
    shards: list[PixelShard]
    audit_shards: list[PixelShard] = field(default_factory=list)
    audit_domains: list[str | None] = field(default_factory=list)
    """The audit images' domain column, if `discovery.mode` is `given`."""
    work_directory: str | None = None
    """Holds the checkpoints and the staged model."""
    base_model_directory: str | None = None
    """The model that an update starts from."""
    class_embeddings: np.ndarray | None = None
    """A unit text embedding for each class, in the backbone's feature space. A search over
    `pretrain.text_prior` has them in the trials that turn it off, too."""
    added_class_count: int = 0
    """How many of the last `classes` come from `data.labels`, and not from the source or the base
    model."""
    cross_validates_labels: bool = False
    """Predict every train label out of fold, as a search does to score a trial."""

    @property
    def initial_classes(self) -> list[str]:
        return self.classes[: len(self.classes) - self.added_class_count]

    @property
    def pixel_files(self) -> list[ArrayFile]:
        return [(shard.load_pixels, len(shard)) for shard in self.shards]

    def get_work_path(self, *names: str) -> str:
        assert self.work_directory is not None
        return storage.join(self.work_directory, *names)

    @property
    def staging_directory(self) -> str:
        return self.get_work_path(WorkPath.STAGED_MODEL)

    @property
    def report_data_location(self) -> str:
        return self.get_work_path("report-data.json")
