"""Camtrap DP packages: `observations.csv` joined with `media.csv` into one manifest."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from datetime import datetime
from pathlib import Path

from partnet.data.table import Row, Table, make_table, read_table
from partnet.errors import PartnetError

MEDIA_FILE, OBSERVATIONS_FILE, DESCRIPTOR_FILE = "media.csv", "observations.csv", "datapackage.json"
BOX_FIELDS = ("bboxX", "bboxY", "bboxWidth", "bboxHeight")


def find_package_directory(path: Path) -> Path | None:
    """Return the package's directory, if `path` is that directory, its descriptor or one of its two tables."""
    directory = path.parent if path.name in (MEDIA_FILE, OBSERVATIONS_FILE, DESCRIPTOR_FILE) else path
    if not ((directory / MEDIA_FILE).is_file() and (directory / OBSERVATIONS_FILE).is_file()):
        return None
    with (directory / MEDIA_FILE).open("rb") as file:
        header = file.readline(10_000)
    return directory if b"mediaID" in header and b"filePath" in header else None


def read_labelled_media(directory: Path) -> tuple[Table, list[str]]:
    """Return a row for each image or box with one animal species, and warnings about the other media.

    An observation of a media file takes precedence over one of the event that contains the file.
    """
    media = list(read_table(directory / MEDIA_FILE, "filePath").rows.values())
    path = directory / OBSERVATIONS_FILE
    observations = list(read_table(path, "scientificName").rows.values())
    try:
        by_media_id = _assign_observations(media, observations)
    except (KeyError, ValueError, TypeError) as error:
        raise PartnetError(f"{directory}: the tables do not follow Camtrap DP 1.0 ({error!r}).") from error

    rows, skipped = [], Counter[str]()
    for media_row in media:
        animals = [
            observation
            for observation in by_media_id.get(media_row["mediaID"], [])
            if observation.get("observationType", "animal") == "animal" and observation["scientificName"].strip()
        ]
        boxed = [observation for observation in animals if observation.get(BOX_FIELDS[0], "") not in ("", "NA")]
        if not media_row.get("fileMediatype", "image").startswith("image"):
            skipped["that are not images"] += 1
        elif not animals:
            skipped["without an identified animal"] += 1
        elif not boxed and len({observation["scientificName"] for observation in animals}) > 1:
            skipped["with several species and no boxes"] += 1
        else:
            rows += [{"label": item["scientificName"]} | item | media_row for item in boxed or animals[:1]]
    if not rows:
        raise PartnetError(f"{path}: no observation gives an image of {MEDIA_FILE} one animal species.")
    if not any(row.get(BOX_FIELDS[0]) for row in rows):
        rows = [{column: cell for column, cell in row.items() if column not in BOX_FIELDS} for row in rows]
    warnings = [f"{directory}: skipped {count:,} media files {reason}." for reason, count in skipped.items()]
    return make_table(str(path), rows), warnings


def _assign_observations(media: list[Row], observations: list[Row]) -> dict[str, list[Row]]:
    by_media_id, by_event = defaultdict(list), defaultdict(list)
    events = []
    for observation in observations:
        if observation.get("observationLevel") == "event" or not observation.get("mediaID"):
            events.append(observation)
        else:
            by_media_id[observation["mediaID"]].append(observation)

    timelines = defaultdict(list)
    for row in media if events else []:
        timelines[row["deploymentID"]].append((datetime.fromisoformat(row["timestamp"]), row["mediaID"]))
    for timeline in timelines.values():
        timeline.sort()
    for event in events:
        timeline = timelines[event["deploymentID"]]
        start = bisect_left(timeline, datetime.fromisoformat(event["eventStart"]), key=lambda item: item[0])
        end = bisect_right(timeline, datetime.fromisoformat(event["eventEnd"]), key=lambda item: item[0])
        for _, media_id in timeline[start:end]:
            by_event[media_id].append(event)
    return by_event | by_media_id
