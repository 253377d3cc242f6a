"""Predictions in MegaDetector's output format, which Timelapse reads.

The specification is at https://lila.science/megadetector-output-format.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from partnet.data.detections import DEFAULT_CATEGORIES, DEFAULT_THRESHOLD, DetectorOutput, DetectorResult
from partnet.data.samples import Sample
from partnet.delivery.outcomes import get_image_path, get_outcome, get_reviewed_label
from partnet.evaluation.scoring import Record
from partnet.output_files import write_output

FORMAT_VERSION = "1.6"
# Other keys of a detector file are dropped, because they can hold GPS positions.
COPIED_INFO_KEYS = {"detector", "detection_completion_time", "detector_metadata"}
COPIED_IMAGE_KEYS = {"width", "height", "datetime", "frame_rate", "frames_processed"}
COPIED_DETECTION_KEYS = {"category", "conf", "bbox", "frame_number"}

type Json = dict[str, Any]


class MegaDetectorWriter:
    """Collects records, then writes one entry per image with the classifications inside its detections."""

    def __init__(self, class_names: Sequence[str] = (), classifier: str = "partnet") -> None:
        self._classifier = classifier
        self._class_ids = {name: str(index) for index, name in enumerate(class_names)}
        self._categories: dict[str, str] = {}
        self._outputs: dict[int, DetectorOutput] = {}
        self._entries: dict[str, Json] = {}
        self._detections: dict[int, Json] = {}  # By the identity of the input's `Detection`.

    def add(self, record: Record, detector_result: DetectorResult | None = None) -> None:
        path = os.path.abspath(get_image_path(record))
        if path not in self._entries:
            self._entries[path] = self._copy_entry(detector_result) if detector_result else {"detections": []}
        entry = self._entries[path]
        if "error" in record or record.get("skipped") == "failed":
            entry.setdefault("failure", "Failure image access" if "error" in record else "Failure inference")
        elif record["label"] is not None:
            detection = self._detections.get(id(detector_result.detection)) if detector_result else None
            if detection is None:
                # Timelapse reads classifications only inside detections.
                detection = {"category": self._get_category_id("animal"), "conf": 1.0, "bbox": _compute_bbox(record)}
                entry["detections"].append(detection)
            detection["classifications"] = self._get_classifications(record)

    def write(self, path: Path, root: Path | None = None, *, overwrite: bool = False) -> None:
        """Write the file. Image paths are relative to `root`, by default the deepest directory that all share."""
        outputs = list(self._outputs.values())
        directories = {Path(name).parent for name in self._entries} | ({os.path.abspath(root)} if root else set())
        base = None
        with suppress(ValueError):  # Images on several Windows drives keep their absolute paths.
            base = os.path.commonpath(list(directories))
        # The names in a single detector file are the ones that its Timelapse project knows.
        keeps_names = len(outputs) == 1 and all("file" in entry for entry in self._entries.values())
        images = []
        for name, entry in self._entries.items():
            file = entry["file"] if keeps_names else Path(os.path.relpath(name, base) if base else name).as_posix()
            images.append(
                {"file": file, **entry} | {"file": file} | ({"detections": None} if "failure" in entry else {})
            )
        info = {
            key: value
            for output in outputs[:1]
            for key, value in (output.info or {}).items()
            if key in COPIED_INFO_KEYS
        }
        content = {
            "info": {"detector": "unknown" if outputs else "none"}
            | {
                "detector_metadata": {
                    "typical_detection_threshold": outputs[0].threshold if outputs else DEFAULT_THRESHOLD
                }
            }
            | info
            | {"format_version": self._get_format_version(), "classifier": self._classifier},
            "detection_categories": self._categories or DEFAULT_CATEGORIES,
            "classification_categories": {class_id: name for name, class_id in self._class_ids.items()},
            "images": images,
        }
        with write_output(path, overwrite=overwrite) as temporary_path, temporary_path.open("w") as file:
            file.write(json.dumps(content) + "\n")

    def _copy_entry(self, result: DetectorResult) -> Json:
        output, source = result.output, result.entry
        if id(output) not in self._outputs:
            self._outputs[id(output)] = output
            self._categories = self._categories or dict(output.detection_categories)
        entry = {"file": source.file, **source.model_dump(include=COPIED_IMAGE_KEYS), "detections": []}
        if source.failure:
            entry["failure"] = source.failure
        for detection in source.detections or []:
            if detection.is_valid:
                name = output.detection_categories.get(detection.category) or f"unknown category {detection.category}"
                copy = detection.model_dump(include=COPIED_DETECTION_KEYS)
                if self._categories.get(detection.category) != name:
                    copy["category"] = self._get_category_id(name)
                self._detections[id(detection)] = copy
                entry["detections"].append(copy)
        return entry

    def _get_category_id(self, name: str) -> str:
        self._categories = self._categories or dict(DEFAULT_CATEGORIES)
        if name not in self._categories.values():
            self._categories[str(1 + max((int(key) for key in self._categories if key.isdecimal()), default=0))] = name
        return next(key for key, value in self._categories.items() if value == name)

    def _get_classifications(self, record: Record) -> list[tuple[str, float]]:
        outcome = get_outcome(record)
        probabilities = record["top5"] if outcome.is_class and not get_reviewed_label(record) else {outcome.name: 1.0}
        return [
            (self._class_ids.setdefault(name, str(len(self._class_ids))), probability)
            for name, probability in probabilities.items()
        ]

    def _get_format_version(self) -> str:
        """Format 1.5 requires `frames_processed` for videos, which the entries of older files lack."""
        has_old_videos = any("frame_rate" in item and "frames_processed" not in item for item in self._entries.values())
        return "1.4" if has_old_videos else FORMAT_VERSION


def _compute_bbox(record: Record) -> list[float]:
    """Return the left, top, width and height of the record's box, as fractions of the image size."""
    width, height = record["size"]
    left, top, right, bottom = Sample("", box=record.get("box")).get_crop_box((width, height))
    return [round(value, 6) for value in (left / width, top / height, (right - left) / width, (bottom - top) / height)]
