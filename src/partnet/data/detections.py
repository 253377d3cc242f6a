"""Detector files: MegaDetector's batch output format and SpeciesNet's predictions."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from partnet.data.formats import VIDEO_SUFFIXES
from partnet.data.paths import FileIdentifier, PathMatcher, fit_path_matcher
from partnet.data.samples import Box, PathArgument, Sample, clip_fractional_box
from partnet.errors import PartnetError
from partnet.files import read_text

DEFAULT_THRESHOLD = 0.2
# MegaDetector 4 and earlier are calibrated differently, and their files state no threshold.
LEGACY_THRESHOLD = 0.8
DEFAULT_CATEGORIES = {"1": "animal", "2": "person", "3": "vehicle"}
NON_ANIMAL_CATEGORIES = {"person", "people", "human", "vehicle", "car", "empty", "blank"}


class _Record(BaseModel):
    """Unknown keys are kept, so that `model_dump(exclude_unset=True)` loses nothing."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)


class Detection(_Record):
    category: str
    conf: float | None
    bbox: Box  # Left, top, width and height, as fractions of the image size.

    @property
    def box(self) -> Box:
        left, top, width, height = self.bbox
        return clip_fractional_box((left, top, left + width, top + height))

    @property
    def is_valid(self) -> bool:
        return self.conf is not None and all(map(math.isfinite, (self.conf, *self.bbox)))


class ImageEntry(_Record):
    file: str = Field(pattern=r"[^\s\"]", validation_alias=AliasChoices("file", "filepath"))
    detections: list[Detection] | None = None  # None if the detector failed; empty if it found nothing.
    failure: str | None = None
    failures: list[str] | None = None  # SpeciesNet lists the stages that failed.


class DetectorOutput(_Record):
    images: list[ImageEntry] = Field(validation_alias=AliasChoices("images", "predictions"))
    detection_categories: dict[str, str] = DEFAULT_CATEGORIES
    info: dict[str, Any] | None = None

    @cached_property
    def threshold(self) -> float:
        """The minimum confidence of a detection: the one that `info` states, or the detector's usual one."""
        info = self.info or {}
        metadata = info.get("detector_metadata")
        for source in (metadata if isinstance(metadata, dict) else {}, info):
            if (threshold := source.get("typical_detection_threshold")) is not None:
                return float(threshold)
        is_legacy = any(version in str(info.get("detector")).lower() for version in ("_v2", "_v3", "_v4"))
        return LEGACY_THRESHOLD if is_legacy else DEFAULT_THRESHOLD

    @cached_property
    def animal_categories(self) -> set[str]:
        """The ids of the category `animal` or, if the file has none, of all but people and vehicles."""
        names = {key: name.casefold() for key, name in self.detection_categories.items()}
        animals = {key for key, name in names.items() if name in ("animal", "animals")}
        return animals or {key for key, name in names.items() if name not in NON_ANIMAL_CATEGORIES}


@dataclass(frozen=True, slots=True)
class DetectorResult:
    """What a detector file says about one sample."""

    output: DetectorOutput
    entry: ImageEntry
    detection: Detection | None  # The element of `entry.detections` that the sample's box comes from.
    skip_reason: str | None = None  # Without a detection: "blank", "failed", "video" or a category such as "person".


def read_detector_output(path: Path) -> DetectorOutput:
    try:
        output = DetectorOutput.model_validate_json(read_text(path))
        is_threshold_valid = 0 <= output.threshold <= 1
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "the file"
        raise PartnetError(
            f"{path}: this is not MegaDetector or SpeciesNet output ({location}: {first_error['msg']})."
        ) from error
    except TypeError, ValueError:
        is_threshold_valid = False
    if not is_threshold_valid:
        raise PartnetError(f"{path}: typical_detection_threshold in 'info' must be a number from 0 to 1.")
    if not output.images:
        raise PartnetError(f"{path}: the file lists no images.")
    for entry in output.images:
        if any(max(detection.bbox) >= 2 for detection in entry.detections or ()):
            raise PartnetError(f"{path}: a bbox of {entry.file} is not in fractions of the image size, from 0 to 1.")
    return output


