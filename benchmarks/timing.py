"""Interleaved timing, so that a machine whose speed drifts affects every workload alike."""

from collections.abc import Callable, Iterable
from itertools import cycle, islice
from time import perf_counter
from typing import NamedTuple

from partnet.torch_backend.device import select_device_config

IS_CPU = select_device_config().is_cpu
ROUND_COUNT, WARMUP_COUNT = (8, 16) if IS_CPU else (2, 1024)
GPU_ITEM_COUNT = 16384

type Workload = tuple[Callable[[list], Iterable], list]  # A function of a list of items, and the items.


class Timing(NamedTuple):
    results: list
    ms: float  # For one item.


def time_interleaved(workloads: dict[str, Workload], round_count: int = ROUND_COUNT) -> dict[str, Timing]:
    """After an untimed warm-up, each workload processes one slice of its items in each round."""
    for function, items in workloads.values():
        list(function(items[: min(WARMUP_COUNT, len(items) // round_count)]))
    timings = dict.fromkeys(workloads, Timing([], 0))
    for index in range(round_count):
        for name, (function, items) in workloads.items():
            start_time = perf_counter()
            results = list(function(items[index * len(items) // round_count : (index + 1) * len(items) // round_count]))
            ms = 1000 * (perf_counter() - start_time) / len(items)
            timings[name] = Timing(timings[name].results + results, timings[name].ms + ms)
    return timings


def repeat_for_gpu(items: list) -> list:
    """On a GPU, repeat the items so that each round saturates it."""
    return items if IS_CPU else list(islice(cycle(items), GPU_ITEM_COUNT))


def get_min_ms(timings: dict[str, Timing], names: Iterable[str]) -> float:
    return min(timings[name].ms for name in names)
