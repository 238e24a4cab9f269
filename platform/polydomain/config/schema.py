"""Every config key, with its type, default and meaning."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from polydomain.config.search_dimension import SearchDimension
from polydomain.config.stages import Affects
from polydomain.data.reader_settings import ReaderSettings
from polydomain.image_size import MAX_SIDE
from polydomain.settings import Settings, Text, convert_to_text

Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1)]
Steps = Annotated[int, Field(ge=0)]
BatchSize = Annotated[int, Field(ge=2, le=65_536)]
Side = Annotated[int, Field(ge=16, le=MAX_SIDE)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]


def _convert_to_list(value: object) -> list[object]:
    if value is None:
        return []
    items = value if isinstance(value, list | tuple) else [value]
    return [convert_to_text(item) for item in items]


Names = Annotated[list[str], BeforeValidator(_convert_to_list)]


def _convert_to_descriptions(value: object) -> object:
    if isinstance(value, dict):
        return {convert_to_text(name): convert_to_text(text) or "" for name, text in value.items()}
    return dict.fromkeys(_convert_to_list(value), "")


ClassDescriptions = Annotated[dict[str, str], BeforeValidator(_convert_to_descriptions)]


class Data(ReaderSettings):
    source: Names = []
    """Labelled images: one location or a list. Rows with no label join the target."""

    target: Names = []
    """Unlabelled images. Their labels are never read. Without a target, the job is multi-domain
    learning on the source."""

    audit: Names = []
    """Labelled target images. They are scored after training and do not affect the model. An
    update that they show to be worse does not take the alias of `tracking.register_as`."""

    labels: Names = []
    """Tables of `id` and `label` for some target images, such as the file of `select` once it is
    filled in. An update adds them to the model's earlier ones."""

    positive_class: Text = None
    """For two classes: the one to detect, such as `tampered`."""

    class_descriptions: Annotated[ClassDescriptions, Affects.PRETRAINING] = {}
    """A mapping from class to a few words that say what its images show, where its name says
    little. Without a labelled source, this lists the classes, and may be a list of names."""

    metadata: Names = []
    """Columns that `discover` compares with the domains it finds, besides the domain column."""

    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """The fraction of each class kept out of training, for calibration and checks. At most 2,000
    images in all."""

    max_unreadable: Fraction = 0.05
    """Training stops if more than this fraction of a location's images, and more than one, is
    unreadable."""

    cache: Text = None
    """A cache directory that keeps decoded images after the job, as `POLYDOMAIN_CACHE` does. By
    default only features are kept: in the user's cache directory, or beside a remote `output` on a
    cluster."""

    cache_limit_gb: Positive = 20
    """The least recently used entries are removed past this size."""

    @property
    def is_zero_shot(self) -> bool:
        """Whether the classes come from `class_descriptions`, with no labelled image."""
        return bool(self.class_descriptions) and not self.source


class Model(Settings):
    backbone: str = "auto"
    """`auto`, `siglip2+dinov2`, `siglip2`, `dinov2`, `small`, `lenet`, `vgg-m` or a timm name such
    as `resnet50.tv_in1k`."""

    pretrained: bool = True
    """Whether the backbone starts from its published weights, if it has any."""

    head: Literal["auto", "pooled", "patch"] = "auto"
    """`pooled` classifies one feature vector per image. `patch` aligns each document to its type's
    template and scores every patch for edits; it needs `data.positive_class`. `auto` validates both
    on the source, unless another key selects a backbone or a method."""

    image_size: Auto | Side | tuple[Side, Side] = "auto"
    """Images are squashed to a square of this side, or fitted into `[height, width]` with their
    aspect ratio kept. Default: from the data and the backbone. It is rounded up to a whole number
    of patches."""

    finetune: Literal["auto", "frozen", "lora", "full"] = "auto"
    """`frozen` runs the trunk once per image and trains on its cached output; `lora` also trains
    low-rank updates of each branch's layers; `full` trains every layer on augmented images. `auto`
    freezes pretrained weights."""

    branch_point: Auto | Steps = "auto"
    """How many of the backbone's stages all branches share. 0 shares nothing."""


class Augment(Settings):
    strength: Annotated[float, Field(ge=0, le=3)] = 1
    """Scales the random rotation, zoom, shear, shift and gamma. 0 turns augmentation off."""

    recolor: Annotated[float, Field(ge=0, lt=0.5)] = 0.25
    """The fraction of pretraining images whose channels are rescaled or inverted, for a network
    that starts from random weights. It stays a minority, so colour can still decide a class."""

    line_art: Annotated[float, Field(ge=0, lt=0.5)] = 0.25
    """The fraction of pretraining images on a plain background whose margin is cropped and whose
    strokes are thickened or binarized, for a network that starts from random weights."""

    mirror: bool = False
    """Flip images left to right. It is off because it makes text unreadable."""


