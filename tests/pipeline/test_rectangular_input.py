"""`model.image_size=[height, width]`, from the config to the served model."""

import pytest
import timm
import torch
from timm.layers import resample_abs_pos_embed

import polydomain
from polydomain import PolydomainError
from polydomain.config.loading import load_config
from polydomain.config.schema import Augment
from polydomain.driver.auto_config import choose_architecture, resolve_config
from polydomain.models.backbones.timm_stages import build_timm_stages
from polydomain.models.hardware import select_hardware
from polydomain.models.serialization import read_manifest
from polydomain.training.augmentation import augment_images
from tests.quick_jobs import BRIEF_OVERRIDES, INLINE_CPU_OVERRIDES, train
from tests.shapes import write_shapes

TINY_OVERRIDES = ["pretrain.steps=2", "pretrain.batch_size=4", "discovery.min_support=5"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    return [write_shapes(root / f"{name}.parquet", [name], 12) for name in ("paper", "amber")]


@pytest.mark.parametrize(
    ("backbone", "pretrained", "expected_shape"),
    [
        *((name, False, (60, 32)) for name in ("small", "lenet", "vgg-m", "test_convnext")),
        ("test_efficientnet", False, (60, 32)),
        ("test_vit", False, (64, 32)),
        ("siglip2+dinov2", True, (64, 32)),
    ],
)
def test_every_backbone_serves_what_it_trained(
    data, backbone, pretrained, expected_shape, tiny_towers, tmp_path
):
    model = {"backbone": backbone, "pretrained": pretrained, "image_size": [60, 32]}
    overrides = [*TINY_OVERRIDES, {"model": model}, "pretrain.text_prior=false"]
    audit = train(tmp_path / "m", *data, *overrides, f"data.audit={data[1]}").summary["audit"]
    served = polydomain.evaluate(tmp_path / "m", data[1], config=INLINE_CPU_OVERRIDES)
    expected_error = audit["adapted"]["calibration_error"]
    assert served["calibration_error"] == pytest.approx(expected_error, abs=0.01)
    preprocessor = read_manifest(str(tmp_path / "m")).preprocessor
    assert (preprocessor.image_size, preprocessor.resize_mode) == (expected_shape, "letterbox")


def test_tune_and_update_keep_the_rectangle(data, tmp_path):
    (config := tmp_path / "job.yaml").write_text("model: {image_size: [16, 32]}")
    locations = {"source": data[0], "target": data[1]}
    overrides = [*BRIEF_OVERRIDES, *TINY_OVERRIDES, config, "tune.trials=2"]
    polydomain.tune(*overrides, data=locations, output=tmp_path / "old")
    target = write_shapes(tmp_path / "moss.parquet", ["moss"], 12)
    overrides = [*INLINE_CPU_OVERRIDES, "model.image_size=[16, 32]", f"data.target={target}"]
    polydomain.update(tmp_path / "old", *overrides, output=tmp_path / "new")
    assert read_manifest(str(tmp_path / "new")).preprocessor.output_shape == (16, 32, 3)


def test_cogan_refuses_a_rectangle(data, tmp_path):
    with pytest.raises(PolydomainError, match=r"square images, and model.image_size is \[16, 32\]"):
        train(tmp_path / "m", *data, "model.image_size=[16,32]", "adapt.method=cogan")


def test_rounding_to_patches_stays_within_the_size_limit():
    config = load_config(model={"backbone": "dinov2", "image_size": [100, 1600]})
    assert choose_architecture(config, 2000, gpu=False, adapts=True).image_size == (112, 1596)


def test_rotation_keeps_a_disc_round():
    rows, columns = torch.meshgrid(torch.arange(40) - 19.5, torch.arange(120) - 59.5, indexing="ij")
    disc = (1 - rows.hypot(columns) / 15).clamp_min(0).expand(1, 3, -1, -1)
    params = torch.zeros(1, 18)
    params[0, 0] = 0.6
    rotated = augment_images(disc.clone(), params, Augment(recolor=0, line_art=0))
    torch.testing.assert_close(rotated, disc, atol=0.03, rtol=0)


def test_positions_are_resampled_for_a_rectangle_of_the_native_area(monkeypatch):
    native = timm.create_model("test_vit", num_classes=0)  # 10 x 10 patches.
    create_model = timm.create_model

    def load_native_weights(name, pretrained, **options):
        model = create_model(name, **options)
        model.load_state_dict(native.state_dict())
        return model

    monkeypatch.setattr(timm, "create_model", load_native_weights)
    stages, *_ = build_timm_stages("test_vit", (80, 320), download=True)
    expected = resample_abs_pos_embed(native.pos_embed, [5, 20])
    torch.testing.assert_close(stages[0][1].model.pos_embed, expected)


@pytest.mark.parametrize(
    ("image_size", "finetune", "worker_count", "expected"),
    [
        (1024, "full", 1, 128),
        ((64, 96), "full", 1, 128),
        ((448, 448), "full", 1, 32),
        (1600, "full", 1, 2),
        (1600, "full", 4, 16),
        (1600, "frozen", 1, 128),
    ],
)
def test_default_training_batch_shrinks_as_images_grow(
    image_size, finetune, worker_count, expected
):
    config = load_config(
        model={"backbone": "small", "image_size": image_size, "finetune": finetune}
    )
    architecture = choose_architecture(config, 2000, gpu=False, adapts=True)
    resolved = resolve_config(config, architecture, 200, 100, worker_count)
    assert resolved.pretrain.batch_size == resolved.adapt.batch_size == expected


def test_inference_batch_shrinks_as_images_grow():
    sizes = [28, 224, (448, 728), 1600]
    assert list(map(select_hardware("cpu").get_inference_batch_size, sizes)) == [334, 16, 3, 1]
