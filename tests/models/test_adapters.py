"""The adapter contract, checked against timm's own forward pass on a small random model of each family."""

import pytest
import timm
import torch
from backbone_families import FAMILIES, create_timm_model

from partnet import PartnetError
from partnet.models.adapters import create_adapter
from partnet.models.backbones import Backbone, BackboneSpec

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)
PRUNING_FAMILIES = [name for name, family in FAMILIES.items() if family.prunes_tokens]


def wrap_model(model, name, input_sizes=(64,)):
    family = FAMILIES[name]
    spec = BackboneSpec(architecture=family.architecture, arguments=family.arguments, mean=MEAN, std=STD)
    return create_adapter(Backbone(model, spec), input_sizes, intermediate_depths=(0.5,))


def create_crops(size=64):
    crops = 255 * torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    return crops, (crops / 255 - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


def compute_expected_tokens(model, images):
    output = model.forward_features(images)
    if output.ndim == 3:
        tokens = output[:, model.num_prefix_tokens :]
        return model.fc_norm(tokens) if isinstance(model.norm, torch.nn.Identity) else tokens
    return output.flatten(1, 2) if getattr(model, "output_fmt", "") == "NHWC" else output.flatten(2).transpose(1, 2)


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_adapter_matches_timm_forward_pass(name):
    model = create_timm_model(name)
    crops, images = create_crops()
    expected_tokens, expected_global = compute_expected_tokens(model, images), model(images)
    adapter = wrap_model(model, name)

    actual = adapter(crops)

    assert (adapter.prunes_tokens, adapter.get_input_size(64)) == (FAMILIES[name].prunes_tokens, 64)
    assert actual.tokens.shape == (2, adapter.get_grid_size(64) ** 2, adapter.embed_dim)
    torch.testing.assert_close(actual.tokens, expected_tokens, atol=1e-4, rtol=1e-4)
    if expected_global.shape[1] != adapter.embed_dim:
        expected_global = expected_tokens.mean(dim=1)
    torch.testing.assert_close(actual.global_feature, expected_global, atol=1e-4, rtol=1e-4)
    assert [tokens.shape[1:] for tokens in actual.intermediate_tokens] == [
        (actual.tokens.shape[1], dim) for dim in adapter.intermediate_dims
    ]


@pytest.mark.parametrize("name", PRUNING_FAMILIES)
@torch.no_grad()
def test_adapter_matches_timm_at_another_input_size(name):
    model = create_timm_model(name)
    adapter = wrap_model(model, name, input_sizes=(64, 96))
    crops, images = create_crops(96)
    model.set_input_size(img_size=96)
    torch.testing.assert_close(adapter(crops).tokens, compute_expected_tokens(model, images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["dinov2", "dinov3", "eva02", "perception_encoder"])
@torch.no_grad()
def test_pruned_tokens_and_attention_match_timm_with_an_attention_mask(name):
    model = create_timm_model(name)
    crops, images = create_crops()
    indices, prefix_count = torch.tensor([[0, 3, 5, 10, 15], [1, 2, 7, 8, 12]]), model.num_prefix_tokens
    actual = wrap_model(model, name)(crops, indices)

    mask = torch.full((2, 1, 1, prefix_count + 16), -torch.inf)
    mask[..., :prefix_count] = 0
    mask[:, 0, 0].scatter_(1, indices + prefix_count, 0.0)
    attention_maps, last_attention = [], model.blocks[-1].attn
    last_attention.fused_attn = False
    last_attention.attn_drop.register_forward_hook(lambda module, inputs, output: attention_maps.append(output))
    tokens = model.forward_features(images, attn_mask=mask)[:, prefix_count:]
    tokens = model.fc_norm(tokens) if isinstance(model.norm, torch.nn.Identity) else tokens
    attention = attention_maps[0][:, :, 0, prefix_count:].sum(dim=1).gather(1, indices)

    torch.testing.assert_close(actual.tokens, tokens.take_along_dim(indices[..., None], dim=1), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(actual.attention, attention / attention.sum(dim=1, keepdim=True), atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_feature_map_adapter_gathers_the_requested_locations():
    model = create_timm_model("resnet")
    crops, images = create_crops()
    actual = wrap_model(model, "resnet")(crops, torch.tensor([[2], [1]])).tokens
    feature_map = model.forward_features(images)
    torch.testing.assert_close(actual[:, 0], torch.stack([feature_map[0, :, 1, 0], feature_map[1, :, 0, 1]]))


@pytest.mark.parametrize("name", ["dinov2", "siglip", "dinov3", "swin", "convnext"])
def test_gradients_reach_every_layer(name):
    adapter = wrap_model(create_timm_model(name), name).train()
    features = adapter(create_crops()[0])
    (features.tokens[..., 0].sum() + features.global_feature[:, 0].sum()).backward()

    layers = adapter.get_layer_parameters()
    assert {id(value) for layer in layers for value in layer} == {
        id(value) for value in adapter.parameters() if value.requires_grad
    }
    assert all(value.grad is not None for layer in layers for value in layer)


def test_a_model_without_a_feature_map_is_rejected():
    model = timm.create_model("pit_ti_224", num_classes=0, depth=(1, 1, 1))
    spec = BackboneSpec(architecture="pit_ti_224", arguments={}, mean=MEAN, std=STD)
    with pytest.raises(PartnetError, match="'pit_ti_224' gives no usable feature map"):
        create_adapter(Backbone(model, spec), [224])
