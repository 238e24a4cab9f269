import pytest
import timm
import torch
from safetensors.torch import load
from torch.nn import functional

from polydomain import PolydomainError
from polydomain.config.loading import load_config
from polydomain.driver.auto_config import choose_architecture
from polydomain.migrations import find_legacy_rules
from polydomain.models.backbones.registry import validate_backbone_name
from polydomain.models.backbones.text import embed_texts, has_text_encoder
from polydomain.models.network import Network
from polydomain.models.serialization import load_model
from polydomain.models.style import compute_layer_style
from tests.quick_jobs import train
from tests.shapes import write_shapes
from tests.tiny_towers import DINO, SIGLIP, create_files


def choose(longer_side, **model):
    return choose_architecture(load_config(model=model), longer_side, gpu=True, adapts=True)


def run_timm_model(tower, images, image_size):
    """Return the unit feature vectors and the style after each of the first three blocks."""
    model = timm.create_model(tower.timm_name, img_size=image_size).eval()
    tensors = load(create_files()[tower.weights])
    model.load_state_dict({key: tensors[tower.key_prefix + key] for key in model.state_dict()})
    mean, std = (model.pretrained_cfg[key][0] for key in ("mean", "std"))
    inputs = (functional.interpolate(images, image_size, mode="bilinear") - mean) / std
    styles = []
    for block in model.blocks[:3]:
        block.register_forward_hook(lambda _, __, out: styles.append(compute_layer_style(out)))
    return functional.normalize(model(inputs)), torch.cat(styles, dim=1)


@pytest.mark.parametrize("branch_point", [0, 2, 4, 5])
@torch.no_grad()
def test_the_combination_concatenates_both_timm_models(tiny_towers, branch_point):
    architecture = choose(500, backbone="siglip2+dinov2", image_size=32, branch_point=branch_point)
    network, images = Network(architecture, 3, download=True), torch.rand(2, 3, 32, 32)
    trunk_output, embeddings = network(images)
    features, styles = zip(
        run_timm_model(SIGLIP, images, 32), run_timm_model(DINO, images, 42), strict=True
    )
    torch.testing.assert_close(network.general.stages(trunk_output), torch.cat(features, dim=1))
    torch.testing.assert_close(embeddings, styles[-1])
    assert (trunk_output.ndim == 2) == (branch_point == 5)  # Only vectors may be stored.
    assert network.stage_count == 5


@pytest.mark.parametrize(("backbone", "finetune"), [("siglip2+dinov2", "auto"), ("dinov2", "full")])
def test_a_trained_model_loads_without_the_hub(
    tiny_towers, tmp_path, monkeypatch, backbone, finetune
):
    source = write_shapes(tmp_path / "source.parquet", ["paper"], 24)
    model = {"backbone": backbone, "image_size": 48, "finetune": finetune}
    train(tmp_path / "model", source, None, "pretrain.steps=2", model=model)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    tensors = load_model(str(tmp_path / "model")).network.state_dict()
    actual = next(value for key, value in tensors.items() if key.endswith("cls_token"))
    assert torch.equal(actual, load(create_files()[DINO.weights])["cls_token"]) == (
        finetune == "auto"
    )
    assert not any("token_embedding" in key for key in tensors)


def test_missing_weights_name_the_repository(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(PolydomainError, match="timm/ViT-B-16-SigLIP2"):
        Network(choose(500), 3, download=True)


@pytest.mark.parametrize(
    ("longer_side", "model", "expected"),
    [
        (64, {}, ("small", 64, False)),
        (65, {}, ("siglip2+dinov2", 160, True)),
        (160, {}, ("siglip2+dinov2", 160, True)),
        (161, {}, ("siglip2+dinov2", 224, True)),
        (500, {"image_size": 200}, ("siglip2+dinov2", 208, True)),
        (100, {"backbone": "dinov2"}, ("dinov2", 168, True)),
        (500, {"backbone": "dinov2", "finetune": "full"}, ("dinov2", 224, False)),
        (500, {"pretrained": False}, ("convnext_tiny.fb_in22k", 224, False)),
    ],
)
def test_defaults_follow_the_image_size(longer_side, model, expected):
    architecture = choose(longer_side, **model)
    assert (architecture.backbone, architecture.image_size, architecture.frozen) == expected


@pytest.mark.parametrize("gpu", [False, True])
def test_format_1_jobs_keep_their_defaults(gpu):
    rules = find_legacy_rules(["0" * 16])
    actual = choose_architecture(load_config(), 100, gpu=gpu, adapts=True, rules=rules)
    assert (actual.backbone, actual.image_size) == ("convnext_tiny.fb_in22k", 128)
    assert actual.frozen != gpu


def test_a_misspelt_foundation_backbone_gets_a_suggestion():
    with pytest.raises(PolydomainError, match=r"Did you mean siglip2\?"):
        validate_backbone_name("siglip")


def test_damaged_weights_name_the_file(tiny_towers):
    DINO.weights.get_cached_path().write_bytes(b"truncated")
    with pytest.raises(PolydomainError, match=r"model\.safetensors are damaged"):
        Network(choose(500, backbone="dinov2"), 3, download=True)


@pytest.mark.exhaustive
@torch.no_grad()
def test_real_text_embeddings_match_open_clip(foundation_weights):
    import open_clip
    from transformers import PreTrainedTokenizerFast

    texts = ["A photo of a Dog.", "back_pack &amp; é", "word " * 100]
    model = open_clip.create_model("ViT-B-16-SigLIP2", pretrained=str(SIGLIP.weights.fetch()))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(SIGLIP.tokenizer.fetch()), pad_token="<pad>"
    )
    cleaned = list(map(open_clip.tokenizer.get_clean_fn("canonicalize"), texts))
    token_ids = tokenizer(cleaned, max_length=64, padding="max_length", truncation=True).input_ids
    expected = model.eval().encode_text(torch.tensor(token_ids), normalize=True)
    torch.testing.assert_close(embed_texts("siglip2", texts), expected)


@torch.no_grad()
def test_real_weights_match_colors_to_their_names(foundation_weights):
    network = Network(choose(100), 3, download=True)
    features, _ = network(torch.eye(3).view(3, 3, 1, 1).repeat(1, 1, 160, 160))
    names = embed_texts("siglip2+dinov2", ["plain red", "plain green", "plain blue"])
    assert (features @ names.T).argmax(1).tolist() == [0, 1, 2]


def test_only_siglip_has_a_text_encoder():
    names = ["siglip2", "siglip2+dinov2", "dinov2", "small", "resnet18"]
    assert [has_text_encoder(name) for name in names] == [True, True, False, False, False]


def test_text_embeddings_are_canonicalized_unit_vectors_in_siglip_columns(tiny_towers):
    texts = ["a ring", "A_Ring!", "a cross", "bar " * 20]
    embeddings = embed_texts("siglip2+dinov2", texts)
    torch.testing.assert_close(embeddings, functional.pad(embed_texts("siglip2", texts), (0, 32)))
    torch.testing.assert_close(embeddings.norm(dim=1), torch.ones(4))
    torch.testing.assert_close(embeddings[0], embeddings[1])
    assert not torch.allclose(embeddings[0], embeddings[2])
