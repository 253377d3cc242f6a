"""The types that every data set reader produces. A sample is an image, or one box of an image."""

import os
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from partnet.data.images import Size, Source, get_source_name
from partnet.errors import PhotoError

if TYPE_CHECKING:
    from partnet.data.detections import DetectorResult

type PathArgument = str | os.PathLike[str]
type Box = tuple[float, float, float, float]
type Split = Literal["train", "validation", "test"]

SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "tests", "testing", "eval", "evaluation", "holdout"], "test"),
}


@lru_cache(maxsize=1024)
def parse_split(name: str) -> Split | None:
    """Return the split that a directory name or a cell denotes, such as `Training_set` or `val2017`."""
    word = "".join(filter(str.isalpha, name.casefold()))
    for suffix in ("dataset", "set", "data", "images", "imgs", "split"):
        word = word.removesuffix(suffix)
    return SPLIT_NAMES.get(word.removeprefix("images").removeprefix("seg"))


def normalize_text(text: str) -> str:
    """Return `text` in Unicode NFC, without outer whitespace and zero-width characters."""
    if text.isascii():
        return text.strip()
    return unicodedata.normalize("NFC", text).replace("\u200b", "").replace("\ufeff", "").strip()


def clip_fractional_box(box: Box) -> Box:
    """Clip a box of fractions that rounding left just above 1, where it would be read as pixels."""
    left, top, right, bottom = box
    return (left, top, min(right, 1), min(bottom, 1)) if max(right, bottom) < 2 else box


@dataclass(frozen=True)
class Reading:
    """How to read a manifest, and where the boxes of small subjects are."""

    path_column: str = "path"
    label_column: str = "label"
    root: PathArgument | None = None  # The base directory of a manifest's paths. By default, its own directory.
    boxes: PathArgument | None = None  # A MegaDetector or SpeciesNet output file.
    split_column: str | None = None  # By default, `split`, `is_valid` or another usual name, if there is one.


@dataclass(frozen=True, eq=False)
class Annotation:
    """Ground-truth location of the subject, in original pixels. Used for part metrics, never for training."""

    box: Box
    keypoints: np.ndarray  # (K, 2), NaN where not visible


@dataclass(frozen=True, slots=True)
class Sample:
    source: Source
    label: str = ""
    split: Split = "train"
    box: Box | None = None  # Pixels, or fractions of the image size if no value is above 1.
    columns: Mapping[str, str] = field(default_factory=dict)  # The manifest row.
    annotation: Annotation | None = None
    detector_result: DetectorResult | None = None  # Set if a detector file lists the image.

    @property
    def name(self) -> str:
        return get_source_name(self.source)

    @property
    def file(self) -> str | None:
        """The path as a string, or None for an image in memory."""
        return self.name if isinstance(self.source, str | os.PathLike) else None

    @property
    def path(self) -> Path:
        return Path(self.name)

    @property
    def skip_reason(self) -> str | None:
        """Why the sample must get no class, such as "blank", "person" or "failed". None for any other sample."""
        return self.detector_result.skip_reason if self.detector_result else None

    def get_crop_box(self, image_size: Size) -> Box:
        """Return the pixels that the sample covers in an image of `image_size`."""
        width, height = image_size
        left, top, right, bottom = self.box or (0, 0, 1, 1)
        if max(right, bottom) <= 1:
            left, top, right, bottom = left * width, top * height, right * width, bottom * height
        left, top, right, bottom = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
        if right <= left or bottom <= top:
            raise PhotoError(f"the box {self.box} lies outside the image's {width}x{height} pixels.")
        return left, top, right, bottom


@dataclass(frozen=True)
class Dataset:
    samples: list[Sample]
    warnings: list[str] = field(default_factory=list)  # What was skipped or assumed.
    errors: list[str] = field(default_factory=list)  # What prevents training.

    @property
    def test_split(self) -> Split | None:
        """The split that training never reads. Without a test split, it is the validation split."""
        splits = {sample.split for sample in self.samples}
        if "test" in splits:
            return "test"
        return "validation" if splits == {"train", "validation"} else None

    @property
    def class_names(self) -> list[str]:
        """The sorted labels that have training samples."""
        return sorted({sample.label for sample in self.get_training_samples()})

    def get_training_samples(self) -> list[Sample]:
        test_split = self.test_split
        return [sample for sample in self.samples if sample.split != test_split]

    def get_test_samples(self) -> list[Sample]:
        test_split = self.test_split
        return [sample for sample in self.samples if test_split in (None, sample.split)]


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    return Dataset(
        [sample for dataset in datasets for sample in dataset.samples],
        [warning for dataset in datasets for warning in dataset.warnings],
        [error for dataset in datasets for error in dataset.errors],
    )
