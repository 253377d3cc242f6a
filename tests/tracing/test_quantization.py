import numpy as np
import pytest
import timm
import torch
from helpers import TINY_PAPER, needs_onnx_runtime
from torch import nn
from torch.nn import functional

pytest.importorskip("onnx")

from partnet.config.loading import load_recipe
from partnet.models.adapters import create_adapter
from partnet.models.backbones import Backbone
from partnet.models.box_ops import ImageBatch
from partnet.models.encoder import NetworkInput
from partnet.serialization.metadata import BackboneSpec
from partnet.torch_backend import subsampling
from partnet.torch_backend.device import DeviceConfig
from partnet.torch_backend.optimization import compile_function, mark_int8_weights
from partnet.tracing.functions import OnnxFunction
from partnet.tracing.quantization import Int8Weight, quantize_weights
from partnet.training.pipeline import build_backend

pytestmark = needs_onnx_runtime

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def mark_weight(layer, per_token=True):
    layer.weight = Int8Weight(layer.weight.detach(), requires_grad=False)
    layer.weight.per_token = per_token
    return layer


def compute_relative_error(actual, expected):
    """The largest over rows."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def test_quantize_weights_is_more_accurate_than_7_bits():
    weights = torch.randn(64, 384)
    integers, scales = quantize_weights(weights)
    steps = weights.abs().amax(dim=1, keepdim=True) / 63
    seven_bit_error = ((weights / steps).round() * steps - weights).norm()
    assert np.linalg.norm(integers.T * scales[:, None] - weights.numpy()) < 0.8 * seven_bit_error


@pytest.mark.parametrize("width", [64, 67])
def test_int8_linear_does_not_saturate_on_the_largest_inputs(width):
    """With inputs of 255, a pair of weights that sums to over 128 would saturate on a CPU without VNNI."""
    layer = mark_weight(nn.Linear(width, 32))
    layer.weight.copy_(torch.rand(32, width) * torch.tensor([[1], [-1]]).repeat(16, 1))
    inputs = torch.ones(1, 5, width)
    torch.testing.assert_close(OnnxFunction(layer)(inputs), layer(inputs), rtol=0.005, atol=0)


@pytest.mark.parametrize("activation", [nn.Identity(), nn.GELU()])
def test_int8_linear_scales_each_token_on_its_own(activation):
    layer = nn.Sequential(activation, mark_weight(nn.Linear(96, 48)))
    inputs = torch.randn(2, 3, 96) * torch.tensor([1, 30, 1000])[:, None]
    assert 1e-4 < compute_relative_error(OnnxFunction(layer)(inputs), layer(inputs)) < 0.02


def test_int8_linear_gives_the_bias_for_a_zero_token():
    layer = mark_weight(nn.Linear(8, 4))
    torch.testing.assert_close(OnnxFunction(layer)(torch.zeros(1, 2, 8)), layer.bias.expand(1, 2, 4))


@pytest.mark.parametrize("geometry", [{}, {"stride": 2, "padding": 1}, {"dilation": 2, "padding": (2, 1)}])
def test_int8_convolution_approximates_float32(geometry):
    layer, inputs = mark_weight(nn.Conv2d(16, 24, 3, **geometry)), torch.randn(2, 16, 9, 12) + 1
    actual, expected = OnnxFunction(layer)(inputs), layer(inputs)
    assert 1e-4 < compute_relative_error(actual.flatten(1), expected.flatten(1)) < 0.03


def test_int8_transformer_approximates_float32_and_does_not_depend_on_the_batch():
    model = timm.create_model("vit_small_patch14_reg4_dinov2", img_size=56, embed_dim=48, depth=3, num_heads=3)
    for name, parameter in model.named_parameters():
        parameter += 0.5 + torch.rand_like(parameter) if "gamma" in name else 0.1 * torch.randn_like(parameter)
    spec = BackboneSpec(architecture="", arguments={}, mean=(0.5,) * 3, std=(0.5,) * 3)
    adapter, crops = create_adapter(Backbone(model.eval(), spec), [56]), 255 * torch.rand(3, 3, 56, 56)
    expected = adapter(crops).tokens
    run = compile_function(lambda module, crops: module(crops).tokens, adapter, DeviceConfig(CPU, int8=True))
    assert 1e-3 < compute_relative_error(run(crops), expected) < 0.05
    assert torch.equal(run(crops)[2:], run(crops[2:]))
    assert torch.equal(adapter(crops).tokens, expected)


def test_subsampling_keeps_every_second_position_and_region_of_the_float32_network(monkeypatch):
    monkeypatch.setattr(subsampling, "MIN_GRID_SIZE", 4)
    settings = TINY_PAPER | {"network.backbone": "resnet18", "network.detectors": 1, "network.boxes": 28}
    backend = build_backend(load_recipe("paper-resnet34", settings), 3, DeviceConfig(CPU))
    network, crops = backend.ensemble, 255 * torch.rand(1, 3, 64, 64)
    assert subsampling.can_subsample_regions(backend.architecture)
    optimized = mark_int8_weights(network, subsample_regions=True)

    expected = network.image_model.encoder.backbone(crops)
    assert optimized.encoder.backbone(crops).shape == expected.shape
    actual = OnnxFunction(optimized.image_model.encoder.backbone)(crops)
    assert compute_relative_error(actual.flatten(1), expected[..., ::2, ::2].flatten(1)) < 0.05

    features = torch.rand(1, 6, network.encoder.region_feature_dim)
    expected = network.streams.classification(features)[:, [0, 0, 2, 2, 4, 4]]
    assert compute_relative_error(OnnxFunction(optimized.streams.classification)(features), expected) < 0.05

    inputs = NetworkInput(ImageBatch(functional.pad(crops, (0, 32, 0, 32)).byte(), torch.full((1, 2), 64.0)))
    torch.testing.assert_close(
        OnnxFunction(optimized)(inputs).probabilities, network(inputs).probabilities, atol=0.02, rtol=0
    )