class Pretrain(Settings):
    steps: Auto | Steps = "auto"
    """Default: scales with the source."""

    batch_size: Auto | BatchSize = "auto"
    """Over all workers. Default: 128 (64 to fine-tune on photos), and at least 16 for each of
    the minimum number of workers. A job uses at most one worker for every 4 images of a batch."""

    learning_rate: Auto | Positive = "auto"
    """The peak learning rate. Pretrained layers learn at a thirtieth of it, and low-rank updates at
    a third."""

    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The fraction of each label that is spread over all classes."""

    text_prior: bool = True
    """Use the class names as a prior, if the backbone has a text encoder and the source confirms
    that the names describe its images."""


class Adapt(Settings):
    method: str = "auto"
    """`auto`, `adda`, `gradient-reversal`, `domain-confusion`, `cogan`, `mmd`, `mk-mmd`, `coral`,
    `cdan`, `mcc`, `none`, or your own as `module:Class`."""

    steps: Auto | Steps = "auto"
    """Per branch. Default: scales with the branch's domain."""

    batch_size: Auto | BatchSize = "auto"
    """For the source and for the target, over all workers. Default: as for pretraining."""

    learning_rate: Auto | Positive = "auto"
    """The peak learning rate. Default: the method's own."""

    class_prior: Literal["auto", "source"] | dict[str, Annotated[float, Field(ge=0)]] = "auto"
    """The target's class proportions: estimated, the source's, or a mapping from class to
    fraction."""

    checks: bool = True
    """Test each branch, with any train labels, and fall back if a check fails. When off, the last
    checkpoint is kept."""


class Discovery(Settings):
    mode: Annotated[Literal["auto", "off", "given"], Affects.DOMAIN_SOURCE] = "auto"
    """`off` adapts to one pooled target; `given` takes domains from the data's domain column."""

    max_distance: Auto | Positive = "auto"
    """D: a point this far from every centre starts a new cluster."""

    max_size: Auto | Count = "auto"
    """M: a cluster with more members splits."""

    embedding: Annotated[Literal["style", "features"], Affects.ARCHITECTURE] = "style"
    """What is clustered: statistics of the early layers, or the backbone's final features."""

    min_support: Annotated[Auto | Count, Affects.BRANCHES] = "auto"
    """The minimum number of images for which a branch exists. Default: 2% of them, from 64 to
    1,000; for the patch head, 16."""

    merge: Annotated[bool, Affects.GROUPING] = True
    """Let neighbouring clusters share a branch. When off, each supported cluster has its own."""

    max_branches: Annotated[int, Field(ge=1, le=256), Affects.GROUPING] = 16
    """The maximum number of domains. Beyond it, the nearest ones are merged."""

    max_points: Annotated[int, Field(ge=4)] = 500_000
    """Past this many points, the clustering actor keeps a weighted sample."""


class Decision(Settings):
    bpcer: Annotated[float, Field(gt=0, lt=1)] | None = None
    """For two classes: set each domain's threshold so that this fraction of its bona fide images is
    rejected. Needs `data.positive_class`."""

    bpcer_confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    """The confidence with which a threshold from audit labels holds `decision.bpcer`."""

    min_confidence: Fraction = 0.8
    """A prediction with a lower confidence has `review_reason` `low_confidence`."""


class Tune(Settings):
    trials: Annotated[int, Field(ge=1, le=10_000)] = 30
    """The number of trials."""

    objective: Literal["mean", "worst-domain"] = "mean"
    """Where data is labelled: accuracy overall, or in the worst domain."""

    pareto: bool = False
    """Also minimise the number of branches, and report the Pareto front."""

    stop_early: bool = True
    """Prune a trial whose intermediate metrics are clearly below the other trials'."""

    search: dict[str, SearchDimension] = {}
    """More keys to search, by dotted path: `{low, high, log}` or `{choices}`."""


class Runtime(Settings):
    engine: Literal["ray", "inline"] = "ray"
    """`inline` runs in this process, for debugging and notebooks."""

    address: Text = None
    """A running Ray cluster. Default: the cluster that runs this job, else an embedded Ray."""

    workers: Auto | Count | tuple[Count, Count] = "auto"
    """A number or `[min, max]`. Default: one per GPU, or one with all of a machine's cores."""

    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` counts the GPUs that the autoscaler can add, not only those present."""

    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` takes bf16 where the hardware has it."""

    memory_budget_gb: Positive = 2
    """Data up to this size stays in each worker's memory. More is read from disk per batch."""

    checkpoint_seconds: Annotated[float, Field(ge=0)] = 60
    """The minimum time between checkpoints within a stage."""

    max_failures: Steps = 3
    """How many consecutive times failed workers are restarted. Progress resets the count."""


