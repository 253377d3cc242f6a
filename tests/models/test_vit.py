import pytest
import timm
import torch
from torch.nn import functional

from partnet.models.box_ops import ImageBatch, get_full_box
from partnet.models.localization import select_crop_and_tokens
from partnet.models.normalization import Normalize
from partnet.models.vit import ViTBackbone


@pytest.fixture(params=["vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2"])
def pair(request):
    """A timm ViT, without or with registers, and a `ViTBackbone` with the same weights."""
    torch.manual_seed(0)
    timm_model = timm.create_model(
        request.param, img_size=56, embed_dim=24, depth=5, num_heads=3, init_values=1.0
    ).eval()
    for parameter in timm_model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return timm_model, ViTBackbone(timm_model, Normalize((0, 0, 0), (1, 1, 1)), [4], depth=0)


def run_backbone(backbone, pixels, token_indices=None, **options):
    image_sizes = torch.full((len(pixels), 2), 56.0)
    return backbone(ImageBatch(pixels, image_sizes), get_full_box(image_sizes), 4, token_indices, **options)


def test_global_features_do_not_need_the_last_patch_tokens(pair):
    backbone, pixels = pair[1], 255 * torch.rand(2, 3, 56, 56)
    features = (
        backbone.extract_global_features(run_backbone(backbone, pixels, return_patch_tokens=returns_tokens))
        for returns_tokens in (True, False)
    )
    torch.testing.assert_close(*features, atol=1e-4, rtol=0)


def test_readout_of_the_whole_grid_equals_the_class_token(pair):
    timm_model, backbone = pair
    pixels = torch.rand(2, 3, 56, 56)
    output = run_backbone(backbone, 255 * pixels)
    features = backbone.extract_region_features(output, torch.ones(2, 3, 16, dtype=torch.bool))
    expected = functional.normalize(timm_model(pixels)) * 24**0.5
    torch.testing.assert_close(features[..., :24], expected[:, None].expand(-1, 3, -1), atol=1e-4, rtol=0)
    torch.testing.assert_close(features[:, 0], backbone.extract_global_features(output), atol=1e-4, rtol=0)
    torch.testing.assert_close(output.patch_tokens, timm_model.forward_features(pixels)[:, -16:], atol=1e-4, rtol=0)


def test_readout_depends_only_on_the_tokens_of_its_region(pair):
    output = run_backbone(pair[1], 255 * torch.rand(1, 3, 56, 56))
    region_mask = torch.stack([torch.arange(16) < 8, torch.arange(16) >= 8])[None]
    perturbed = output._replace(
        values=[torch.cat([value[:, :, :-1], value[:, :, -1:] + 9], 2) for value in output.values]
    )
    before, after = (
        pair[1].extract_region_features(output, region_mask)[0],
        pair[1].extract_region_features(perturbed, region_mask)[0],
    )
    assert torch.equal(before[0], after[0])
    assert not torch.allclose(before[1], after[1], atol=1e-2)


def test_pruned_patch_has_no_effect(pair):
    pixels, token_indices = 255 * torch.rand(1, 3, 56, 56), torch.arange(4, 16)[None]
    masked = pixels.clone()
    masked[:, :, :13] = 0
    assert torch.equal(*(run_backbone(pair[1], inputs, token_indices).patch_tokens for inputs in (pixels, masked)))


@pytest.mark.parametrize("flip", [False, True])
def test_localization_crops_a_subject_at_the_edge_of_a_wide_image(flip):
    saliency = torch.zeros(1, 8, 8)
    saliency[0, 3:5, 7] = 0.5
    crop_boxes, token_indices = select_crop_and_tokens(saliency, torch.tensor([[0.0, 0, 800, 200]]), 6, 10, flip)
    left, top, right, bottom = crop_boxes[0].tolist()
    assert (left > right) == flip
    assert 650 < min(left, right) <= 700 and max(left, right) == 800 and 50 < top <= 75 and 125 <= bottom < 150
    right_fraction = (token_indices % 6 >= 3).float().mean()
    assert right_fraction < 0.5 if flip else right_fraction > 0.5
