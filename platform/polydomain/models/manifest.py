"""The schema of `model.json`."""

from enum import StrEnum
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator
from torch import Tensor

from polydomain.config.schema import Decision
from polydomain.data.preprocessor import Preprocessor
from polydomain.image_size import to_shape
from polydomain.settings import Settings, stored_as
from polydomain.stored_names import FORMAT_VERSION

GENERAL = "general"


class Architecture(Settings):
    model_config = stored_as(
        backbone="backbone",
        image_size="image_size",
        pretrained="pretrained",
        frozen="frozen",
        branch_point="branch_point",
        embedding="embedding",
        traces_stages="traces_stages",
        lora_rank="lora_rank",
        has_linear_head="linear_head",
        has_patch_head="patch_head",
    )

    backbone: str
    image_size: int | tuple[int, int]
    """The side of a square, or the height and width."""
    pretrained: bool
    frozen: bool
    """The trunk never trains, so its output can be cached."""
    branch_point: int
    """Stages in the trunk. Until a network is built, -1 means all and -2 all but one."""
    embedding: Literal["style", "features"]
    traces_stages: bool = True
    """A timm family without a built-in split is traced into stages. Otherwise it is one stage."""
    lora_rank: int = Field(0, ge=0, exclude_if=lambda rank: rank == 0)
    """Above 0, branches train low-rank updates of shared weights. 0 is left out of the dump, which
    names work directories and cache entries."""
    has_linear_head: bool = Field(False, exclude_if=lambda is_set: not is_set)
    """The general branch is a linear probe, and other branches add a residual adapter to it.
    Otherwise each branch projects the features before it classifies them."""
    has_patch_head: bool = Field(False, exclude_if=lambda is_set: not is_set)
    """Each domain is a document type with a template, and its branch scores patches for edits."""

    @property
    def image_shape(self) -> tuple[int, int]:
        return to_shape(self.image_size)


class BranchStatus(StrEnum):
    """Why a domain is served by its branch."""

    PRETRAINED = "pretrained"
    FINETUNED = "finetuned"
    ADAPTED = "adapted"
    REFITTED = "refitted"
    FELL_BACK = "fell_back"
    NO_SHIFT = "no_shift"
    TOO_FEW_IMAGES = "too_few_images"
    DISABLED = "disabled"


class DomainStatus(StrEnum):
    """What is known about the accuracy of a domain's predictions."""

    VERIFIED = "verified"
    UNVERIFIED = "unverified"
    UNRELIABLE = "unreliable"


type ThresholdBasis = Literal["audit", "holdout", "scores"]


class DomainThreshold(Settings):
    """A domain's decision threshold for `decision.bpcer`."""

    model_config = stored_as(
        value="value",
        bpcer="bpcer",
        basis="basis",
        reviews_rejections="reviews_rejections",
        labels_needed="labels_needed",
        message="message",
    )

    value: float
    bpcer: float
    basis: ThresholdBasis
    """What `value` was fitted to. `scores` are those of the domain's unlabelled images."""
    reviews_rejections: bool = False
    """Set where it is not established that `value` holds `bpcer`."""
    labels_needed: int = 0
    """How many more bona fide labels hold `bpcer` at `decision.bpcer_confidence`."""
    message: str


class Domain(Settings):
    """A domain's id is its index in the manifest. Updates only append."""

    model_config = stored_as(
        name="name",
        branch="branch",
        branch_status="branch_status",
        branch_message="branch_message",
        fallback_status="fallback_status",
        fallback_message="fallback_message",
        class_fractions="class_shares",
        status="status",
        status_reason="status_reason",
        label_free_failure="label_free_failure",
        holdout_status="holdout_status",
        holdout_message="holdout_message",
        threshold="threshold",
    )

    name: str
    branch: str = GENERAL
    branch_status: BranchStatus = BranchStatus.PRETRAINED
    branch_message: str = ""
    fallback_status: BranchStatus | None = None
    fallback_message: str | None = None
    """Why the latest adaptation did not replace the domain's trained branch."""
    class_fractions: dict[str, float] | None = None
    """Among its unlabelled images, as the adapted branch predicts them."""
    status: DomainStatus = DomainStatus.UNVERIFIED
    status_reason: str = ""
    label_free_failure: str | None = None
    """The latest adaptation's evidence that the predictions are wrong."""
    holdout_status: DomainStatus = DomainStatus.UNVERIFIED
    """What its own holdout images show, for an update that lacks them."""
    holdout_message: str = "it has no held-out images"
    threshold: DomainThreshold | None = None

    @property
    def status_message(self) -> str:
        return "; then ".join(filter(None, [self.branch_message, self.fallback_message]))

    def with_status(self, status: BranchStatus, message: str, **changes: object) -> Self:
        fields = {"branch_status": status, "branch_message": message}
        no_fallback = {"fallback_status": None, "fallback_message": None}
        return self.model_copy(update=fields | no_fallback | changes)

    def with_evidence(self, label_free_failure: str | None) -> Self:
        return self.model_copy(update={"label_free_failure": label_free_failure})

    def with_fallback(self, status: BranchStatus, message: str) -> Self:
        """Record an adaptation that produced no branch."""
        if self.branch == GENERAL:
            return self.with_status(status, message)
        return self.model_copy(update={"fallback_status": status, "fallback_message": message})


