"""Helpers that the benchmarks share."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from partnet import Reading
from partnet.data.samples import Dataset, Sample
from partnet.data.sources import read_dataset


def read_splits(data: Path) -> tuple[list[Sample], list[Sample]]:
    dataset = read_dataset(data, Reading())
    return dataset.get_training_samples(), dataset.get_test_samples()


def create_dataset(training: Sequence[Sample], test: Sequence[Sample] = ()) -> Dataset:
    """Annotations are dropped, because with them `evaluate` would also predict the training images."""
    splits = ("train", training), ("test", test)
    return Dataset([replace(sample, split=split, annotation=None) for split, samples in splits for sample in samples])


def get_labels(samples: list[Sample]) -> np.ndarray:
    return np.array([sample.label for sample in samples])


def sample_evenly(samples: list, count: int) -> list:
    """The samples of one class are adjacent, so a prefix would cover few classes."""
    return [samples[index] for index in np.unique(np.linspace(0, len(samples) - 1, count).astype(int))]


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    start_time = time.perf_counter()
    return function(), time.perf_counter() - start_time


def print_result(name: str, **values: Any) -> None:
    """Print one line of JSON."""
    rounded = json.loads(json.dumps(values, default=float), parse_float=lambda text: round(float(text), 3))
    print(json.dumps({name: rounded}), flush=True)
