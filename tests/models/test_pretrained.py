"""Resolving, downloading and loading backbone weights. The hub is a directory that each test builds."""

import json

import huggingface_hub.constants
import pytest
import torch
from backbone_families import create_timm_model, save_timm_model
from safetensors.torch import load_file, save_file

from partnet import PartnetError
from partnet.config.loading import BUILT_IN_RECIPES, load_recipe
from partnet.models import pretrained
from partnet.models.backbones import create_backbone, inspect_backbone

REVISION = "a" * 40


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """An empty hub cache, and a hub that refuses every request."""

    def refuse(*_, **__):
        raise ConnectionError("the proxy refused the connection\nand a long traceback")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(pretrained, "hf_hub_download", refuse)
    return tmp_path / "hub"


def get_snapshot_directory(hub_cache, repository, revision=REVISION):
    root = hub_cache / f"models--{repository.replace('/', '--')}"
    (root / "refs").mkdir(parents=True, exist_ok=True)
    (root / "refs" / "main").write_text(REVISION)
    return root / "snapshots" / revision


def assert_same_output(actual_model, expected_model):
    images = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(actual_model.eval()(images), expected_model(images))


@pytest.mark.parametrize(
    ("name", "repository"), [("test_resnet.r160_in1k", "timm/test_resnet.r160_in1k"), ("hf-hub:lab/net", "lab/net")]
)
def test_cached_weights_load_without_a_request(hub_cache, name, repository):
    expected = save_timm_model(get_snapshot_directory(hub_cache, repository), "resnet")
    assert_same_output(create_backbone(name, True, num_classes=0).model, expected)


def test_pinned_revision_is_used_instead_of_main(hub_cache, monkeypatch):
    repository = "timm/test_resnet.r160_in1k"
    monkeypatch.setitem(pretrained.PINNED_REVISIONS, repository, "b" * 40)
    save_timm_model(get_snapshot_directory(hub_cache, repository), "convnext")
    expected = save_timm_model(get_snapshot_directory(hub_cache, repository, "b" * 40), "resnet")
    assert_same_output(create_backbone("test_resnet.r160_in1k", True, num_classes=0).model, expected)


@pytest.mark.parametrize("name", sorted(BUILT_IN_RECIPES.keys() - {"paper-vgg19"}))
def test_built_in_backbones_are_pinned(name):
    network = load_recipe(name).network
    assert {f"timm/{backbone}" for backbone in (network.backbone, network.closer_backbone) if backbone} <= set(
        pretrained.PINNED_REVISIONS
    )


def test_open_clip_repository_loads_as_a_timm_vit(hub_cache):
    expected = create_timm_model("clip")
    renames = [("patch_embed.proj", "conv1"), ("norm_pre", "ln_pre"), ("norm.", "ln_post."), ("norm", "ln_")]
    renames += [("blocks", "transformer.resblocks"), ("qkv.", "in_proj_"), ("attn.proj", "attn.out_proj")]
    renames += [
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
        ("cls_token", "class_embedding"),
        ("pos_embed", "positional_embedding"),
    ]
    weights = {"visual.proj": torch.zeros(32, 8), "text_projection": torch.zeros(8, 8)}
    for key, value in expected.state_dict().items():
        for old, new in renames:
            key = key.replace(old, new)
        weights[f"visual.{key}"] = value.squeeze() if "embedding" in key else value
    directory = get_snapshot_directory(hub_cache, "lab/clip")
    directory.mkdir(parents=True)
    torch.save(weights, directory / "open_clip_pytorch_model.bin")
    vision = {"image_size": 64, "layers": 4, "width": 32, "head_width": 16, "patch_size": 16}
    config = {"model_cfg": {"embed_dim": 8, "vision_cfg": vision}, "preprocess_cfg": {"mean": [0.1, 0.2, 0.3]}}
    (directory / "open_clip_config.json").write_text(json.dumps(config))

    backbone = create_backbone("hf-hub:lab/clip", True, num_classes=0)

    assert_same_output(backbone.model, expected)
    assert backbone.spec.mean == (0.1, 0.2, 0.3)


@pytest.mark.parametrize("renamed_prefix", ["", "layer4"])
def test_weights_with_mismatched_keys_are_rejected(tmp_path, renamed_prefix):
    save_timm_model(tmp_path / "weights", "resnet")
    path = tmp_path / "weights" / "model.safetensors"
    weights = {f"net.{key}" if key.startswith(renamed_prefix) else key: value for key, value in load_file(path).items()}
    save_file(weights, tmp_path / "renamed")
    (tmp_path / "renamed").replace(path)
    with pytest.raises(PartnetError, match=f"do not match the architecture.*{renamed_prefix or 'conv1'}"):
        create_backbone(f"local-dir:{tmp_path / 'weights'}", True, num_classes=0)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("test_resnet", {}, "ConnectionError: the proxy refused the connection\\). Check the connection"),
        ("resnet18.a1_in2k", {}, "no weight tag 'a1_in2k'. Its tags are: a1_in1k"),
        ("resnett18", {}, "Did you mean resnet18"),
        ("lab/net", {}, "hf-hub:lab/net"),
        ("local-dir:missing", {}, "missing is not a directory"),
        ("test_vit", {"output_stride": 16}, "does not support dilation"),
        ("mixer_s16_224", {"input_size": 112}, "accepts only 224 px"),
    ],
)
def test_error_names_the_cause(name, arguments, message):
    with pytest.raises(PartnetError, match=message):
        create_backbone(name, True, **arguments)


def test_unrelated_type_error_is_not_blamed_on_dilation():
    with pytest.raises(PartnetError, match=r"TypeError.*unknown_argument"):
        create_backbone("test_resnet", False, unknown_argument=1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vit_small_patch14_reg4_dinov2", (14, True, False, None)),
        ("vit_base_patch16_siglip_224", (16, False, False, None)),
        ("resnet18", (32, False, True, None)),
        ("swin_tiny_patch4_window7_224", (32, False, False, None)),
        ("mixer_s16_224", (16, False, False, 224)),
    ],
)
def test_inspect_backbone_reports_stride_attention_dilation_and_size(name, expected):
    assert inspect_backbone(name) == expected
