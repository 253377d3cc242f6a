"""Prediction speed of paper-resnet34 beside the same network from stock parts.

With random weights, every member runs and there is no float32 fallback. The trained models predict from files.
"""

import argparse
import copy
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

import partnet
from benchmarks.common import get_labels, print_result, read_splits
from benchmarks.stock import CLASS_COUNT, HIDDEN_DIM, INPUT_SIZE, StockFull, StockPartNet
from benchmarks.timing import IS_CPU, ROUND_COUNT, get_min_ms, repeat_for_gpu, time_interleaved
from partnet.config.loading import load_recipe
from partnet.data.resizing import load_resized_image
from partnet.data.samples import Sample
from partnet.evaluation.metrics import compute_percentage
from partnet.inference.workers import map_in_workers
from partnet.torch_backend.device import select_device_config
from partnet.training.pipeline import build_backend

STOCK_BATCH_SIZES = (1, 2, 4, 8) if IS_CPU else (16, 64, 256)
IMAGES_PER_ROUND = 16 if IS_CPU else 512
NETWORKS = ("PartNet", StockPartNet, ["partnet"]), ("PartNet-Full", StockFull, ["partnet", "image", "parts"])
DEVICE_CONFIG = select_device_config()


def create_stock_workloads(network: torch.nn.Module) -> dict[str, tuple]:
    dtype = torch.bfloat16 if DEVICE_CONFIG.bfloat16 else torch.float32
    network.eval().to(DEVICE_CONFIG.device, dtype, memory_format=torch.channels_last)

    @torch.inference_mode()
    def predict(batch_size: int, items: list) -> list[float]:
        images = torch.ones(batch_size, 3, INPUT_SIZE, INPUT_SIZE, dtype=dtype, device=DEVICE_CONFIG.device)
        images = images.normal_().contiguous(memory_format=torch.channels_last)
        return [network(images)[0].sum().item() for _ in batched(items, batch_size)]

    items = [None] * ROUND_COUNT * max(STOCK_BATCH_SIZES)
    return {f"stock, batch {size}": (partial(predict, size), items) for size in STOCK_BATCH_SIZES}


def create_random_weights_workload(members: list[str]) -> tuple:
    settings = {"pretrained": False, "network": {"members": members, "steady": False, "early_answer": False}}
    recipe = load_recipe("paper-resnet34", settings, allow_unused=True)
    backend = replace(build_backend(recipe, CLASS_COUNT, DEVICE_CONFIG), device_config=DEVICE_CONFIG)
    pixels = np.random.default_rng(0).integers(256, size=(375, 500, 3), dtype=np.uint8)
    image = load_resized_image(Sample(Image.fromarray(pixels)), recipe.network.canvas)

    def predict(images: list) -> list[float]:
        outputs = map_in_workers(backend.run, batched(images, backend.batch_size), backend)
        return [output.probabilities.sum() for output in outputs]

    return predict, [image] * ROUND_COUNT * max(IMAGES_PER_ROUND, 2 * backend.worker_count * backend.batch_size)


def expand_to_published_size(model: partnet.Model) -> partnet.Model:
    """Give a small model the published network's arithmetic, while it keeps nearly the same predictions.

    The streams get extra hidden units with zero output weights. Each member gets its own backbone, perturbed so that
    no two can share work.
    """
    backend = model.to_float32().backend
    network = backend.ensemble
    for stream in (network.streams.classification, network.streams.detection):
        hidden, output = stream[0], stream[-1]
        extra_units = HIDDEN_DIM - hidden.out_features
        hidden.weight.data = torch.cat([hidden.weight, hidden.weight[:1].expand(extra_units, -1)])
        hidden.bias.data = functional.pad(hidden.bias, (0, extra_units))
        output.weight.data = functional.pad(output.weight, (0, extra_units))
    for member in (network.image_model, *network.part_models) if network.part_models else ():
        if member.encoder is None:
            member.encoder = copy.deepcopy(network.encoder)
            for parameter in member.encoder.parameters():
                parameter.data *= 1 + 1e-3 * torch.randn_like(parameter)
    return replace(model, backend=replace(backend, device_config=DEVICE_CONFIG))


def predict_labels(model: partnet.Model, images: list) -> list[str]:
    return [prediction.label for prediction in model.predict_many(images)]


def print_accuracy(model: partnet.Model, samples: list[Sample]) -> None:
    predictions = list(model.predict_many(samples))
    labels = np.array([prediction.label for prediction in predictions])
    float32_labels = np.array(predict_labels(model.to_float32(), samples))
    print_result(
        "trained",
        members_run=np.mean([len(prediction.member_probabilities) for prediction in predictions]),
        top1=compute_percentage(labels == get_labels(samples)),
        float32_top1=compute_percentage(float32_labels == get_labels(samples)),
        float32_agreement=compute_percentage(labels == float32_labels),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--recipe", default=Path(__file__).parent / "recipes" / "full-size-resnet34.toml")
    options = parser.parse_args()
    test_samples = read_splits(options.data)[1]
    paths = repeat_for_gpu([sample.path for sample in test_samples])
    for name, stock_class, members in NETWORKS:
        recipe = load_recipe(options.recipe, {"network.members": members}, allow_unused=True)
        model = expand_to_published_size(partnet.train(options.data, recipe=recipe))
        baselines = create_stock_workloads(stock_class())
        workloads = {
            "random weights": create_random_weights_workload(members),
            "trained": (partial(predict_labels, model), paths),
        }
        timings = time_interleaved(baselines | workloads)
        print_result(name, **{baseline: timings[baseline].ms for baseline in baselines})
        for workload in workloads:
            print_result(
                workload, ms=timings[workload].ms, speedup=get_min_ms(timings, baselines) / timings[workload].ms
            )
        print_accuracy(model, test_samples)


if __name__ == "__main__":
    main()
