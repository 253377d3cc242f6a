"""Writing prediction records as CSV or JSON lines."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from partnet.data.columns import find_column
from partnet.evaluation.scoring import Record
from partnet.output_files import write_output

TABLE_SUFFIXES = (".csv", ".jsonl")
PREDICTION_COLUMNS = ("label", "confidence", "calibrated", "unfamiliar", "runner_up", "runner_up_confidence")
FORMULA_PREFIXES = tuple("=+-@\t\r")

type Row = dict[str, Any]


def write_records(path: Path, records: Iterable[Record], *, overwrite: bool = False) -> None:
    """Write CSV or JSON lines, as the suffix of `path` says. CSV iterates over `records` twice."""
    if path.suffix.lower() == ".csv":
        write_rows(path, *tabulate_records(records), overwrite=overwrite)
        return
    with write_output(path, overwrite=overwrite) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def write_rows(path: Path, columns: Sequence[str], rows: Iterable[Row], *, overwrite: bool = False) -> None:
    # Excel reads a file as UTF-8 only if it starts with a byte-order mark.
    with (
        write_output(path, overwrite=overwrite) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        write_csv(file, columns, rows)


def format_cell(value: Any) -> Any:
    """Lower-case a boolean, and put an apostrophe before text that a spreadsheet would evaluate as a formula."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_PREFIXES):
        is_number = value[0] in "+-" and value[1:].replace(",", ".").replace(".", "", 1).isdecimal()
        return value if is_number else f"'{value}"
    return value


def write_csv(
    file: TextIO, columns: Sequence[str], rows: Iterable[Row], format_value: Callable[[Any], Any] = format_cell
) -> None:
    writer = csv.writer(file)
    writer.writerow(map(format_value, columns))
    writer.writerows([format_value(row.get(column)) for column in columns] for row in rows)


def tabulate_records(records: Iterable[Record]) -> tuple[list[str], Iterator[Row]]:
    """Return the columns and the rows of one table. This iterates over `records` twice.

    The manifest's columns come first. A prediction column whose name they use gets the prefix `predicted_`.
    """
    input_columns: Row = {}
    output_columns: Row = {}
    for record in records:
        input_columns |= _get_input_cells(record)
        output_columns |= _get_output_cells(record)
    names = {}
    for name in sorted(output_columns, key=lambda name: (name != "box", name == "error", name == "skipped")):
        names[name] = get_unused_column_name(input_columns, name)
    rows = (
        {**_get_input_cells(record), **{names[name]: value for name, value in _get_output_cells(record).items()}}
        for record in records
    )
    return [*input_columns, *names.values()], rows


def to_csv_row(record: Record) -> Row:
    return next(tabulate_records([record])[1])


def get_unused_column_name(columns: Iterable[str], name: str) -> str:
    while find_column(columns, name):
        name = f"predicted_{name}"
    return name


def _get_input_cells(record: Record) -> Mapping[str, Any]:
    return record.get("columns") or {"path": record["path"]}


def _get_output_cells(record: Record) -> Row:
    cells: Row = {name: record[name] for name in ("true_label", "photos", "voted") if name in record}
    if "box" in record:
        cells["box"] = " ".join(f"{side:g}" for side in record["box"])
    cells |= {name: record.get(name) for name in PREDICTION_COLUMNS}
    if record.get("needs_review") is not None:
        cells["needs_review"] = record["needs_review"]
    cells |= {name: record[name] for name in ("taxon", "taxon_rank", "taxon_confidence") if name in record}
    for part in record.get("parts", []):
        prefix = f"part{part['number']}"
        cells[f"{prefix}_box"] = " ".join(map(str, part["box"]))
        cells |= {f"{prefix}_{name}": part[name] for name in ("label", "share", "present")}
    if "other_shares" in record:
        cells["other_share"] = round(sum(record["other_shares"].values()), 6)
    if "skipped" in record:
        cells["skipped"] = record["skipped"]
    cells["error"] = record.get("error")
    return cells
