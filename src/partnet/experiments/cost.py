"""Projecting the duration of a study on this device, by timing its networks on a synthetic image."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from partnet.cache import compute_cache_key
from partnet.config.recipe import Recipe
from partnet.data.resizing import load_resized_image
from partnet.data.samples import Sample
from partnet.data.selective_search import run_selective_search
from partnet.models.attention_network import AttentionNetwork
from partnet.torch_backend.device import DeviceConfig
from partnet.training.feature_store import VIEW_SETTINGS
from partnet.training.finetune_trainer import MAX_EPOCHS
from partnet.training.gradient_trainer import compute_stage_keys
from partnet.training.pipeline import build_backend

TRAINING_STEP_COST = 3  # In forward passes: a backward pass is about twice the arithmetic of a forward one.


class ForwardSeconds(NamedTuple):
    """The time that one image takes in each component."""

    encoder: float
    streams: float
    selective_search: float


def estimate_seconds(
    recipes: list[Recipe], training_count: int, test_count: int, class_count: int, device_config: DeviceConfig
) -> float:
    """A stage that several recipes share counts once. Stages that are already cached count too."""
    stage_seconds: dict[str, float] = {}
    timings: dict[str, ForwardSeconds] = {}
    image_count = training_count + test_count
    for recipe in recipes:
        network = recipe.network
        network_key = network.model_dump_json()
        timing = timings[network_key] = timings.get(network_key) or _time_forward(recipe, class_count, device_config)
        stage_seconds["search"] = max(stage_seconds.get("search", 0), image_count * timing.selective_search)
        if network.frozen:
            features_key = compute_cache_key(network.model_dump(include=VIEW_SETTINGS), recipe.pretrained)
            stage_seconds[features_key] = training_count * timing.encoder
        part_model_count = network.detectors * ("parts" in network.members)
        encoder_passes = 1 + part_model_count + (not network.frozen and "image" in network.members)
        test_seconds = test_count * (timing.streams + encoder_passes * timing.encoder)
        stage_seconds[compute_cache_key(recipe.model_dump())] = test_seconds
        if recipe.finetune.enabled:
            step_count = (recipe.finetune.epochs or MAX_EPOCHS) * training_count
            stage_seconds[compute_cache_key(recipe.model_dump())] += TRAINING_STEP_COST * step_count * timing.encoder
        if recipe.method == "descend":
            tuned_seconds = 0 if network.frozen else timing.encoder
            crop_count = part_model_count * min(recipe.parts.crops, recipe.parts.best, network.regions)
            forward_seconds = {
                "image": recipe.image.epochs * tuned_seconds,
                "partnet": recipe.partnet.epochs * (tuned_seconds + timing.streams),
                "parts": recipe.parts.epochs * crop_count * timing.encoder,
            }
            for stage, key in compute_stage_keys(recipe).items():
                stage_seconds[key] = TRAINING_STEP_COST * training_count * forward_seconds[stage]
    return sum(stage_seconds.values())


@torch.no_grad()
def _time_forward(recipe: Recipe, class_count: int, device_config: DeviceConfig) -> ForwardSeconds:
    # Random weights take as long as pretrained ones, and need no download.
    network = recipe.network.model_copy(update={"proposer": "dpp"})
    with torch.random.fork_rng(devices=[]):
        untrained = recipe.model_copy(update={"pretrained": False, "network": network})
        backend = build_backend(untrained, class_count, device_config.for_gradients())
    batch_size = 2 if device_config.device.type == "cpu" else backend.batch_size
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8))
    image = load_resized_image(Sample(noise.resize((500, 375))), network.canvas)
    images = backend.to_device(backend.collate([image] * batch_size))

    def time_call(function: Callable[[], Tensor]) -> float:
        for _ in range(2):  # The first call initializes kernels.
            start_time = time.perf_counter()
            function().sum().item()  # Reading the value synchronizes with a GPU.
        return time.perf_counter() - start_time

    searches = recipe.network.proposer != "dpp"
    search_seconds = time_call(lambda: torch.from_numpy(run_selective_search(image))) if searches else 0
    module = backend.ensemble
    with backend.device_config.autocast():
        if isinstance(module, AttentionNetwork):  # Its heads take a negligible time.
            seconds = time_call(lambda: module.extract_main_features(images).global_features)
            return ForwardSeconds(seconds * (1 + ("closer" in network.members)) / batch_size, 0, search_seconds)
        encoder, streams, features = module.encoder, module.streams, module.encoder.encode(images)
        return ForwardSeconds(
            time_call(lambda: encoder.encode(images).global_features) / batch_size,
            time_call(lambda: streams(encoder.extract_regions(features))) / batch_size if streams else 0,
            search_seconds,
        )
