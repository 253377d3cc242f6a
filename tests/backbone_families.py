"""A small timm model of each backbone family, with random weights."""

import json
from typing import NamedTuple

import timm
import torch
from safetensors.torch import save_file


class Family(NamedTuple):
    architecture: str
    arguments: dict
    prunes_tokens: bool


SMALL_VIT = {"img_size": 64, "patch_size": 16, "embed_dim": 32, "depth": 4, "num_heads": 2}
SMALL_SWIN = {"img_size": 64, "embed_dim": 8, "depths": [1, 1, 1, 1], "num_heads": [1, 1, 1, 1], "window_size": 2}
FAMILIES = {
    "dinov2": Family("vit_small_patch14_reg4_dinov2", SMALL_VIT, True),
    "clip": Family("vit_base_patch16_clip_224", SMALL_VIT, True),
    "siglip": Family("vit_base_patch16_siglip_224", SMALL_VIT, True),
    "average_pooled_vit": Family("vit_base_patch16_224", SMALL_VIT | {"global_pool": "avg"}, True),
    "distilled_deit": Family("deit_tiny_distilled_patch16_224", SMALL_VIT, True),
    "dinov3": Family("vit_small_patch16_dinov3", SMALL_VIT, True),
    "eva02": Family("eva02_base_patch14_224", SMALL_VIT, True),
    "perception_encoder": Family("vit_pe_core_tiny_patch16_384", SMALL_VIT, True),
    "hybrid_vit": Family("vit_tiny_r_s16_p8_224", {"img_size": 64, "depth": 2}, False),
    "beit": Family("beit_base_patch16_224", SMALL_VIT, False),
    "swin": Family("swin_tiny_patch4_window7_224", SMALL_SWIN, False),
    "resnet": Family("test_resnet", {}, False),
    "convnext": Family("test_convnext", {}, False),
    "mobilenet": Family("mobilenetv3_small_050", {}, False),
    "repvgg": Family("repvgg_a0", {}, False),
}


def create_timm_model(name):
    """Noise is added to every parameter, so that norms, biases and layer scales are not identities."""
    architecture, arguments, _ = FAMILIES[name]
    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=0, **arguments).eval()
    with torch.no_grad():
        for value in model.parameters():
            value.add_(torch.randn_like(value), alpha=0.1 if value.ndim < 4 else 0.001)
    return model


def save_timm_model(directory, name):
    """Write the model in timm's `local-dir:` layout, and return it."""
    model, (architecture, arguments, _) = create_timm_model(name), FAMILIES[name]
    directory.mkdir(parents=True)
    save_file({key: value.contiguous() for key, value in model.state_dict().items()}, directory / "model.safetensors")
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": model.pretrained_cfg}
    (directory / "config.json").write_text(json.dumps(config))
    return model
