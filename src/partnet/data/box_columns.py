"""Boxes in manifest rows: which columns hold them, and in what layout and unit."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from partnet.data.columns import (
    BOX_COLUMNS,
    BOX_PREFIXES,
    BOX_UNIT_SUFFIXES,
    MISSING_VALUES,
    PACKED_BOX_COLUMN,
    PERCENT_MARKER_COLUMNS,
    find_known_columns,
)
from partnet.data.samples import Box, clip_fractional_box

MAX_PERCENT = 100.5  # Rounding can put a box's far edge just above 100.
MIN_AMBIGUOUS_BOXES = 3


@dataclass(frozen=True)
class BoxFormat:
    columns: tuple[str, ...]  # Four names as the header spells them, or one whose cells hold four numbers.
    layout: str  # "corners", "size" (from the top left corner) or "center".
    unit: str | None  # "percent", "pixels", or None for pixels that are fractions if none is above 1.
    may_be_percent: bool = False  # No unit is stated, and the values look like percentages.

    def parse(self, row: Mapping[str, str]) -> Box | None:
        """Return a row's box, or None if its cells are empty. Raises `ValueError` for an invalid box."""
        cells = [row[column].strip() for column in self.columns]
        if all(cell.casefold() in MISSING_VALUES or cell == "[]" for cell in cells):
            return None
        if len(cells) == 1:
            cells = re.split(r"[,;\s]+", cells[0].strip("[]() "))
            if len(cells) != 4:
                raise ValueError(f"{self.columns[0]} must hold one box, as [x, y, width, height].")
        columns = self.columns * (4 // len(self.columns))
        left, top, right, bottom = map(_parse_number, cells, columns, strict=True)
        if self.layout == "center":
            left, top = left - right / 2, top - bottom / 2
        if self.layout != "corners":
            right, bottom = left + right, top + bottom
        if right <= left or bottom <= top:
            raise ValueError(f"the box {left, top, right, bottom} has no area. Check {', '.join(self.columns)}.")
        if self.unit == "percent" or all(cell.endswith("%") for cell in cells):
            if max(right, bottom) >= 200:
                raise ValueError(f"the box {left, top, right, bottom} is not in percent, though the other rows are.")
            left, top, right, bottom = left / 100, top / 100, right / 100, bottom / 100
        return clip_fractional_box((left, top, right, bottom))


def find_box_format(header: Sequence[str], rows: Iterable[Mapping[str, str]]) -> BoxFormat | None:
    """Return the format of a table's boxes, if it has any. The values in `rows` decide a unit that is not named."""
    box_format = _match_columns(header)
    if box_format is None or box_format.unit:
        return box_format
    boxes: list[Box] = []
    for row in rows:
        with suppress(ValueError):
            boxes += filter(None, [box_format.parse(row)])
    if not 2 <= max((max(box) for box in boxes), default=0) <= MAX_PERCENT:
        return box_format
    if len(find_known_columns(header, PERCENT_MARKER_COLUMNS)) == len(PERCENT_MARKER_COLUMNS):
        return replace(box_format, unit="percent")
    has_decimals = any(value % 0.5 for box in boxes for value in box)
    return replace(box_format, may_be_percent=has_decimals and len(boxes) >= MIN_AMBIGUOUS_BOXES)


def _match_columns(header: Sequence[str]) -> BoxFormat | None:
    for prefix in BOX_PREFIXES:
        for suffix, unit in BOX_UNIT_SUFFIXES.items():
            for names, layout in BOX_COLUMNS.items():
                if len(columns := find_known_columns(header, [prefix + name + suffix for name in names])) == 4:
                    return BoxFormat(tuple(columns), layout, unit)
    if columns := find_known_columns(header, [PACKED_BOX_COLUMN]):
        return BoxFormat(tuple(columns), "size", None)
    return None


def _parse_number(cell: str, column: str) -> float:
    if "," in cell and re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise ValueError(f"{column} is '{cell}', which can be read in two ways. Write it without the comma.")
    try:
        value = float(cell.removesuffix("%").replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{column} is '{cell}', not a number. Give all four values of the box, or none.")
    return value
