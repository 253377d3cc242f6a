"""Counts of images and of independent events for each class."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from partnet.data.columns import find_column, find_known_columns, normalize_column_name
from partnet.data.samples import Sample, normalize_text
from partnet.data.timestamps import get_manifest_time, read_capture_time
from partnet.delivery.outcomes import Result, get_image_path, get_outcome, to_record
from partnet.errors import PartnetError
from partnet.inference.writers import Row, get_unused_column_name

logger = logging.getLogger(__name__)

DEFAULT_EVENT_GAP_MINUTES = 30
TIME_FORMATS = {"date": "%Y-%m-%d", "month": "%Y-%m", "year": "%Y", "hour": "%H"}
CAMERA_COLUMNS = ("deployment_id", "deployment", "camera_id", "camera", "station", "location_id", "location", "site")
# A camera starts a new directory, such as DCIM/101RECNX, when one is full.
CAMERA_SUBDIRECTORY = re.compile(r"[\\/]DCIM[\\/]\d{3}\w{5}$", re.IGNORECASE)
COUNT_COLUMNS = ("label", "images", "events", "needs_review", "undated")

type Group = tuple[str, ...]  # A value for each of `by`.


def count_predictions(
    results: Iterable[Result], by: str | Sequence[str] = (), *, event_gap: float = DEFAULT_EVENT_GAP_MINUTES
) -> list[Row]:
    """Count the images and the independent events of each class.

    Args:
        results: From `Model.predict_many`.
        by: What else to group by: "directory", "date", "month", "year", "hour" or manifest columns.
        event_gap: Consecutive images of one class from one camera are one event if they are at most this many
            minutes apart. An event is counted in the group of its first image.

    Returns:
        One dict per group and class, with the keys of `by`, then label, images, events, needs_review and undated.
    """
    if not 0 <= event_gap < 1e9:
        raise PartnetError(f"--event-gap is {event_gap}. Give a number of minutes, 0 or more.")
    by = parse_group_names(by)
    counts: dict[tuple[Group, str], Counter[str]] = defaultdict(Counter)
    timelines: dict[tuple[str, Group], list[tuple[datetime, Group]]] = defaultdict(list)
    # Several boxes of one class in one image count once, and need review only if all of them do.
    review_flags: dict[tuple[str, Group, str], bool] = {}
    for record in map(to_record, results):
        sample, outcome = Sample(get_image_path(record), columns=record.get("columns", {})), get_outcome(record)
        label = outcome.name if outcome.is_class else f"({outcome.name})"
        time = read_capture_time(sample)
        group = tuple(_get_group_value(sample, name, time) for name in by)
        key = os.path.abspath(sample.name), group, label
        if key not in review_flags:
            counts[group, label].update(["images"] if time else ["images", "events", "undated"])
            if time:
                places = (value for name, value in zip(by, group, strict=True) if _is_manifest_value(sample, name))
                timelines[label, (*_identify_camera(sample), *places)].append((time, group))
        review_flags[key] = outcome.needs_review and review_flags.get(key, True)

    for (_, group, label), needs_review in review_flags.items():
        counts[group, label]["needs_review"] += needs_review
    for (label, _), timeline in timelines.items():
        previous_time = None
        for time, group in sorted(timeline):
            if previous_time is None or time - previous_time > timedelta(minutes=event_gap):
                counts[group, label]["events"] += 1
            previous_time = time
    if undated_count := sum(count["undated"] for count in counts.values()):
        logger.warning(f"{undated_count:,} images have no capture time, so each of them counts as one event.")
    columns = [*by, *(get_unused_column_name(by, name) for name in COUNT_COLUMNS)]
    return [
        dict(zip(columns, [*group, label, *(count[name] for name in COUNT_COLUMNS[1:])], strict=True))
        for (group, label), count in sorted(counts.items(), key=lambda item: item[0])
    ]


def parse_group_names(by: str | Sequence[str]) -> list[str]:
    """Split a comma-separated `by`. Every row has its label, so that name is dropped."""
    names = map(normalize_text, by.split(",") if isinstance(by, str) else by)
    return [name for name in dict.fromkeys(names) if normalize_column_name(name) not in ("", "label")]


def check_countable(samples: Iterable[Sample], by: str | Sequence[str]) -> None:
    """Raise the errors that `count_predictions` would raise for these samples' manifest rows."""
    names = parse_group_names(by)
    for sample in samples:
        get_manifest_time(sample)
        for name in names:
            _get_group_value(sample, name, None)


def _get_group_value(sample: Sample, name: str, time: datetime | None) -> str:
    key = normalize_column_name(name)
    # A manifest's `date` column is already the source of `time`, which has one spelling for each day.
    if key != "date" and find_column(sample.columns, name):
        return _get_cell(sample.columns, name)
    if key in TIME_FORMATS:
        return time.strftime(TIME_FORMATS[key]) if time else ""
    if key == "directory":
        return str(Path(sample.name).parent)
    choices = ", ".join(["directory", *TIME_FORMATS, *sample.columns])
    raise PartnetError(f"{sample.name}: it has no '{name}' to count by. Choose from: {choices}.")


def _is_manifest_value(sample: Sample, name: str) -> bool:
    return normalize_column_name(name) not in TIME_FORMATS and bool(find_column(sample.columns, name))


def _identify_camera(sample: Sample) -> Group:
    """Identify a camera by the manifest's columns of that meaning, together with the image's directory."""
    values = (_get_cell(sample.columns, name) for name in find_known_columns(sample.columns, CAMERA_COLUMNS))
    return CAMERA_SUBDIRECTORY.sub("", str(Path(os.path.abspath(sample.name)).parent)), *values


def _get_cell(cells: Mapping[str, str], name: str) -> str:
    return normalize_text(cells[find_column(cells, name)[0]])
