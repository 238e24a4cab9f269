"""The optimized layers match the standard PyTorch layers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from polydomain.models.backbones.registry import build_backbone
from polydomain.models.folding import copy_for_inference, fold_batch_norms
from polydomain.models.layers import MaxPoolRelu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 20, 6, 4), (1, 20, 2, 2), (2, 20, 5, 4)])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_max_pool_relu_matches_pytorch_with_ties_and_negatives(dtype, shape, layout):
    feature_maps = torch.randint(-3, 3, shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    feature_maps = feature_maps.contiguous(memory_format=layout).requires_grad_()
    actual, expected = MaxPoolRelu()(feature_maps), functional.max_pool2d(feature_maps, 2).relu()
    assert torch.equal(actual, expected)
    output_gradient = torch.linspace(-1, 1, actual.numel()).view(actual.shape).to(dtype)
    assert torch.equal(
        *(
            torch.autograd.grad(output, feature_maps, output_gradient)[0]
            for output in (actual, expected)
        )
    )


@pytest.fixture(params=["small", "test_resnet", "test_efficientnet"])
def network(request):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = nn.Sequential(
            *build_backbone(request.param, 32, download=False, trace=True).stages
        ).eval()
        for norm in (layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)):
            for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                values.data.uniform_(0.5, 1)
    return network


IMAGES = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
TOLERANCES = {"rtol": 1e-3, "atol": 1e-3}


def compute_output_and_gradients(network):
    output = network(IMAGES)
    return output, torch.autograd.grad(output[:, ::2].mean(), list(network.parameters()))


@pytest.mark.parametrize("training", [False, True])
def test_folded_norms_give_the_same_output_and_gradients(network, training):
    expected = compute_output_and_gradients(copy.deepcopy(network.train(training)))
    with fold_batch_norms(network):
        torch.testing.assert_close(compute_output_and_gradients(network), expected, **TOLERANCES)
    assert not any("forward" in vars(layer) for layer in network.modules())


def test_inference_copy_matches_and_does_not_modify_the_original(network):
    original_state = copy.deepcopy(network.state_dict())
    torch.testing.assert_close(
        copy_for_inference(network, bf16=False)(IMAGES), network(IMAGES), **TOLERANCES
    )
    with torch.autocast("cpu", torch.bfloat16):
        bf16_output = copy_for_inference(network, bf16=True)(IMAGES).float()
    assert functional.cosine_similarity(bf16_output, network(IMAGES)).min() > 0.99
    torch.testing.assert_close(network.state_dict(), original_state, rtol=0, atol=0)


def test_a_bf16_copy_shares_no_memory_with_its_unchanged_original():
    layers = torch.nn.Sequential(*build_backbone("small", 32, download=False, trace=True).stages)
    addresses = [parameter.data_ptr() for parameter in layers.parameters()]
    inference_copy = copy_for_inference(layers, bf16=True)
    assert [parameter.data_ptr() for parameter in layers.parameters()] == addresses
    assert all(p.dtype == torch.float32 and p.requires_grad for p in layers.parameters())
    assert set(addresses).isdisjoint(p.data_ptr() for p in inference_copy.parameters())
