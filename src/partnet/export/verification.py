"""Compares an exported graph, run as docs/export.md shows, with the model that it came from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
from PIL import Image

from partnet.data.images import decode_image
from partnet.data.sources import PathArgument, Reading, read_inputs
from partnet.errors import PartnetError
from partnet.inference.model import Model
from partnet.inference.onnx_session import INPUT_NAME, create_session

SYNTHETIC_SIZES = ((384, 288), (97, 201), (300, 300), (500, 120), (1300, 900), (700, 1100))
SYNTHETIC_IMAGE_COUNT = 12
MAX_ATTEMPTS = 4
PROBABILITY_TOLERANCE = 0.01
BOX_TOLERANCE = 0.005  # Of the image's longer side.


@dataclass(frozen=True)
class LabelAgreement:
    match_count: int
    image_count: int
    max_probability_difference: float
    is_synthetic: bool

    def __str__(self) -> str:
        return (
            f"The file and the model gave the same label for {self.match_count:,} of {self.image_count:,} "
            f"{'synthetic ' * self.is_synthetic}images, and no probability differed by more than "
            f"{self.max_probability_difference:.3f}."
        )


def check_float32_export(model: Model, content: bytes) -> None:
    """Every size must match, within `MAX_ATTEMPTS` images, since rounding can tip a near tie between two tokens."""
    session, generator = create_session(content), np.random.default_rng(0)
    for width, height in SYNTHETIC_SIZES:
        images = (_create_synthetic_image((width, height), generator) for _ in range(MAX_ATTEMPTS))
        if not any(_is_same_prediction(model, session, pixels) for pixels in images):
            raise PartnetError(
                f"The exported graph differs from the model on images of {width}x{height} pixels, so it was not saved. "
                "Upgrade torch, onnx and onnxruntime, and try again."
            )


def measure_label_agreement(model: Model, content: bytes, images: Sequence[PathArgument]) -> LabelAgreement:
    session, matches, differences = create_session(content), [], []
    for pixels in _load_images(images):
        expected = model.predict(pixels).class_probabilities
        actual, _, _ = session.run(None, {INPUT_NAME: pixels})
        matches.append(bool(actual.argmax() == expected.argmax()))
        differences.append(float(np.abs(actual - expected).max()))
    return LabelAgreement(sum(matches), len(matches), max(differences, default=0), is_synthetic=not images)


def _load_images(images: Sequence[PathArgument]) -> Iterator[np.ndarray]:
    if images:
        return (np.asarray(decode_image(sample.source).image) for sample in read_inputs(images, Reading()))
    generator = np.random.default_rng(1)
    return (_create_synthetic_image(size, generator) for size in islice(cycle(SYNTHETIC_SIZES), SYNTHETIC_IMAGE_COUNT))


def _create_synthetic_image(size: tuple[int, int], generator: np.random.Generator) -> np.ndarray:
    """Color patches with texture everywhere. The tokens of a flat region would tie."""
    coarse, fine = (Image.fromarray(generator.integers(0, 256, (side, side, 3), np.uint8)) for side in (4, 32))
    return np.asarray(Image.blend(coarse.resize(size), fine.resize(size), 0.3))


def _is_same_prediction(model: Model, session: Any, pixels: np.ndarray) -> bool:
    expected = model.predict(pixels)
    probabilities, boxes, unfamiliar = session.run(None, {INPUT_NAME: pixels})
    if len(boxes) != len(expected.parts):
        return False
    box_differences = np.abs(boxes - np.reshape([part.box for part in expected.parts], (-1, 4)))
    return bool(
        np.abs(probabilities - expected.class_probabilities).max() <= PROBABILITY_TOLERANCE
        and (box_differences <= 1 + BOX_TOLERANCE * max(expected.size)).all()
        and unfamiliar == bool(expected.unfamiliar)
    )
