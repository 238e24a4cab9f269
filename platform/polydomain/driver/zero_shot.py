"""A job with no labelled source, whose classifier starts from the classes' text embeddings."""

from polydomain.config.schema import Config
from polydomain.data.class_names import normalize_class_name
from polydomain.errors import PolydomainError
from polydomain.models.backbones.text import has_text_encoder


def list_described_classes(config: Config) -> list[str]:
    """Return the keys of `data.class_descriptions`, normalized and sorted as labels are."""
    names = map(normalize_class_name, config.data.class_descriptions)
    return sorted({name for name in names if name})


def validate_zero_shot_config(config: Config) -> None:
    if not config.data.target:
        raise PolydomainError("Set data.target to the images to classify into the given classes.")
    if len(classes := list_described_classes(config)) < 2:
        raise PolydomainError(
            "Without data.source, data.class_descriptions must name two classes or more, "
            f"not {len(classes)}."
        )
    model, adapt = config.model, config.adapt
    conflicts = {
        f"model.backbone={model.backbone} has no text encoder": (
            model.backbone != "auto" and not has_text_encoder(model.backbone)
        ),
        "model.pretrained=false leaves no text encoder": not model.pretrained,
        "pretrain.text_prior=false ignores class names": not config.pretrain.text_prior,
        "decision.bpcer needs labelled images": config.decision.bpcer is not None,
        f"model.finetune={model.finetune} needs labelled images": (
            model.finetune not in ("auto", "frozen")
        ),
        f"adapt.method={adapt.method} needs labelled images": adapt.method not in ("auto", "none"),
        "adapt.class_prior=source needs labelled images": adapt.class_prior == "source",
    }
    for reason, is_conflict in conflicts.items():
        if is_conflict:
            raise PolydomainError(
                f"Without data.source, a job classifies by class name, but {reason}. "
                "Remove that setting, or set data.source."
            )
