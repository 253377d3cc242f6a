"""The paper's network on each CNN, and the choice of precision and device."""

import pytest
import torch
from backbone_families import create_timm_model
from helpers import TINY_PAPER

import partnet
from partnet.config.loading import load_recipe
from partnet.models.backbones import create_backbone
from partnet.models.box_ops import ImageBatch
from partnet.models.encoder import NetworkInput
from partnet.torch_backend.device import DeviceConfig, agrees_with_cpu, select_device_config
from partnet.training.pipeline import build_backend


def build_paper_network(recipe, settings, class_count=5):
    device_config = DeviceConfig(torch.device("cpu"), bfloat16=False)
    return build_backend(load_recipe(recipe, settings), class_count, device_config).ensemble


@pytest.mark.parametrize(
    ("backbone", "dilated", "grid_size"),
    [("resnet18", False, 2), ("resnet18", True, 4), ("convnext_atto", True, 4), ("mobilenetv3_small_050", False, 2)],
)
@torch.no_grad()
def test_paper_network_runs_on_each_cnn(backbone, dilated, grid_size):
    settings = {"network.backbone": backbone, "network.dilated": dilated, "network.members": ["partnet", "image"]}
    ensemble = build_paper_network("paper-resnet34", TINY_PAPER | settings)
    images = ImageBatch(torch.randint(256, (2, 3, 96, 96), dtype=torch.uint8), torch.full((2, 2), 96.0))
    assert ensemble.encoder.grid_size == grid_size
    assert ensemble(NetworkInput(images)).probabilities.sum(dim=1).tolist() == pytest.approx([1, 1])


def test_vgg_partnet_has_the_published_parameter_count():
    ensemble = build_paper_network("paper-vgg19", {"pretrained": False, "network.members": ["partnet"]}, 200)
    count = sum(value.numel() for module in (ensemble.encoder, ensemble.streams) for value in module.parameters())
    assert (round(count / 1e6, 2), ensemble.encoder.grid_size) == (58.63, 28)


def test_repvgg_gradients_in_channels_last_match_timm_in_the_default_layout():
    expected, actual = create_timm_model("repvgg").stem, create_backbone("repvgg_a0", False).model.stem.eval()
    actual.load_state_dict(expected.state_dict())
    images = torch.rand(32, 3, 32, 32)
    expected(images).sum().backward()
    actual.to(memory_format=torch.channels_last)(images.contiguous(memory_format=torch.channels_last)).sum().backward()
    torch.testing.assert_close(
        actual.conv_1x1.conv.weight.grad, expected.conv_1x1.conv.weight.grad, rtol=1e-3, atol=0.1
    )


def test_bfloat16_stays_close_to_float32(either_model, discs):
    images = sorted(discs.glob("test/*/00.png"))
    bfloat16_model = partnet.load(either_model.path, precision="bfloat16")
    for actual, expected in zip(bfloat16_model.predict_many(images), either_model.predict_many(images), strict=True):
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=0.1)


@pytest.mark.parametrize(
    ("capability", "has_instructions", "expected"),
    [("AVX512", False, False), ("AVX512", True, True), ("AVX2", True, False)],
)
def test_cpu_uses_bfloat16_only_with_its_instructions(monkeypatch, capability, has_instructions, expected):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_instructions})
    assert select_device_config("cpu").bfloat16 == expected


def test_device_check_accepts_the_cpu_and_rejects_a_device_without_values():
    assert agrees_with_cpu(torch.device("cpu"))
    assert not agrees_with_cpu(torch.device("meta"))
