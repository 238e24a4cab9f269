import pytest
import timm
import torch
from torch import nn

from polydomain import PolydomainError
from polydomain.config.loading import load_config
from polydomain.driver.auto_config import choose_architecture
from polydomain.models.backbones.timm_stages import build_timm_stages, check_timm_name
from polydomain.models.manifest import Architecture
from polydomain.models.network import Network
from tests.quick_jobs import train
from tests.shapes import write_shapes


@pytest.mark.parametrize(
    ("name", "stage_count"),
    [
        ("test_resnet", 5),
        ("test_convnext", 5),
        ("test_vit", 5),
        ("test_vit2", 5),  # A register token, and average pooling.
        ("test_vit3", 5),  # Attention pooling.
        ("test_efficientnet", 5),
    ],
)
def test_composed_stages_match_the_timm_model(name, stage_count):
    size_options = {"img_size": 32} if "vit" in name else {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        stages, feature_dim, _ = build_timm_stages(name, 32, download=False)
        torch.manual_seed(0)
        model = timm.create_model(name, num_classes=0, **size_options).eval()
        images = torch.rand(2, 32, 32, 3).permute(0, 3, 1, 2)
    sequential = nn.Sequential(*stages).eval()
    # Newly initialized residual blocks are nearly the identity, which would hide a missing one.
    for weight in [*sequential.parameters(), *model.parameters()]:
        weight.data.mul_(1.5).add_(0.02 * (weight.ndim == 1))
    mean, std = (torch.tensor(model.pretrained_cfg[k])[:, None, None] for k in ("mean", "std"))
    expected = model((images - mean) / std)
    torch.testing.assert_close(sequential(images), expected)
    assert (len(stages), feature_dim) == (stage_count, expected.shape[1])
    assert len(sequential.state_dict()) == len(model.state_dict()) + 2  # The mean and std buffers.


@pytest.mark.parametrize("name", ["resnet18.tv_in1", "hf-hub:timm/resnet18.tv_in1k"])
def test_an_unknown_name_gets_a_suggestion(name):
    with pytest.raises(PolydomainError, match=r"Did you mean resnet18\.tv_in1k"):
        check_timm_name(name)


def test_too_small_image_size_raises_a_clear_error():
    with pytest.raises(PolydomainError, match="cannot take 16 px"):
        build_timm_stages("test_convnext", 16, download=False)


@pytest.mark.parametrize(
    ("name", "image_size"),
    [
        ("vit_small_patch16_dinov3", 32),
        ("eva02_tiny_patch14_224", 28),
        ("swin_tiny_patch4_window7_224", 64),
        ("deit_tiny_distilled_patch16_224", 32),
        ("regnety_002", 32),
    ],
)
def test_other_families_have_layer_style_embeddings_and_a_shared_trunk(name, image_size):
    architecture = Architecture(
        backbone=name,
        image_size=image_size,
        pretrained=True,
        frozen=False,
        branch_point=-2,
        embedding="style",
        traces_stages=True,
    )
    network, reloaded = Network(architecture, 3), Network(architecture, 3)
    assert (len(network.trunk), len(network.general.stages)) == (4, 1)
    assert not network.embeds_pixel_statistics
    trunk_parameters = set(network.trunk.parameters())
    assert trunk_parameters.isdisjoint(network.general.parameters())

    reloaded.load_state_dict(network.state_dict())
    images = torch.rand(2, 3, image_size, image_size)
    with torch.no_grad():
        features, embeddings = network(images)
        torch.testing.assert_close(reloaded(images), (features, embeddings))
        assert network.general(features).shape == (2, 3)
    assert embeddings.shape[1] > 100


def test_single_stage_backbone_emits_a_notice(tmp_path):
    source, events = write_shapes(tmp_path / "source.parquet", ["paper"], 12), []
    model = {"backbone": "xcit_nano_12_p16_224", "pretrained": False, "image_size": 32}
    train(tmp_path / "model", source, None, "pretrain.steps=0", model=model, on_event=events.append)
    assert any("is a single stage" in getattr(event, "text", "") for event in events)


@pytest.mark.parametrize(
    ("image_size", "longer_side", "expected"), [("auto", 128, 140), (192, 500, 196)]
)
def test_image_size_is_a_multiple_of_the_patch_size(image_size, longer_side, expected):
    config = load_config(model={"backbone": "vit_small_patch14_dinov2", "image_size": image_size})
    assert choose_architecture(config, longer_side, gpu=False, adapts=True).image_size == expected
