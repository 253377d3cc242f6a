"""Tables as spreadsheets save them: any usual delimiter or a workbook, empty rows, a title above the header."""

import csv
import datetime
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from partnet.data.columns import PATH_COLUMNS, find_column, find_known_columns
from partnet.data.delimited_text import parse_records
from partnet.data.formats import IMAGE_SUFFIXES, WORKBOOK_SUFFIXES
from partnet.data.samples import normalize_text
from partnet.errors import PartnetError, format_list
from partnet.files import check_reachable, read_text

DELIMITERS = ",;\t|"
MAX_HEADER_ROW = 50
HEADER_SEARCH_CHARACTERS = 1_000_000
IMAGE_NAME = re.compile(rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)

type Row = dict[str, str]
type RecordReader = Callable[[], Iterable[list[str]]]


@dataclass(frozen=True)
class Table:
    name: str  # The file's path, or a description of a table in memory.
    header: list[str]
    read_records: RecordReader  # Returns the cells of every row below the header.
    first_row_number: int = 2  # As a spreadsheet shows it.
    delimiter: str = ","
    preamble: list[list[str]] = field(default_factory=list)  # The rows above the header.

    @cached_property
    def rows(self) -> dict[int, Row]:
        """Every row, by its number."""
        return dict(self.iterate_rows())

    def iterate_rows(self) -> Iterator[tuple[int, Row]]:
        """Yield each row with its number, skipping empty rows and repeats of the header."""
        header, width, number = self.header, len(self.header), self.first_row_number - 1
        try:
            for number, cells in enumerate(self.read_records(), self.first_row_number):
                text = "".join(cells)
                if not normalize_text(text):
                    continue
                if normalize_text(cells[0]) in (header[0], "") and _make_header(cells) == header:
                    continue
                if "\n" in text:
                    self._check_multiline_cells(number, cells)
                if len(cells) > width and normalize_text("".join(cells[width:])):
                    raise PartnetError(
                        f"{self.name}, row {number}: it has more cells than the header has names. "
                        f"Name the extra column, or put quotes around a cell that contains {self.delimiter!r}."
                    )
                yield number, dict(zip(header, cells + [""] * (width - len(cells)), strict=False))
        except csv.Error as error:
            raise PartnetError(f"{self.name}, row {number + 1}: a quote is misplaced ({error}).") from error

    def find_column(self, *alternatives: str) -> str | None:
        """Return the header's spelling of the first of `alternatives` that it has."""
        for column in find_known_columns(self.header, alternatives):
            if len(matches := find_column(self.header, column)) > 1:
                raise PartnetError(
                    f"{self.name}: {len(matches)} columns are named '{matches[0]}'. Rename or remove one."
                )
            return column
        return None

    def require_column(self, alternatives: Sequence[str], option: str) -> str:
        if (column := self.find_column(*alternatives)) is None:
            raise PartnetError(
                f"{self.name}: no column is named '{alternatives[0]}'. "
                f"Name one of these with {option}: {', '.join(self.header)}."
            )
        return column

    def _check_multiline_cells(self, number: int, cells: list[str]) -> None:
        """Two stray quotes are valid CSV, and turn the rows between them into one cell."""
        for line in (line for cell in cells for line in cell.split("\n")[1:]):
            if line.count(self.delimiter) >= max(1, len(self.header) - 1) and IMAGE_NAME.search(line):
                raise PartnetError(
                    f"{self.name}, row {number}: a quote is misplaced: its cell takes in the row '{line[:80]}'. "
                    "Remove the quote, or double it."
                )


def get_path_column_names(path_column: str) -> Sequence[str]:
    """Return the names that stand for `path_column`: the usual ones for the default, otherwise only itself."""
    return PATH_COLUMNS if path_column == PATH_COLUMNS[0] else [path_column]


