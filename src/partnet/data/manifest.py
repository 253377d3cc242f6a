"""Samples from a manifest: a table with a path in each row, and optionally a label, a split and a box."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from partnet.data.box_columns import find_box_format
from partnet.data.columns import DIRECTORY_COLUMNS, find_known_columns
from partnet.data.images import Size, decode_image
from partnet.data.labels import LabelColumns, are_same_label, find_label_columns, find_split_columns, parse_row_split
from partnet.data.paths import FileIdentifier, fit_path_matcher, is_url, normalize_path
from partnet.data.samples import Box, Dataset, Reading, Sample, Split
from partnet.data.table import Row, Table, get_path_column_names
from partnet.errors import PartnetError, PhotoError, format_list

# The first chunk decides the base directory and the unit of the boxes.
CHUNK_ROWS = 10_000
BOX_PROBE_COUNT = 8
MAX_BOX_EXTENT = 1.05  # Of the image size. Annotators overshoot the edge by less.
MIN_AMBIGUOUS_IMAGE_SIDE = 200  # In a smaller image, boxes that all lie within 100 pixels are unremarkable.


class Manifest:
    """A table with its path and box columns located. Its rows can be read once."""

    def __init__(self, table: Table, directory: Path, reading: Reading) -> None:
        """`directory` is where the table's paths start, unless `reading.root` is set."""
        self.table, self.reading = table, reading
        self.warnings: list[str] = []
        self.path_column = table.require_column(get_path_column_names(reading.path_column), "--path-column")

        rows = table.iterate_rows()
        first_chunk = list(islice(rows, CHUNK_ROWS))
        if not first_chunk:
            raise PartnetError(f"{table.name}: there are no rows below the header.")
        self.first_rows = [row for _, row in first_chunk]
        self._rows = chain(first_chunk, rows)

        base_directory = Path(reading.root).expanduser() if reading.root else directory
        # A directory column is part of the paths only if that leads to the files.
        directory_columns = [
            name for name in find_known_columns(table.header, DIRECTORY_COLUMNS) if name != self.path_column
        ]
        for directory_column in (*directory_columns, None):
            self._directory_column = directory_column
            cells = list(filter(None, map(self._get_path_cell, self.first_rows)))
            self.matcher = fit_path_matcher(cells, [base_directory], table.name)
            self.first_file = next(filter(None, (self.matcher.find_file(normalize_path(cell)) for cell in cells)), None)
            if self.first_file:
                break
        self._first_cell = cells[0] if cells else ""
        if self.matcher.prefix or self.matcher.directories != (base_directory,):
            directories = " and ".join(map(str, self.matcher.directories))
            subject = f"the paths below {self.matcher.prefix}" if self.matcher.prefix else "its paths"
            self.warnings.append(f"{table.name}: {subject} are read from {directories}.")
        self.box_format = find_box_format(table.header, self.first_rows)

    def stream_samples(self) -> Iterator[Sample]:
        """Yield every row without label or split. A chunk's errors are raised before its rows are yielded."""
        self.check_files()
        self._check_boxes()
        return chain.from_iterable(iter(self._read_unlabelled_chunk, []))

    def read_dataset(self, default_split: Split = "train") -> Dataset:
        """Read the labelled rows. An invalid row goes into the result's `errors`."""
        name = self.table.name
        self.check_files()
        self._check_boxes()
        split_columns = find_split_columns(self.table, self.first_rows, self.reading.split_column)
        label_columns = self.find_label_columns()

        samples, errors, unlabelled_count, identifier = [], [], 0, FileIdentifier()
        first_mentions: dict[tuple[str, Box | None], tuple[int, Sample]] = {}
        for number, row in self._rows:
            try:
                labels = label_columns.parse(row)
                unlabelled_count += not labels
                for label, box in labels:
                    split = parse_row_split(row, split_columns) if split_columns else default_split
                    sample = Sample(self.resolve_path(row), label, split, box or self._parse_box(row), row)
                    key = identifier.get_key(sample.name), sample.box
                    first_number, first = first_mentions.setdefault(key, (number, sample))
                    if first is sample:
                        samples.append(sample)
                    else:
                        _check_repeated_row(sample, first, first_number)
            except ValueError as error:
                errors.append(f"{name}, row {number}: {error}")

        warnings = list(self.warnings)
        if len(label_columns.columns) == 1 and not self.table.find_column(self.reading.label_column):
            warnings.append(f"{name}: the column {label_columns.columns[0]} is read as the label.")
        if split_columns and split_columns != [self.table.find_column(self.reading.split_column or "split")]:
            warnings.append(f"{name}: the column {' and '.join(split_columns)} is read as the split.")
        if unlabelled_count:
            hint = " Label them with 'partnet review'." if label_columns.status_column else ""
            warnings.append(f"{name}: skipped {unlabelled_count:,} rows that are unreviewed or unlabelled.{hint}")
        return Dataset(samples, warnings, errors)

    def find_label_columns(self) -> LabelColumns:
        used_columns = [self.path_column, *find_split_columns(self.table, self.first_rows, self.reading.split_column)]
        used_columns += self.box_format.columns if self.box_format else ()
        return find_label_columns(self.table, self.first_rows, self.reading.label_column, used_columns)

    def resolve_path(self, row: Row) -> str:
        return self.matcher.resolve(self._get_path_cell(row))

    def check_files(self) -> None:
        """Raise if no image of the first chunk exists."""
        name = self.table.name
        if self.first_file is None and is_url(self._first_cell):
            raise PartnetError(
                f"{name}: the column {self.path_column} holds URLs, such as {self._first_cell}. "
                "partnet does not download images: download them first, and list their paths in a column."
            )
        if self.first_file is None and self._first_cell:
            raise PartnetError(
                f"{name}: none of the images in its column {self.path_column} exists, such as "
                f"{self.matcher.resolve(self._first_cell)[:300]}. Paths start from --root, or else from the "
                "manifest's directory. Name another column with --path-column."
            )

    def _check_boxes(self) -> None:
        """Raise if the unit or the layout of the boxes is doubtful."""
        if self.box_format is None:
            return
        name = self.table.name
        columns = ", ".join(self.box_format.columns)
        if self.box_format.may_be_percent or self.box_format.layout == "size":
            probes = self._probe_boxes()
            if self.box_format.may_be_percent and any(max(size) > MIN_AMBIGUOUS_IMAGE_SIDE for _, size in probes):
                raise PartnetError(
                    f"{name}: the unit of the boxes is ambiguous: no value is above 100, so they may be percentages "
                    f"or pixels. Add _percent or _px to each of these column names: {columns}."
                )
            if 2 * sum(_is_overrunning(box, size) for box, size in probes) > max(2, len(probes)):
                raise PartnetError(
                    f"{name}: read as left, top, width and height, most boxes in {columns} overrun their images. "
                    "For corners, use the columns x1, y1, x2, y2; for centers, x_center, y_center, width, height."
                )
        unit = ", in percent" if self.box_format.unit == "percent" else ""
        self.warnings.append(f"{name}: the columns {columns} are read as boxes{unit}.")

    def _probe_boxes(self) -> list[tuple[Box, Size]]:
        """Return a few of the boxes, each with the size of its image."""
        probes = []
        for row in self.first_rows[:: 1 + len(self.first_rows) // BOX_PROBE_COUNT]:
            with suppress(ValueError, PhotoError):
                if box := self._parse_box(row):
                    probes.append((box, decode_image(self.resolve_path(row), lambda size: 0.01).size))
        return probes

    def _read_unlabelled_chunk(self) -> list[Sample]:
        samples, errors = [], []
        for number, row in islice(self._rows, CHUNK_ROWS):
            try:
                samples.append(Sample(self.resolve_path(row), box=self._parse_box(row), columns=row))
            except ValueError as error:
                errors.append(f"{self.table.name}, row {number}: {error}")
        if errors:
            raise PartnetError(format_list(errors))
        return samples

    def _get_path_cell(self, row: Row) -> str:
        cell = row[self.path_column].strip()
        directory = row[self._directory_column].strip() if self._directory_column else ""
        if not directory or not cell or "/" in cell or "\\" in cell:
            return cell
        # In some tables, that column holds the whole path.
        return directory if directory.endswith(cell) and os.path.splitext(cell)[1] else f"{directory}/{cell}"  # noqa: PTH122

    def _parse_box(self, row: Row) -> Box | None:
        return self.box_format.parse(row) if self.box_format else None


def _is_overrunning(box: Box, image_size: Size) -> bool:
    return box[2] > MAX_BOX_EXTENT * image_size[0] or box[3] > MAX_BOX_EXTENT * image_size[1]


def _check_repeated_row(sample: Sample, first: Sample, first_number: int) -> None:
    for kind, value, first_value in (("labels", sample.label, first.label), ("splits", sample.split, first.split)):
        if not are_same_label(value, first_value):
            raise ValueError(
                f"{sample.name} has two {kind}: '{value}' here and '{first_value}' in row {first_number}. Keep one."
            )
