"""GPU code. Without a GPU, the CPU stands in for it where it can, and the other tests are skipped."""

import numpy as np
import pytest
import torch
from helpers import COLORS, TINY_PAPER, draw_color_blends, draw_disc
from PIL import Image, ImageCms
from torch import nn

import partnet
from partnet.config.loading import load_recipe
from partnet.data.resizing import load_resized_image
from partnet.data.samples import Sample
from partnet.models.roi_pooling import roi_max_pool
from partnet.torch_backend import backend, optimization
from partnet.torch_backend.cudnn import FusedBlock
from partnet.torch_backend.device import DeviceConfig, has_cudnn, select_device_config
from partnet.torch_backend.gpu_decoding import DeviceImage, GpuDecoder, read_jpeg
from partnet.training.pipeline import build_backend

HAS_GPU = has_cudnn(select_device_config().device)
DEVICE = select_device_config(None if HAS_GPU else "cpu").device
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="It needs an NVIDIA GPU with bfloat16")
pytestmark = pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning")


def write_jpeg(path, size=(96, 72), color=COLORS["red"], mode="RGB", **options):
    draw_disc(color, 0, size).convert(mode).save(path, quality=92, **options)
    return path


@pytest.mark.parametrize(
    ("backbone", "fused_count", "step"),
    [("resnet18", 8, 2), ("resnet18d", 8, 1), ("seresnet18", 0, 2), ("vgg11_bn", 0, 1)],
)
@torch.no_grad()
def test_the_cudnn_variant_gives_the_features_of_the_float32_network(monkeypatch, backbone, fused_count, step):
    def add_relu(maps, weight, shortcut, factor, bias, *geometry):
        return (nn.functional.conv2d(maps, weight, bias, *geometry) + factor * shortcut).relu()

    if not HAS_GPU:
        monkeypatch.setattr(optimization, "has_cudnn", lambda _: True)
        monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)
        monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda x, weight, *args: add_relu(x, weight, 0, 0, *args))
    settings = {"network.backbone": backbone, "network.size": 448, "network.dilated": "resnet" in backbone}
    settings |= {"network.detectors": 1, "network.canvas": 448}
    network = build_backend(load_recipe("paper-resnet34", TINY_PAPER | settings), 3, DeviceConfig(DEVICE)).ensemble
    for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm2d)):
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            values.uniform_(0.3, 0.9)
    crops = 255 * torch.rand(1, 3, 64, 64, device=DEVICE)
    features, image_features = network.encoder.backbone(crops), network.image_model.encoder.backbone(crops)
    optimized = optimization.optimize_module(network, DeviceConfig(DEVICE, bfloat16=True))
    for actual, expected in (
        (optimized.encoder.backbone(crops), features),
        (optimized.image_model.encoder.backbone(crops), image_features[..., ::step, ::step]),
    ):
        assert (actual - expected).norm() < 0.04 * expected.norm()
    assert sum(isinstance(module, FusedBlock) for module in optimized.encoder.modules()) == fused_count
    assert torch.equal(network.encoder.backbone(crops), features)


@pytest.mark.parametrize("size", [(96, 72), (400, 150)])
def test_gpu_decoder_gives_the_pixels_of_pillow_in_every_orientation(tmp_path, size):
    samples = []
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        samples.append(Sample(write_jpeg(tmp_path / f"{orientation}.jpg", size, exif=exif)))
    for sample, actual in zip(samples, GpuDecoder(DEVICE, 128).decode(samples), strict=True):
        expected = load_resized_image(sample, 128)
        assert (actual.original_size, actual.size) == (expected.original_size, expected.image.size)
        assert np.abs(np.asarray(actual.image, int) - np.asarray(expected.image)).mean() < 2


def test_read_jpeg_leaves_to_pillow_whatever_nvjpeg_would_decode_differently(tmp_path):
    content = (plain := write_jpeg(tmp_path / "plain.jpg")).read_bytes()
    (tmp_path / "truncated.jpg").write_bytes(content[:-100])
    (tmp_path / "header.jpg").write_bytes(content[:30] + content[-2:])
    lab_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    write_jpeg(tmp_path / "profile.jpg", icc_profile=lab_profile)
    write_jpeg(tmp_path / "progressive.jpg", progressive=True)
    write_jpeg(tmp_path / "cmyk.jpg", mode="CMYK")
    write_jpeg(tmp_path / "gray.jpg", mode="L")
    write_jpeg(tmp_path / "rgb.jpg", keep_rgb=True)
    write_jpeg(tmp_path / "png.jpg", format="PNG")
    assert [path for path in [*tmp_path.iterdir(), tmp_path / "missing.jpg"] if read_jpeg(Sample(path))] == [plain]
    assert read_jpeg(Sample(plain, box=(0, 0, 9, 9))) is None


def test_gpu_decoder_turns_itself_off_if_its_pixels_differ(tmp_path, monkeypatch):
    monkeypatch.setattr(GpuDecoder, "_prepare", lambda _, pixels, __: DeviceImage(pixels.flip(0), (96, 72)))
    decoder = GpuDecoder(DEVICE, 128)
    assert decoder.decode([Sample(write_jpeg(tmp_path / "a.jpg"))]) == [None] and not decoder.is_enabled


def test_predict_many_mixes_device_decoded_images_with_others_in_order(model, tmp_path, monkeypatch):
    paths = [write_jpeg(tmp_path / f"{name}.jpg", color=color) for name, color in COLORS.items()]
    paths[1:1] = [tmp_path / "missing.jpg", write_jpeg(tmp_path / "b.jpg", (200, 90), progressive=True)]
    loaded = partnet.load(model.path, precision="bfloat16")
    monkeypatch.setattr(backend, "has_hardware_decoder", lambda _: True)
    monkeypatch.setattr(backend.TorchBackend, "is_cpu", False)
    results = list(loaded.predict_many(paths, keep_going=True))
    assert loaded.backend._gpu_decoder._is_checked and isinstance(results.pop(1), partnet.Failure)
    for actual in results:
        expected = model.predict(actual.sample)
        assert actual.size == expected.size and actual.probabilities == pytest.approx(expected.probabilities, abs=0.1)
    assert [result.label for result in results] == ["blue", "red", "green", "red"]


@needs_gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("auto", 0.03)])
def test_a_gpu_gives_the_probabilities_of_the_cpu(either_model, precision, tolerance):
    def predict_probabilities(**options):
        predictions = partnet.load(either_model.path, **options).predict_many(draw_color_blends(40))
        return np.stack([prediction.class_probabilities for prediction in predictions])

    actual = predict_probabilities(precision=precision)
    assert np.abs(actual - predict_probabilities(device="cpu", precision="float32")).mean() < tolerance


@needs_gpu
@pytest.mark.parametrize("bins", [1, 3, 7])
def test_roi_max_pool_on_a_gpu_matches_the_cpu_in_values_and_gradients(bins):
    features = torch.randn(2, 28, 28, 5, requires_grad=True)
    boxes = torch.randint(28, (2, 200, 2, 2)).sort(dim=2).values.flatten(2)
    actual, expected = roi_max_pool(features.cuda(), boxes.cuda(), bins).cpu(), roi_max_pool(features, boxes, bins)
    assert torch.equal(actual, expected)
    upstream = torch.randn_like(expected)
    gradients = (torch.autograd.grad(pooled, features, upstream) for pooled in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@needs_gpu
def test_export_leaves_a_model_on_its_gpu(model, tmp_path):
    assert partnet.export_onnx(model, tmp_path / "model.onnx").match_count >= 11
    assert all(value.is_cuda for value in model.backend.modules.state_dict().values())
