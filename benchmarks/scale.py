"""Time and peak memory of `check`, `train` and `predict` as the images multiply, and on the largest inputs.

The images are synthetic, and the backbone is one block at low resolution. Its features keep the default recipe's
dimension, so the cache and the classifier do their full work.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import print_result
from benchmarks.processes import measure_command

CLASS_COUNT = 20
SHALLOW = {"depth": 1, "canvas": 64, "glance": 28, "size": 70, "tokens": 12}
LARGE_IMAGE_SIZE = 16320, 12240  # 200 megapixels


def write_images(directory: Path, indices: range) -> None:
    tints = np.random.default_rng(0).integers(0, 100, (CLASS_COUNT, 3))
    for index in indices:
        class_directory = directory / str(index % CLASS_COUNT)
        class_directory.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(index).integers(0, 156, (6, 8, 3)) + tints[index % CLASS_COUNT]
        Image.fromarray(pixels.astype(np.uint8)).resize((64, 48)).save(class_directory / f"{index}.jpg")


def write_large_images(directory: Path, count: int) -> None:
    directory.mkdir()
    Image.new("RGB", LARGE_IMAGE_SIZE, "olive").save(directory / "0.png", compress_level=1)
    for index in range(1, count):
        (directory / f"{index}.png").hardlink_to(directory / "0.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--large", type=int, default=32, help="the number of 200-megapixel PNG files to predict")
    options = parser.parse_args()
    settings = [f"--set=network.{key}={value}" for key, value in SHALLOW.items()]
    settings += ["--set=network.closer_backbone=", "--set=precision=float32"]
    with tempfile.TemporaryDirectory() as name:
        directory, written_count = Path(name), 0
        images, model, output = directory / "images", directory / "model", directory / "predictions.csv"
        for count in sorted(options.counts):
            write_images(images, range(written_count, count))
            written_count, os.environ["PARTNET_CACHE"] = count, str(directory / f"cache-{count}")
            print_result(f"check {count}", **measure_command("check", images))
            print_result(f"train {count}", **measure_command("train", images, "-o", model, "--overwrite", *settings))
            print_result(f"predict {count}", **measure_command("predict", model, images, "--float32", "-o", output))
        if options.large:
            write_large_images(directory / "large", options.large)
            figures = measure_command("predict", model, directory / "large", "--float32", "-o", output)
            print_result(f"predict {options.large} of 200 megapixels", **figures)


if __name__ == "__main__":
    main()
