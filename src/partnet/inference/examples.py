"""Parts of training images, to show beside the parts of a new image."""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import safetensors.numpy

from partnet.data.samples import Dataset, Sample
from partnet.errors import PartnetError
from partnet.inference.drawing import crop_sample, encode_jpeg
from partnet.inference.model import Model
from partnet.inference.prediction import Failure, Part
from partnet.serialization.metadata import EXAMPLES_FILE

MAX_IMAGES_PER_CLASS = 30
CROP_SIZE = 144


@dataclass(frozen=True)
class _Example:
    feature: np.ndarray
    get_jpeg: Callable[[], bytes]


class Examples:
    """From the training images of `dataset` or, without one, from the examples that the model stores."""

    def __init__(self, model: Model, dataset: Dataset | None = None) -> None:
        self.model, self._lock = model, threading.Lock()
        self._examples: dict[str, dict[int, list[_Example]]] = {}  # By class name, then by part number.
        self._samples: dict[str, list[Sample]] = defaultdict(list)
        if dataset:
            for sample in dataset.get_training_samples():
                self._samples[sample.label].append(sample)
            if not self._samples.keys() & set(model.categories):
                raise PartnetError("The data set given for examples has none of the model's classes.")
        elif EXAMPLES_FILE in model.stored.files:
            self._parse(model.stored.read_file(EXAMPLES_FILE))

    def find_similar(self, part: Part, class_name: str, count: int) -> list[bytes]:
        """Return JPEG crops of the same detector's parts in that class, the most similar first."""
        examples = self._get_class_examples(class_name).get(part.number, [])
        ranked = sorted(examples, key=lambda example: float(np.linalg.norm(example.feature - part.feature)))
        return [example.get_jpeg() for example in ranked[:count]]

    def serialize(self) -> bytes:
        """Return the content of a model's examples file: features and crops, with no file names or paths."""
        arrays = {}
        for class_index, class_name in enumerate(self.model.categories):
            for part_number, examples in self._get_class_examples(class_name).items():
                for index, example in enumerate(examples):
                    key = f"{class_index}.{part_number}.{index}"
                    arrays[f"feature.{key}"] = example.feature.astype(np.float16)
                    arrays[f"jpeg.{key}"] = np.frombuffer(example.get_jpeg(), np.uint8)
        return safetensors.numpy.save(arrays)

    def _parse(self, content: bytes) -> None:
        arrays = safetensors.numpy.load(content)
        for key in sorted(name.removeprefix("feature.") for name in arrays if name.startswith("feature.")):
            class_index, part_number, _ = map(int, key.split("."))
            example = _Example(arrays[f"feature.{key}"].astype(np.float32), arrays[f"jpeg.{key}"].tobytes)
            self._examples.setdefault(self.model.categories[class_index], {}).setdefault(part_number, []).append(
                example
            )

    def _get_class_examples(self, class_name: str) -> dict[int, list[_Example]]:
        """Computed on first use, from an evenly spaced subset of the class's readable images."""
        with self._lock:
            samples = self._samples.get(class_name, [])
            if samples and class_name not in self._examples:
                subset = samples[:: max(1, len(samples) // MAX_IMAGES_PER_CLASS)][:MAX_IMAGES_PER_CLASS]
                examples = defaultdict(list)
                for result in self.model.predict_many(subset, keep_going=True):
                    for part in [] if isinstance(result, Failure) else result.parts:
                        if part.present:
                            get_jpeg = partial(_encode_crop, result.sample, part)
                            examples[part.number].append(_Example(part.feature, get_jpeg))
                self._examples[class_name] = examples
            return self._examples.get(class_name, {})


def _encode_crop(sample: Sample, part: Part) -> bytes:
    return encode_jpeg(crop_sample(sample, part.box, CROP_SIZE))