class Manifest(Settings):
    model_config = stored_as(
        format_version="format_version",
        architecture="architecture",
        preprocessor="preprocessor",
        classes="classes",
        domains="domains",
        domains_given="domains_given",
        positive_class="positive_class",
        threshold="threshold",
        min_confidence="min_confidence",
        holdout_failure="holdout_failure",
        weights_sha256="weights_sha256",
    )

    format_version: int = FORMAT_VERSION
    architecture: Architecture
    preprocessor: Preprocessor
    classes: list[str]
    domains: list[Domain] = []
    domains_given: bool = False
    """The data's domain column, where it names a known domain, overrides the router."""
    positive_class: str | None = None
    threshold: float | None = None
    """The positive class is predicted above this probability, unless the image's domain has its
    own threshold. Default: the likelier class."""
    min_confidence: float = Decision().min_confidence
    holdout_failure: str | None = None
    """Set if the whole model is no better than chance on its holdout."""
    weights_sha256: str = ""

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        classes = self.classes
        if len(set(classes)) != len(classes):
            raise ValueError("classes must be distinct")
        if self.preprocessor.output_shape[:2] != self.architecture.image_shape:
            raise ValueError("the preprocessor's size must be the architecture's")
        if self.positive_class is not None and (
            len(classes) != 2 or self.positive_class not in classes
        ):
            raise ValueError("the positive class must be one of two classes")
        if not all(domain.branch == GENERAL or domain.branch.isdigit() for domain in self.domains):
            raise ValueError("a branch is named after its domain's id")
        return self

    def with_threshold(self, threshold: float | None) -> Self:
        """Return a manifest with one threshold for all domains."""
        domains = [domain.model_copy(update={"threshold": None}) for domain in self.domains]
        return self.model_copy(update={"threshold": threshold, "domains": domains})

    def get_thresholds[Array: (np.ndarray, Tensor)](self, scores: Array, ids: Array) -> Array:
        """Return the threshold of each domain id, with the type of `scores`. A novel image's id is
        -1, which selects the model's own."""
        values: list[float | None] = [
            d.threshold.value if d.threshold else self.threshold for d in self.domains
        ]
        if isinstance(scores, Tensor):
            return scores.new_tensor([*values, self.threshold])[ids]
        return np.array([*values, self.threshold], scores.dtype)[ids]

    def select_classes[Array: (np.ndarray, Tensor)](
        self, probabilities: Array, domain_ids: Array
    ) -> Array:
        """Return each row's predicted class index."""
        if self.threshold is None or self.positive_class is None:
            return probabilities.argmax(1)
        positive = self.classes.index(self.positive_class)
        is_positive = probabilities[:, positive] > self.get_thresholds(probabilities, domain_ids)
        return (is_positive if positive else ~is_positive) * 1

    def select_labels(self, probabilities: np.ndarray, domain_ids: np.ndarray) -> np.ndarray:
        return np.array(self.classes, object)[self.select_classes(probabilities, domain_ids)]

    def get_branch_name(self, domain_id: int) -> str:
        """A negative id, that of a novel image, selects the general branch."""
        return GENERAL if domain_id < 0 else self.domains[domain_id].branch

    def get_domain_names(self, ids: np.ndarray) -> np.ndarray:
        """A novel image's id is -1, which selects the last name."""
        return np.array([*(domain.name for domain in self.domains), GENERAL], object)[ids]
