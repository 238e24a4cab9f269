import pytest
import timm
from safetensors.torch import save

import polydomain
from polydomain import PolydomainError
from polydomain.cli.commands import app
from tests.data.fake_servers import serve_model_files
from tests.quick_jobs import train
from tests.shapes import write_shapes
from tests.tiny_towers import DINO, SIGLIP, create_files

SIGLIP_REPOSITORY, DINO_REPOSITORY = SIGLIP.weights.repository, DINO.weights.repository
RESNET_REPOSITORY = "timm/test_resnet.r160_in1k"


@pytest.fixture
def requested_paths(tiny_towers, tmp_path, monkeypatch):
    """Start a hub, with an empty cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    files = {(file.repository, file.name): content for file, content in create_files().items()}
    resnet_weights = save(timm.create_model("test_resnet").state_dict())
    files[RESNET_REPOSITORY, "model.safetensors"] = resnet_weights
    with serve_model_files(files, monkeypatch) as paths:
        yield paths


def test_a_job_makes_no_request_after_the_download(requested_paths, tmp_path, capsys):
    app(["download"], standalone_mode=False)
    assert capsys.readouterr().out == f"Cached: {SIGLIP_REPOSITORY}\nCached: {DINO_REPOSITORY}\n"
    assert all(file.get_cached_path().read_bytes() == data for file, data in create_files().items())
    requested_paths.clear()
    source = write_shapes(tmp_path / "source.parquet", ["paper"], 12)
    train(
        tmp_path / "model",
        source,
        None,
        "model.backbone=siglip2+dinov2",
        data={"cache": tmp_path / "cache"},
    )
    assert not requested_paths


def test_searched_backbones_are_downloaded(requested_paths, tmp_path, monkeypatch):
    search = {"model.backbone": {"choices": ["small", "test_resnet"]}}
    repositories = polydomain.download("model.backbone=dinov2", tune={"search": search})
    assert repositories == [DINO_REPOSITORY, RESNET_REPOSITORY]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    source = write_shapes(tmp_path / "source.parquet", ["paper"], 12)
    result = train(tmp_path / "model", source, None, "model.backbone=test_resnet")
    assert len(result.summary["classes"]) == 3


@pytest.mark.parametrize(
    "override", ["model.backbone=lenet", "model.pretrained=false", "data.source={source}"]
)
def test_random_weights_need_no_download(requested_paths, tmp_path, override):
    source = write_shapes(tmp_path / "source.parquet", ["paper"], 3)
    assert polydomain.download(override.format(source=source)) == []
    assert not requested_paths


def test_a_job_with_class_names_alone_needs_the_text_encoder(requested_paths):
    overrides = ["data.class_descriptions=[ring, bar]", "model.image_size=32"]
    assert polydomain.download(*overrides) == [SIGLIP_REPOSITORY, DINO_REPOSITORY]


@pytest.mark.parametrize(
    ("backbone", "repository"), [("siglip2", SIGLIP_REPOSITORY), ("test_resnet", RESNET_REPOSITORY)]
)
def test_a_failure_names_the_repository_and_the_cause(tmp_path, monkeypatch, backbone, repository):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with (
        serve_model_files({}, monkeypatch),
        pytest.raises(PolydomainError, match=f"{repository} .*404"),
    ):
        polydomain.download(model={"backbone": backbone})