def read_detector_samples(path: Path, root: PathArgument | None) -> Iterator[Sample]:
    """Return the samples of every image that a detector file lists."""
    output = read_detector_output(path)
    matcher = _fit_matcher(output, path, root)
    return (
        sample
        for entry in output.images
        for sample in split_into_detections(Sample(matcher.resolve(entry.file)), output, entry)
    )


class DetectorIndex:
    """Looks up images that were named elsewhere in a detector file."""

    def __init__(self, path: Path, root: PathArgument | None, samples: list[Sample]) -> None:
        """Raises if the file lists none of `samples`."""
        self.path, self.output, self._identifier = path, read_detector_output(path), FileIdentifier()
        files = [sample.file for sample in samples if sample.file]
        matcher = _fit_matcher(self.output, path, root, files)
        self._entries = {self._identifier.get_key(matcher.resolve(entry.file)): entry for entry in self.output.images}
        if files and not any(map(self._find_entry, files)):
            raise PartnetError(
                f"{path}: it lists none of these images, such as {files[0]}. Its first entry is read as "
                f"{matcher.resolve(self.output.images[0].file)}. Name the directory where its paths start with --root."
            )

    def attach_boxes(self, samples: Iterable[Sample], warnings: list[str]) -> list[Sample]:
        """Split each listed image into its detections. An unlisted image, or a sample with a box, stays as it is."""
        results, unlisted_count = [], 0
        for sample in samples:
            if sample.box or sample.detector_result or not sample.file:
                results.append(sample)
            elif entry := self._find_entry(sample.file):
                results += split_into_detections(sample, self.output, entry)
            else:
                results.append(sample)
                unlisted_count += 1
        if unlisted_count:
            warnings.append(f"{self.path}: {unlisted_count:,} images are not listed, and are used whole.")
        return results

    def _find_entry(self, file: str) -> ImageEntry | None:
        entry = self._entries.get(self._identifier.get_key(file))
        if entry is None and Path(file).is_symlink():
            return self._entries.get(self._identifier.get_key(os.path.realpath(file)))
        return entry


def format_skip_counts(samples: Iterable[Sample]) -> str:
    """Count the samples that have a `skip_reason`, as in `3 blank, 1 person`. Empty if there are none."""
    counts = Counter(sample.skip_reason for sample in samples if sample.skip_reason)
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common())


def _fit_matcher(
    output: DetectorOutput, path: Path, root: PathArgument | None, known_files: Iterable[str] = ()
) -> PathMatcher:
    directories = [Path(root).expanduser(), path.parent] if root else [path.parent]
    return fit_path_matcher((entry.file for entry in output.images), directories, str(path), known_files)


def split_into_detections(sample: Sample, output: DetectorOutput, entry: ImageEntry) -> Iterator[Sample]:
    """Yield one sample for each animal in `entry`, and one with a `skip_reason` if it has none or a NaN."""
    if PurePosixPath(entry.file).suffix.lower() in VIDEO_SUFFIXES:
        reason = "video"
    elif entry.failure or "DETECTOR" in (entry.failures or ()) or entry.detections is None:
        reason = "failed"
    else:
        valid = [detection for detection in entry.detections if detection.is_valid]
        # The format treats a category that it does not list as no detection.
        listed = [detection for detection in valid if detection.category in output.detection_categories]
        confident = [item for item in listed if (item.conf or 0) >= output.threshold and min(item.bbox[2:]) > 0]
        animals = [detection for detection in confident if detection.category in output.animal_categories]
        for detection in animals:
            yield replace(sample, box=detection.box, detector_result=DetectorResult(output, entry, detection))
        if len(valid) < len(entry.detections):  # A NaN may hide an animal.
            reason = "failed"
        elif animals:
            return
        elif confident:
            reason = output.detection_categories[max(confident, key=lambda detection: detection.conf or 0).category]
        else:
            reason = "blank"
    yield replace(sample, box=None, detector_result=DetectorResult(output, entry, None, reason))
