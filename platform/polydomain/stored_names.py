"""Names that are part of a stored format. Changing a value breaks stored models or checkpoints.

Classes whose attributes are stored map them to their stored names in `STORED_NAMES`, so renaming a
Python attribute cannot change a file.
"""

from typing import Final

FORMAT_VERSION: Final = 2
"""Of models, their `state/` and checkpoints. `migrations` converts earlier versions."""


class Stage:
    """Progress labels, MLflow metric prefixes and seed labels."""

    PRETRAIN: Final = "pretrain"
    FINETUNE: Final = "activate"
    ADAPT: Final = "adapt/{domain_id}"


class Seed:
    """Seed labels that are not stage names."""

    NETWORK: Final = "network"
    ROUND: Final = "round"


class CheckpointName:
    """A finished adaptation is stored under its stage name."""

    ROUND: Final = "round"
    ALIGNED: Final = "aligned"
    PRETRAINED: Final = "pretrained"
    DISCOVERED: Final = "discovered"
    FINETUNED: Final = "activated"
    AUDIT: Final = "audit"
    FOLD: Final = "fold-{fold}"


class WorkPath:
    """Names within a job's work directory."""

    CHECKPOINTS: Final = "checkpoints"
    STAGED_MODEL: Final = "model"
    SEARCH: Final = "search"
    PRETRAINED_VARIANTS: Final = "pretrained"
    TRIAL_CHECKPOINTS: Final = "trials"
    TRIAL_RECORDS: Final = "ledger"


class TensorGroup:
    """Key prefixes in safetensors files."""

    NETWORK: Final = "network"
    PROJECTION: Final = "projection"
    ROUTER: Final = "router"
    NOVELTY_DETECTOR: Final = "looks"
    UNKNOWN_CLASS_DETECTOR: Final = "unknown_classes"
    TEMPLATES: Final = "templates"
    BRANCH: Final = "branch"
    TASK: Final = "task"
    OPTIMIZER: Final = "optimizer"
    SAMPLES: Final = "images"
    STREAM: Final = "stream"
    AUDIT_PREDICTIONS: Final = "answers"


class Key:
    """Tensor names within a group, and keys of a checkpoint's metadata."""

    METADATA: Final = "notes"
    FORMAT_VERSION: Final = "format_version"
    STAGE: Final = "stage"
    COMPLETED_STEPS: Final = "done"
    TASK_STATE: Final = "task"
    ACCEPTED_STEP: Final = "step"
    BEST_CONSISTENCY: Final = "consistency"
    BEST_LABEL_ACCURACY: Final = "label_accuracy"
    FAILURE_REASON: Final = "objection"
    BRANCH_STATUS: Final = "branch_status"
    STATUS_MESSAGE: Final = "verdict"
    CLASS_FRACTIONS: Final = "shares"
    DOMAIN_IDS: Final = "members"
    DOMAIN_NAMES: Final = "names"
    HOMOGRAPHIES: Final = "homographies"
    CLUSTER_COUNT: Final = "clusters"
    LABEL_FREE_FAILURE: Final = "unreliable_reason"
    TEXT_PRIOR: Final = "text_prior"
    MANIFEST: Final = "manifest"
    FEATURES: Final = "features"
    EMBEDDINGS: Final = "descriptions"
    PIXEL_STATISTICS: Final = "pixel_statistics"
    SAMPLE_IDS: Final = "sample_ids"
    GROUP_IDS: Final = "group_ids"
    PIXEL_HASHES: Final = "hashes"
    LABELS: Final = "labels"
    TARGET_LABELS: Final = "target_labels"
    PURPOSES: Final = "purposes"
    ROLES: Final = "roles"
    GIVEN_DOMAINS: Final = "given"
    GIVEN_DOMAIN_NAMES: Final = "given_names"
    POINTS: Final = "points"
    IS_PENDING: Final = "pending"
    FEATURE_ROW_COUNTS: Final = "feature_rows"
    FEATURE_FILE_SIZES: Final = "feature_bytes"