def read_table(path: Path, path_column: str) -> Table:
    """Read the table whose header is the row that names `path_column`. Rows are parsed on demand."""
    is_workbook = path.suffix.lower() in WORKBOOK_SUFFIXES
    if is_workbook:
        readers = leading_readers = read_sheets(path)
    else:
        text = read_text(path)
        if "\0" in text:
            raise PartnetError(f"{path}: the file is not UTF-8 text. Save it again as 'CSV UTF-8'.")
        readers = {delimiter: partial(parse_records, text, delimiter) for delimiter in DELIMITERS}
        leading_text = text[:HEADER_SEARCH_CHARACTERS]
        leading_readers = {
            delimiter: partial(parse_records, leading_text, delimiter, False) for delimiter in DELIMITERS
        }
    leading_records = {key: list(islice(read(), MAX_HEADER_ROW)) for key, read in leading_readers.items()}

    candidates = [
        (key, index)
        for key, records in leading_records.items()
        for index, cells in enumerate(records)
        if find_known_columns(cells, get_path_column_names(path_column))
    ]
    if not candidates:
        first_row = max((records[0] for records in leading_records.values() if records), key=len, default=[])
        raise PartnetError(
            f"{path}: no header row has a column named '{path_column}'. Add one, or name the column that holds the "
            f"image paths with --path-column. The first row is: {format_list([cell[:40] for cell in first_row], ', ')}"
        )
    if is_workbook and len(sheet_names := list(dict(candidates))) > 1:
        raise PartnetError(f"{path}: several sheets list images ({', '.join(sheet_names)}). Save one as 'CSV UTF-8'.")
    # A title can contain the name too, so the widest candidate is the header.
    key, index = max(candidates, key=lambda candidate: len(_make_header(leading_records[candidate[0]][candidate[1]])))
    header = _make_header(leading_records[key][index])
    _check_unique_names(str(path), header)
    return Table(
        str(path),
        header,
        lambda: islice(readers[key](), index + 1, None),
        first_row_number=index + 2,
        delimiter="," if is_workbook else key,
        preamble=leading_records[key][:index],
    )


def is_dataframe(value: object) -> bool:
    """Recognize a pandas DataFrame without importing pandas."""
    return hasattr(value, "itertuples") and hasattr(value, "columns")


def convert_dataframe(dataframe: Any) -> Table:
    """Wrap a pandas DataFrame. Its rows are numbered as by `iloc`."""
    header = [normalize_text(str(name)) for name in dataframe.columns]
    _check_unique_names("The DataFrame", header)
    values = dataframe.astype(object).where(dataframe.notna(), None)

    def read_records() -> Iterator[list[str]]:
        return (list(map(format_cell, row)) for row in values.itertuples(index=False, name=None))

    return Table("The DataFrame", header, read_records, first_row_number=0)


def make_table(name: str, rows: list[Row]) -> Table:
    """Wrap rows in memory. A row may lack columns that others have."""
    header = list(dict.fromkeys(column for row in rows for column in row))
    return Table(name, header, lambda: ([row.get(column, "") for column in header] for row in rows))


def format_cell(value: object) -> str:
    """Return a typed value as a CSV file would hold it. Workbooks and pandas store the label 7 as the float 7.0."""
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value.isoformat(" ") if isinstance(value, datetime.datetime) else str(value)


def read_sheets(path: Path) -> dict[str, RecordReader]:
    import python_calamine

    def format_records(rows: Sequence[Sequence[object]]) -> Iterator[list[str]]:
        return (list(map(format_cell, row)) for row in rows)

    check_reachable(path)
    try:
        with python_calamine.CalamineWorkbook.from_path(path) as workbook:
            sheets = {
                sheet.name: workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
                for sheet in workbook.sheets_metadata
                if sheet.visible == python_calamine.SheetVisibleEnum.Visible
                and sheet.typ == python_calamine.SheetTypeEnum.WorkSheet
            }
        return {name: partial(format_records, sheet.to_python(skip_empty_area=False)) for name, sheet in sheets.items()}
    except (python_calamine.CalamineError, OSError) as error:
        raise PartnetError(f"{path}: the workbook cannot be read ({error}). Save the sheet as 'CSV UTF-8'.") from error


def _make_header(cells: list[str]) -> list[str]:
    names = [normalize_text(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return [name or f"column {number}" for number, name in enumerate(names, 1)]


def _check_unique_names(table_name: str, header: list[str]) -> None:
    for name, count in Counter(header).items():
        if count > 1:
            raise PartnetError(f"{table_name}: {count} columns are named '{name}'. Rename or remove one.")
