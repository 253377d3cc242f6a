"""Capture times, from a manifest column or from EXIF."""

import re
from contextlib import suppress
from datetime import datetime

from partnet.data.columns import MISSING_VALUES, TIME_OF_DAY_COLUMNS, TIMESTAMP_COLUMNS, find_known_columns
from partnet.data.images import read_exif_time
from partnet.data.samples import Sample, normalize_text
from partnet.errors import PhotoError

TIME_FORMATS = ("", " %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p")
DATE_FORMATS = ("%Y-%m-%d", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d.%m.%Y")
# A slash does not tell whether the day or the month comes first.
AMBIGUOUS_DATE_FORMATS = ("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y")


def read_capture_time(sample: Sample) -> datetime | None:
    """Return the capture time on the camera's clock, without a time zone, or None if none is recorded.

    A timestamp column of the manifest takes precedence over EXIF. A date without a time gives midnight.

    Raises:
        PhotoError: the cell is not a date, or its day and month can be read in two ways.
    """
    return get_manifest_time(sample) or read_exif_time(sample.source)


def get_manifest_time(sample: Sample) -> datetime | None:
    """Return the time in the sample's manifest row, if it has one. Raises as `read_capture_time` does."""
    for column in find_known_columns(sample.columns, TIMESTAMP_COLUMNS):
        text = normalize_text(sample.columns[column])
        if text.casefold() in MISSING_VALUES:
            continue
        if not re.search(r"[ T]\d+:\d", text):
            for time_column in find_known_columns(sample.columns, TIME_OF_DAY_COLUMNS)[:1]:
                if (time_of_day := normalize_text(sample.columns[time_column])).casefold() not in MISSING_VALUES:
                    text += f" {time_of_day}"
        readings = _parse_timestamp(text)
        if len(readings) != 1:
            cause = "has an ambiguous day and month" if readings else "is not a date"
            raise PhotoError(f"{sample.name}: {column}='{text}' {cause}. Write it as YYYY-MM-DD HH:MM:SS.")
        return readings.pop()
    return None


def _parse_timestamp(text: str) -> set[datetime]:
    """Return every time that `text` can denote."""
    text = re.sub(r"^(\d{4})[:/.](\d\d?)[:/.]", r"\1-\2-", text.removesuffix(" UTC"))
    with suppress(ValueError):
        return {datetime.fromisoformat(re.sub(r" (?=[+-]\d\d:?\d\d$)", "", text)).replace(tzinfo=None)}
    readings = set()
    for date_format in (*DATE_FORMATS, *AMBIGUOUS_DATE_FORMATS):
        for time_format in TIME_FORMATS if ":" in text else TIME_FORMATS[:1]:
            with suppress(ValueError):
                readings.add(datetime.strptime(text, date_format + time_format))
    return readings
