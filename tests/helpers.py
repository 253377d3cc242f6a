"""Small images and small recipes that the tests share."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw

from partnet.inference.onnx_session import has_onnx_runtime

needs_onnx_runtime = pytest.mark.skipif(not has_onnx_runtime(), reason="ONNX Runtime is not installed")

COLORS = {"blue": (30, 60, 220), "green": (30, 190, 60), "red": (220, 40, 30)}

# The default recipe and the paper's, on random backbones small enough to train in a second.
TINY = {
    "pretrained": False,
    "precision": "float32",
    "network.backbone": "test_vit",
    "network.depth": 4,
    "network.canvas": 128,
    "network.glance": 64,
    "network.size": 96,
    "network.tokens": 24,
    "network.closer_backbone": "test_vit",
    "network.closer_size": 112,
    "network.closer_tokens": 30,
    "network.cells": 3,
    "solving.steps": 10,
}
TINY_PAPER = {
    "pretrained": False,
    "precision": "float32",
    "network.backbone": "test_resnet",
    "network.canvas": 96,
    "network.size": 64,
    "network.cells": 2,
    "network.boxes": 3,
    "network.hidden": 16,
    "network.detectors": 2,
    "descent.batch": 8,
    "descent.check_convergence": False,
    "image.epochs": 3,
    "partnet.epochs": 2,
    "parts.epochs": 2,
    "parts.best": 4,
    "parts.crops": 1,
}


def draw_disc(color, seed, size=(96, 72)):
    """A disc of one color, somewhere on a gray pattern."""
    generator = np.random.default_rng(seed)
    image = Image.fromarray(generator.integers(90, 170, (6, 8), np.uint8)).resize(size).convert("RGB")
    x, y = generator.uniform(0.3, 0.7, 2) * size
    radius = min(size) * generator.uniform(0.25, 0.35)
    fill = np.clip(np.add(color, generator.integers(-25, 26, 3)), 0, 255)
    ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), fill=tuple(fill.tolist()))
    return image


def draw_color_blends(count):
    """Discs from blue to red, so that some get a high confidence and some a low one."""
    return [draw_disc(color, 2) for color in np.linspace(COLORS["blue"], COLORS["red"], count).astype(int)]


def write_image(path, color=COLORS["red"], seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    draw_disc(color, seed).save(path, **options)
    return path


def write_classes(root, count, seed=0, colors=COLORS):
    for class_index, (name, color) in enumerate(colors.items()):
        for index in range(count):
            write_image(root / name / f"{index:02d}.png", color, [seed, class_index, index])
    return root


def to_set_options(settings):
    return [
        f"--set={key}={str(value).lower() if isinstance(value, bool) else value}" for key, value in settings.items()
    ]


def build_command(*arguments):
    return [sys.executable, "-m", "partnet", *map(str, arguments)]


def run_command(*arguments, **options):
    """Run the command in a subprocess."""
    return subprocess.run(build_command(*arguments), capture_output=True, encoding="utf-8", check=False, **options)


def assert_same_weights(first, second, tolerance=0.0):
    actual, expected = (model.backend.modules.state_dict() for model in (first, second))
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        np.testing.assert_allclose(value.cpu(), expected[name].cpu(), rtol=tolerance, atol=tolerance, err_msg=name)
