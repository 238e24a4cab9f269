"""Run on a machine with a GPU; skipped elsewhere."""

import numpy as np
import pytest
import torch

import polydomain
from polydomain.methods.registry import METHODS, resolve_method
from polydomain.models.hardware import select_hardware
from polydomain.training.checkpoint import CheckpointManager
from polydomain.training.step_executors import CudaGraphExecutor
from polydomain.training.trainer import fit
from tests.problems import (
    copy_state,
    make_adaptation_task,
    make_network,
    make_problem,
    make_supervised_task,
    make_worker,
)
from tests.quick_jobs import (
    INLINE_CPU_OVERRIDES,
    are_tensors_equal,
    get_majority_domain,
    load_weights,
    train,
    train_on_shapes,
)
from tests.shapes import write_shapes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU_OVERRIDES = ["runtime.device=gpu", "runtime.precision=auto"]


def compute_final_losses(name, hardware):
    events = []
    worker = make_worker(hardware, emit=events.append)
    fit(make_adaptation_task(name, make_problem(worker, steps=6)), worker)
    return {key: value for key, value in events[-1].metrics.items() if key.endswith("_loss")}


@pytest.mark.parametrize("name", METHODS)
def test_method_losses_match_between_gpu_and_cpu(name):
    expected = compute_final_losses(name, select_hardware("cpu", "fp32"))
    assert compute_final_losses(name, select_hardware("gpu", "fp32")) == pytest.approx(
        expected, 0.05, 0.01
    )
    assert compute_final_losses(name, select_hardware("gpu", "bf16")) == pytest.approx(
        expected, 0.3, 0.05
    )


def train_weights(name, **options):
    worker = make_worker(select_hardware("gpu", "fp32"), **options)
    if name == "supervised":
        branch_masks = {"general": torch.ones(24, dtype=torch.bool)}
        task = make_supervised_task(worker, make_network(worker), branch_masks, steps=55)
    else:
        task = make_adaptation_task(name, make_problem(worker, steps=55))
    assert task.replayable
    fit(task, worker)
    return copy_state(task)


@pytest.fixture
def deterministic_cudnn():
    """cuDNN's reduction order is otherwise nondeterministic, and Adam amplifies the difference."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.mark.parametrize(
    "name", ["supervised", *(m for m in METHODS if resolve_method(m).replayable)]
)
def test_cuda_graph_weights_match_eager_weights(name, deterministic_cudnn, monkeypatch):
    replayed = train_weights(name)
    monkeypatch.setattr(CudaGraphExecutor, "_replay", CudaGraphExecutor._warm_up)
    torch.testing.assert_close(replayed, train_weights(name), atol=2e-4, rtol=0.01)


def test_cuda_graph_training_resumes_from_a_checkpoint(deterministic_cudnn, tmp_path):
    checkpoint_options = {"checkpoints": CheckpointManager(str(tmp_path)), "checkpoint_seconds": 0}
    expected, events = train_weights("adda", **checkpoint_options), []
    resumed = train_weights("adda", emit=events.append, **checkpoint_options)
    assert events[0].done == 50
    torch.testing.assert_close(resumed, expected, atol=2e-4, rtol=0.01)


@pytest.mark.parametrize("finetune", ["frozen", "full"])
def test_a_model_trains_and_updates_on_a_gpu_and_predicts_on_a_cpu(finetune, tmp_path):
    overrides = [f"model.finetune={finetune}", "adapt.checks=true", "adapt.steps=100"]
    audit = f"data.audit={write_shapes(tmp_path / 'audit.parquet', ['amber'], 30, seed=1)}"
    base = train_on_shapes(tmp_path, *GPU_OVERRIDES, *overrides, audit)
    assert base.summary["holdout"]["accuracy"] > 0.8
    cpu_labels, gpu_labels = (
        polydomain.predict(base.directory, base.target, config=overrides)["label"].to_numpy()
        for overrides in (INLINE_CPU_OVERRIDES, GPU_OVERRIDES)
    )
    assert np.mean(cpu_labels == gpu_labels) > 0.9

    moss, updated_directory = write_shapes(tmp_path / "moss.parquet", ["moss"]), tmp_path / "new"
    polydomain.update(
        base.directory,
        *INLINE_CPU_OVERRIDES,
        *GPU_OVERRIDES,
        data={"target": moss},
        output=updated_directory,
    )
    assert get_majority_domain(polydomain.predict(updated_directory, moss)) != "general"
    assert are_tensors_equal(
        *(load_weights(m, "network.branches.general.") for m in (base.directory, updated_directory))
    )


def test_lora_branches_train_on_a_gpu_and_share_their_base_weights(tiny_towers, tmp_path):
    source = write_shapes(tmp_path / "source.parquet", ["paper"], 30)
    target = write_shapes(tmp_path / "target.parquet", ["amber"], 30)
    model = {"backbone": "siglip2+dinov2", "image_size": 32, "finetune": "lora"}
    overrides = ["discovery.mode=given", "pretrain.steps=55", "adapt.steps=55"]
    train(tmp_path / "model", source, target, *GPU_OVERRIDES, *overrides, model=model)
    updates = load_weights(tmp_path / "model", "network.branches.general.stages.")
    assert all("lora_" in key and tensor.any() for key, tensor in updates.items())
    cpu_confidence, gpu_confidence = (
        polydomain.predict(tmp_path / "model", target, config=config)["confidence"].to_numpy()
        for config in (INLINE_CPU_OVERRIDES, [*GPU_OVERRIDES, "runtime.precision=fp32"])
    )
    assert gpu_confidence == pytest.approx(cpu_confidence, abs=0.02)


@pytest.mark.parametrize("backbone", ["lenet", "vgg-m", "test_resnet", "test_convnext", "test_vit"])
@pytest.mark.parametrize("budget", [2, 1e-9])
def test_labelled_and_unlabelled_domains_train_on_any_backbone(backbone, budget, tmp_path):
    source = write_shapes(tmp_path / "source.parquet", ["paper", "steel"], 30)
    target = write_shapes(tmp_path / "target.parquet", ["amber"], 30)
    model = {"backbone": backbone, "pretrained": False, "image_size": 32, "branch_point": 1}
    overrides = ["discovery.mode=given", f"runtime.memory_budget_gb={budget}"]
    result = train(tmp_path / "model", source, target, *GPU_OVERRIDES, *overrides, model=model)
    assert [domain["branch"] for domain in result.summary["domains"]] == ["0", "1", "2"]
    assert polydomain.evaluate(tmp_path / "model", target, config=GPU_OVERRIDES)["images"] == 30


def test_linear_head_adapts_on_a_gpu_as_on_a_cpu(tiny_towers, tmp_path):
    source = write_shapes(tmp_path / "source.parquet", ["paper"])
    target = write_shapes(tmp_path / "target.parquet", ["amber"])
    overrides = ["model.backbone=siglip2+dinov2", "model.image_size=32", "adapt.checks=true"]
    overrides += ["pretrain.steps=55", "adapt.steps=55"]
    labels = []
    for device in ("cpu", "gpu"):
        train(tmp_path / device, source, target, *overrides, f"runtime.device={device}")
        config = [f"runtime.device={device}", "runtime.precision=fp32"]
        labels.append(polydomain.predict(tmp_path / device, target, config=config)["label"])
    assert np.mean(labels[0].to_numpy() == labels[1].to_numpy()) > 0.95