def _validate_registry_name(name: str | None) -> str | None:
    """MLflow would reject the name only after training."""
    if name and not re.fullmatch(r"[^/:@]+(@(?!(?i:latest|v\d+)$)[A-Za-z0-9_-]+)?", name):
        raise ValueError(
            "should be name or name@alias, with no / or :, and no alias like latest or v1"
        )
    return name


class Tracking(Settings):
    uri: Text = None
    """Default: `MLFLOW_TRACKING_URI`, else a SQLite store in the user's data directory. `off`
    records nothing."""

    experiment: str = "polydomain"
    """The MLflow experiment."""

    artifacts: Text = None
    """Where a new experiment keeps its files, such as `s3://bucket/mlflow`. Default: the server's
    choice, or beside a SQLite store."""

    register_as: Annotated[Text, AfterValidator(_validate_registry_name)] = None
    """Register the model as `name`, or as `name@alias`."""

    patience_seconds: Annotated[float, Field(ge=0)] = 600
    """How long a finished job waits for an unavailable tracking server. Also the timeout of an
    artifact transfer, which is at least 120 seconds."""

    log_ids: bool = False
    """Also send image ids and data locations to MLflow. They often hold people's names."""


class Report(Settings):
    thumbnails: bool = False
    """Put thumbnails of some images in the report, and so in MLflow."""

    interval_width: Annotated[float, Field(ge=0.001, le=1)] = 0.1
    """The summary says how many more audit labels give an accuracy interval of this width."""


_POOLED_SEARCH_PREFIXES = ("model.", "adapt.method", "discovery.embedding")


class Config(Settings):
    data: Annotated[Data, Affects.ENVIRONMENT] = Data()
    model: Annotated[Model, Affects.ARCHITECTURE] = Model()
    augment: Annotated[Augment, Affects.PRETRAINING] = Augment()
    pretrain: Annotated[Pretrain, Affects.PRETRAINING] = Pretrain()
    adapt: Annotated[Adapt, Affects.BRANCHES] = Adapt()
    discovery: Annotated[Discovery, Affects.CLUSTERING] = Discovery()
    decision: Annotated[Decision, Affects.BRANCHES] = Decision()
    tune: Annotated[Tune, Affects.SEARCH] = Tune()
    runtime: Annotated[Runtime, Affects.ENVIRONMENT] = Runtime()
    tracking: Annotated[Tracking, Affects.ENVIRONMENT] = Tracking()
    report: Annotated[Report, Affects.ENVIRONMENT] = Report()

    output: Annotated[Text, Affects.ENVIRONMENT] = None
    """The model's directory, local, `s3://` or `gs://`. It must be new or empty."""

    seed: Annotated[int, Field(ge=0, lt=2**32), Affects.PRETRAINING] = 0
    """On a CPU, the same seed, data and number of workers give the same model."""

    def find_patch_head_conflict(self) -> str | None:
        """Return the setting that only a pooled head supports, if there is one."""
        model, method = self.model, self.adapt.method
        searched_keys = [k for k in self.tune.search if k.startswith(_POOLED_SEARCH_PREFIXES)]
        conflicts = {
            "without data.positive_class": self.data.positive_class is None,
            "without data.source": self.data.is_zero_shot,
            f"with model.backbone={model.backbone}": model.backbone != "auto",
            f"with model.finetune={model.finetune}": model.finetune != "auto",
            f"with model.branch_point={model.branch_point}": model.branch_point != "auto",
            f"with adapt.method={method}": method not in ("auto", "none"),
            f"with a search over {', '.join(searched_keys)}": bool(searched_keys),
        }
        return next((text for text, is_set in conflicts.items() if is_set), None)

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        workers = self.runtime.workers
        if isinstance(workers, tuple) and workers[0] > workers[1]:
            raise ValueError("runtime.workers must be [min, max]")
        if self.runtime.engine == "inline" and (workers not in ("auto", 1) or self.runtime.address):
            raise ValueError("runtime.engine=inline has one worker and no runtime.address")
        if self.decision.bpcer and self.data.positive_class is None:
            raise ValueError("decision.bpcer needs data.positive_class")
        if self.model.head == "patch" and (conflict := self.find_patch_head_conflict()):
            raise ValueError(f"model.head=patch cannot be used {conflict}")
        prior = self.adapt.class_prior
        if isinstance(prior, dict) and not sum(prior.values()):
            raise ValueError("adapt.class_prior needs a fraction above 0")
        return self
