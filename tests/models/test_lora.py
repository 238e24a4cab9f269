import copy
import subprocess
import sys

import pytest
import torch

import polydomain
from polydomain import PolydomainError
from polydomain.config.loading import load_config
from polydomain.driver.auto_config import choose_architecture
from polydomain.events import Progress
from polydomain.models.folding import copy_for_inference
from polydomain.models.network import Network
from polydomain.models.serialization import load_model
from polydomain.models.stored_state import get_stored_state
from polydomain.models.tensor_files import encode_tensors
from polydomain.training.optimizer import create_optimizer
from tests.quick_jobs import INLINE_CPU_OVERRIDES, are_tensors_equal, load_weights, train
from tests.shapes import write_shapes

MODEL = {"backbone": "siglip2+dinov2", "image_size": 32, "finetune": "lora"}


def build_network(**model):
    architecture = choose_architecture(load_config(model=MODEL | model), 32, gpu=False, adapts=True)
    return Network(architecture, 3, download=architecture.pretrained)


def train_with_lora(root, name="model", *overrides, **options):
    source = write_shapes(root / "source.parquet", ["paper"], 30)
    target = write_shapes(root / "target.parquet", ["amber"], 30)
    overrides = ["discovery.mode=given", "adapt.method=coral", *overrides]
    train(root / name, source, target, *overrides, model=MODEL, **options)
    return root / name


def list_linear_weights(module):
    return [layer.weight for layer in module.modules() if type(layer) is torch.nn.Linear]


def count_weight_copies(network):
    return len(
        {weight.data_ptr() for weight in list_linear_weights(network) if min(weight.shape) > 8}
    )


@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext"])
@torch.no_grad()
def test_a_branch_starts_as_the_base_and_changes_alone(backbone):
    network = build_network(backbone=backbone, pretrained=False)
    features, _ = network(torch.rand(2, 3, 32, 32))
    expected, branch = network.base_stages(features), network.add_branch("0")
    assert torch.equal(branch.stages(features), expected)
    for parameter in branch.parameters():
        parameter.add_(torch.randn_like(parameter))
    assert not torch.equal(branch.stages(features), expected)
    assert torch.equal(network.general.stages(features), expected)


def test_a_branch_adds_under_five_percent_to_the_weights_file():
    network, sizes = build_network(backbone="vit_tiny_patch16_224", pretrained=False), []
    for name in ("0", "1"):
        sizes.append(sum(map(len, encode_tensors(get_stored_state(network)))))
        network.add_branch(name)
    assert sizes[0] < sizes[1] < 1.05 * sizes[0]


def test_copies_of_a_branch_share_base_weights_that_get_no_gradient(tiny_towers):
    network = build_network()
    branch = copy.deepcopy(network.general).requires_grad_(True)
    assert count_weight_copies(torch.nn.ModuleList([network.base_stages, branch.stages])) == (
        count_weight_copies(network.base_stages)
    )
    branch(network(torch.rand(2, 3, 32, 32))[0]).square().sum().backward()
    assert all(parameter.grad is not None for parameter in branch.stages.parameters())
    assert all(parameter.grad is None for parameter in network.base_stages.parameters())


def test_an_inference_copy_converts_one_copy_of_the_base_weights(tiny_towers):
    network = build_network()
    network.add_branch("0")
    converted = copy_for_inference(network, bf16=True)
    assert count_weight_copies(converted) == count_weight_copies(network)
    assert {w.dtype for w in list_linear_weights(converted.get_branch("0").stages)} == {
        torch.bfloat16
    }
    assert {w.dtype for w in list_linear_weights(network)} == {torch.float32}


@pytest.mark.exhaustive
def test_a_network_with_lora_branches_can_be_exported(tiny_towers):
    network = copy_for_inference(build_network(), bf16=False)
    module = torch.nn.Sequential(network.trunk, network.general)
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(
        torch.export.export(module, (images,)).module()(images), module(images)
    )


def test_low_rank_updates_learn_ten_times_as_fast_as_pretrained_layers(tiny_towers):
    network = build_network()
    lora_rate, pretrained_rate = (
        create_optimizer([], list(stages.parameters()), 1, is_pretrained=True).param_groups[1]["lr"]
        for stages in (network.add_branch("0").stages, network.base_stages)
    )
    assert lora_rate == pytest.approx(10 * pretrained_rate)


def test_training_and_updating_change_only_the_branches(tiny_towers, tmp_path):
    directory, initial = train_with_lora(tmp_path), build_network()
    moss = write_shapes(tmp_path / "moss.parquet", ["moss"], 30)
    polydomain.update(
        directory, *INLINE_CPU_OVERRIDES, data={"target": moss}, output=tmp_path / "new"
    )
    base, updated = (load_model(str(path)).network for path in (directory, tmp_path / "new"))
    assert len(updated.branches) == len(base.branches) + 1
    assert are_tensors_equal(updated.base_stages.state_dict(), initial.base_stages.state_dict())
    assert are_tensors_equal(updated.general.state_dict(), base.general.state_dict())
    general, *adapted = (branch.stages.state_dict() for branch in updated.branches.values())
    assert all("lora_" in key and tensor.any() for key, tensor in general.items())
    assert adapted and not any(are_tensors_equal(general, state) for state in adapted)
    assert not list(directory.glob("state/features*"))  # Tokens would reveal the images.
    assert len(polydomain.predict(tmp_path / "new", moss, config=INLINE_CPU_OVERRIDES)) == 30


def test_an_interrupted_job_resumes_to_the_same_weights(tiny_towers, tmp_path):
    def interrupt(event):
        if isinstance(event, Progress) and event.stage == "pretrain" and event.done > 50:
            raise KeyboardInterrupt

    overrides, events = (
        ["pretrain.steps=52", "pretrain.batch_size=4", "runtime.checkpoint_seconds=0"],
        [],
    )
    with pytest.raises(KeyboardInterrupt):
        train_with_lora(tmp_path, "resumed", *overrides, on_event=interrupt)
    resumed = train_with_lora(tmp_path, "resumed", *overrides, on_event=events.append)
    assert next(e.done for e in events if getattr(e, "stage", "") == "pretrain") >= 50
    expected = train_with_lora(tmp_path, "expected", *overrides)
    assert are_tensors_equal(load_weights(resumed), load_weights(expected))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"backbone": "auto"}, "the backbone small has none"),
        ({"backbone": "test_resnet"}, "test_resnet has none after model.branch_point=4"),
        ({"backbone": "test_vit", "branch_point": 5}, "none after model.branch_point=5"),
    ],
)
def test_a_backbone_with_nothing_to_update_is_refused(model, message):
    with pytest.raises(PolydomainError, match=message):
        build_network(pretrained=False, **model)


@pytest.mark.exhaustive
def test_serving_without_lora_does_not_import_transformers(tmp_path):
    source = write_shapes(tmp_path / "source.parquet", ["paper"], 12)
    train(tmp_path / "model", source, model={"backbone": "dinov2", "pretrained": False})
    script = "import sys, polydomain; polydomain.predict(*sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, tmp_path / "model", source]
    modules = subprocess.check_output(command, text=True).split()
    assert "timm" in modules and {"transformers", "peft", "open_clip"}.isdisjoint(modules)
