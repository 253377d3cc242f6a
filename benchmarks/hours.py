"""Training speed of each stage of the paper's recipe from files, beside stock parts behind a DataLoader.

Both use the same precision, memory format, optimizer and micro-batch size. Random weights take as long as trained
ones. The hours are projected for all of CUB-200-2011.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch.nn import functional

import partnet
from benchmarks import stock
from benchmarks.common import print_result, read_splits, sample_evenly
from partnet.config.loading import load_recipe
from partnet.data.samples import Dataset, Sample
from partnet.torch_backend.device import DeviceConfig
from partnet.training import gradient_trainer, loop

CUB_TRAINING_IMAGES = 5994
STAGES = ("image", "partnet", "parts")


def capture_tasks(samples: list[Sample], settings: dict) -> list[tuple]:
    """Return the arguments of `fit` for the image-level model, PartNet and one part-level model."""
    calls = []

    def record_call(*arguments) -> loop.FitResult:
        calls.append(arguments)
        return loop.FitResult([], 0)

    settings = {"pretrained": False, "descent.validation": 0.0, "descent.check_convergence": False} | settings
    settings |= {f"{stage}.rate": 1e-3 for stage in STAGES} | {"parts.crops": 1}
    with patch.object(gradient_trainer, "fit", record_call):
        partnet.train(Dataset(samples), recipe="paper-resnet34", settings=settings)
    return calls[:3]


def time_stage(task: loop.Task, descent, device_config: DeviceConfig, epochs: int) -> float:
    """Return milliseconds per image over `epochs` epochs, after one that decodes the images."""
    end_times = []

    class Finished(Exception):
        pass

    def record_time() -> None:
        task.between_epochs()
        end_times.append(time.perf_counter())
        if len(end_times) > epochs:
            raise Finished

    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, PARTNET_CACHE=cache), suppress(Finished):
        loop.fit(replace(task, between_epochs=record_time), descent, device_config)
    return 1000 * np.diff(end_times).mean() / len(task.split.training)


def iterate_stock_steps(
    stage: str, samples: list[Sample], batch_size: int, device_config: DeviceConfig, compiled: bool
) -> Iterator[torch.Tensor]:
    """Train the stock network, and yield each step's loss without synchronizing."""
    device, paths = device_config.device, [sample.path for sample in samples] * 100
    transform = stock.PART_TRANSFORM if stage == "parts" else stock.IMAGE_TRANSFORM
    files = stock.ImageFiles(paths, [index % stock.CLASS_COUNT for index in range(len(paths))], transform)
    network = stock.StockPartNet() if stage == "partnet" else stock.create_dilated_resnet()
    network.to(device, memory_format=torch.channels_last)
    if compiled:
        backbone = getattr(network, "backbone", network)
        backbone.forward_features = torch.compile(backbone.forward_features)
    optimizer = torch.optim.SGD(network.parameters(), 1e-3, momentum=0.9, weight_decay=1e-4, fused=True)
    for batch in stock.create_loader(files, batch_size, device):
        images, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
        with device_config.autocast():
            output = network((images.contiguous(memory_format=torch.channels_last) - 115.0) / 58)
        if stage == "partnet":
            targets = functional.one_hot(labels, stock.CLASS_COUNT).float()
            loss = functional.binary_cross_entropy(output[0].float().clamp(0, 1), targets)
        else:
            loss = functional.cross_entropy(output.float(), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def time_stock_steps(steps: Iterator[torch.Tensor], step_count: int, batch_size: int) -> float:
    """Return milliseconds per image over `step_count` steps, after half as many that drain the prefetched batches."""
    end_times = []
    for count in (max(1, step_count // 2), step_count):
        list(islice(steps, count))[-1].item()
        end_times.append(time.perf_counter())
    return 1000 * (end_times[1] - end_times[0]) / (step_count * batch_size)


def project_hours(recipe_name: str, milliseconds: list[float]) -> float:
    recipe = load_recipe(recipe_name)
    part_passes = recipe.parts.epochs * recipe.parts.crops * recipe.network.detectors
    return np.dot(milliseconds, [recipe.image.epochs, recipe.partnet.epochs, part_passes]) * CUB_TRAINING_IMAGES / 3.6e6


def print_timings(name: str, milliseconds: list[float]) -> None:
    hours = {recipe: project_hours(recipe, milliseconds) for recipe in ("paper-resnet34", "paper-short")}
    print_result(name, ms_per_image=dict(zip(STAGES, milliseconds, strict=True)), hours=hours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=512, help="a multiple of --batch-size")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=3, help="the number of timed epochs")
    parser.add_argument("--compile", action="store_true", help="apply torch.compile to both backbones")
    options = parser.parse_args()
    samples, batch_size = sample_evenly(read_splits(options.data)[0], options.images), options.batch_size
    settings = {"descent.batch": batch_size, "descent.device_batch": batch_size, "descent.compile": options.compile}
    calls = capture_tasks(samples, settings)
    print_timings("partnet", [time_stage(*call, options.epochs) for call in calls])
    step_count, device_config = options.epochs * options.images // batch_size, calls[0][2]
    stock_steps = (iterate_stock_steps(stage, samples, batch_size, device_config, options.compile) for stage in STAGES)
    print_timings("stock", [time_stock_steps(steps, step_count, batch_size) for steps in stock_steps])


if __name__ == "__main__":
    main()
