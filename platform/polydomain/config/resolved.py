"""The config of a planned job, in which every default that is known before training has a value."""

from typing import Literal, Self

from polydomain.config.schema import Adapt, Config, Discovery, Model, Pretrain

MIN_BATCH_PER_WORKER = 4


class ResolvedModel(Model):
    backbone: str
    image_size: int | tuple[int, int]
    finetune: Literal["auto", "frozen", "lora", "full"]
    """This and `backbone` stay `auto` for the patch head, which has a network of its own."""


class ResolvedPretrain(Pretrain):
    steps: int
    batch_size: int
    learning_rate: float


class ResolvedAdapt(Adapt):
    batch_size: int


class ResolvedDiscovery(Discovery):
    max_distance: float
    max_size: int
    min_support: int


class ResolvedConfig(Config):
    model: ResolvedModel
    pretrain: ResolvedPretrain
    adapt: ResolvedAdapt
    discovery: ResolvedDiscovery

    @property
    def max_workers(self) -> int:
        """How many workers can each get `MIN_BATCH_PER_WORKER` samples of every batch."""
        batch_size = min(self.pretrain.batch_size, self.adapt.batch_size)
        return max(1, batch_size // MIN_BATCH_PER_WORKER)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls.model_validate(config.model_dump())


RESOLVED_KEYS = frozenset(
    f"{section}.{name}"
    for section, section_field in ResolvedConfig.model_fields.items()
    for name, field in getattr(section_field.annotation, "model_fields", {}).items()
    if field.is_required()
)
