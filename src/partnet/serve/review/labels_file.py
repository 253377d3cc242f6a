"""The labels file: a manifest that `train` reads, and that a person may edit in a spreadsheet.

The file is the only record of the decisions. `label` holds only what a person chose; proposals have their own columns.
All other cells, columns and rows are written back as they were read.
"""

import csv
import logging
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from partnet.data.box_columns import find_box_format
from partnet.data.columns import PROPOSED_LABEL_COLUMN, REVIEW_STATUS_COLUMN, normalize_column_name
from partnet.data.labels import parse_label
from partnet.data.paths import FileIdentifier, PathMatcher
from partnet.data.samples import Box, Sample, normalize_text
from partnet.data.table import read_table
from partnet.errors import PartnetError
from partnet.files import atomic_write, check_writable_directory, remove_stale_temporaries
from partnet.inference.writers import format_cell

logger = logging.getLogger(__name__)

PATH, LABEL, STATUS = "path", "label", REVIEW_STATUS_COLUMN
PROPOSAL, CONFIDENCE, ORIGINAL_LABEL = PROPOSED_LABEL_COLUMN, "proposed_confidence", "original_label"
REQUIRED_COLUMNS = (PATH, LABEL, STATUS, PROPOSAL, CONFIDENCE)
BOX_COLUMNS = ("left", "top", "right", "bottom")
STATUS_VALUES = ("", "unreviewed", "reviewed", "skipped")
SETTLE_SECONDS = 0.3

type Status = Literal["unreviewed", "reviewed", "skipped"]
type SampleKey = tuple[str, tuple[float, ...]]
type Row = dict[str, str]  # By normalized column name.


@dataclass(frozen=True, slots=True)
class Decision:
    label: str = ""
    skipped: bool = False

    @property
    def status(self) -> Status:
        return "reviewed" if self.label else "skipped" if self.skipped else "unreviewed"


@dataclass(slots=True)
class Entry:
    """One sample's decision, and its rows. A person may have duplicated a row."""

    decision: Decision = Decision()
    rows: list[Row] = field(default_factory=list)
    proposal: tuple[str, float] | None = None

    def is_untouched(self) -> bool:
        """Return whether the rows record no decision. Clearing a label in a spreadsheet leaves `reviewed` behind."""
        return self.decision == Decision() and all(row[_STATUS] in ("", "unreviewed") for row in self.rows)


def get_sample_key(path: str, box: Box | None) -> SampleKey:
    """Identify a sample however its path is spelled, and however a spreadsheet rounds its box."""
    return _file_identifier.get_key(os.path.abspath(path)), tuple(round(float(value), 4) for value in box or ())


_file_identifier = FileIdentifier()
_PATH, _LABEL, _STATUS, _PROPOSAL, _CONFIDENCE = map(normalize_column_name, REQUIRED_COLUMNS)


class LabelsFile:
    """The content of the file at `path`, as it was last read or saved."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() != ".csv":
            raise PartnetError(f"{path}: the name of the labels file must end in .csv.")
        check_writable_directory(path.resolve().parent)
        remove_stale_temporaries(path.resolve().parent, path.resolve().name)
        self.path = path
        self._signature: tuple[int, int, int] | None
        self._directory = os.path.realpath(path.parent)
        self._load()
        labelled_files = (file for (file, _), entry in self.entries.items() if entry.decision.label)
        if missing_files := [file for file in labelled_files if not os.path.exists(file)]:
            logger.warning(
                f"{path}: {len(missing_files):,} labelled images are missing, such as {missing_files[0]}. Their rows "
                "are kept. If the images or this file were moved, correct the path column."
            )

    def reload_if_modified(self) -> bool:
        """Read the file again if another program has changed it, and return whether it was read.

        A spreadsheet may save by deleting or truncating the file first. So this waits until the file stops changing,
        and keeps the previous content if the file is then missing or empty.
        """
        previous_signature = self._signature
        while (signature := self._read_signature()) != previous_signature:
            previous_signature = signature
            time.sleep(SETTLE_SECONDS)
        if signature == self._signature:
            return False
        if not signature or not signature[0]:
            self._signature = signature
            return False
        self._load()
        return True

    def _load(self) -> None:
        """Read the file if it exists. After an error, the previous content remains."""
        signature = self._read_signature()
        header: list[str] = []
        rows: list[Row] = []
        entries: dict[SampleKey, Entry] = {}
        delimiter, preamble = ",", []
        if signature and signature[0]:
            table = read_table(self.path, PATH)
            if not all(map(table.find_column, (PATH, LABEL, STATUS))):
                raise PartnetError(
                    f"{self.path}: this file exists, and lacks one of the columns {PATH}, {LABEL} and {STATUS} that "
                    "review writes. Restore the column, or choose another -o. To review a manifest, give it as PHOTOS."
                )
            header, delimiter, preamble = table.header, table.delimiter, table.preamble
            keys = [normalize_column_name(table.find_column(name) or name) for name in header]  # Raises for duplicates.
            # Paths are never rebased, since another memory card may have the same file names as a missing one.
            box_format, matcher = find_box_format(header, table.rows.values()), PathMatcher(Path(self._directory))
            for number, cells in table.rows.items():
                rows.append(row := dict(zip(keys, cells.values(), strict=True)))
                if not row[_PATH].strip():
                    continue  # A note or a total.
                try:
                    key = get_sample_key(matcher.resolve(row[_PATH]), box_format.parse(cells) if box_format else None)
                    _merge_row(entries.setdefault(key, Entry()), row)
                except ValueError as error:
                    raise PartnetError(f"{self.path}, row {number}: {error}") from error
        self.entries, self._rows, self._signature = entries, rows, signature
        self._delimiter, self._preamble = delimiter, preamble
        self._header = {normalize_column_name(name): name for name in header}
        for name in REQUIRED_COLUMNS:
            self._header.setdefault(normalize_column_name(name), name)

    def add_sample(self, key: SampleKey, sample: Sample, columns: Mapping[str, str]) -> Entry:
        """Return the entry of `key`, appending a row with the extra `columns` if the file has none."""
        if key not in self.entries:
            cells = {name: format_cell(value) for name, value in columns.items()}
            if sample.box:
                cells = dict(zip(BOX_COLUMNS, (repr(float(value)) for value in sample.box), strict=True)) | cells
            for name in cells:
                self._header.setdefault(normalize_column_name(name), format_cell(name))
            row = {normalize_column_name(name): cell for name, cell in cells.items()}
            self._rows.append(row := row | {_PATH: self._format_path(sample.name), _STATUS: ""})
            self.entries[key] = Entry(rows=[row])
        return self.entries[key]

    def save(self) -> None:
        """Replace the file atomically and durably."""
        for entry in self.entries.values():
            _update_rows(entry)
        keys = list(self._header)
        with (
            atomic_write(self.path) as temporary_path,
            temporary_path.open("w", encoding="utf-8-sig", newline="") as file,  # Excel needs the byte-order mark.
        ):
            writer = csv.writer(file, delimiter=self._delimiter)
            writer.writerows([*self._preamble, self._header.values()])
            writer.writerows(map(row.get, keys) for row in self._rows)
            file.flush()
            os.fsync(file.fileno())
            if self._read_signature() != self._signature:
                raise PartnetError(f"{self.path}: another program changed the file while it was being saved.")
        self._signature = self._read_signature()

    def _read_signature(self) -> tuple[int, int, int] | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ino

    def _format_path(self, path: str) -> str:
        absolute = Path(os.path.realpath(Path(path).parent), Path(path).name)
        if absolute.drive != Path(self._directory).drive:
            return absolute.as_posix()
        relative = os.path.relpath(absolute, self._directory).replace(os.sep, "/")
        # The prefix keeps a leading space, and keeps a spreadsheet from reading the path as a formula.
        return relative if relative[0].isalnum() or relative.startswith("../") else f"./{relative}"


def normalize_label(text: str) -> str:
    """Return `text` as it will be read back from the file. Raises `ValueError` if it cannot be a label."""
    return text and parse_label(format_cell(normalize_text(text)))


def can_store_path(path: str) -> bool:
    """Return whether a manifest can name `path`. Manifests are UTF-8, trim cells and read `\\` as a separator."""
    return path.encode(errors="replace").decode().rstrip(' "') == path and "\\" not in path.replace(os.sep, "/")


def _merge_row(entry: Entry, row: Row) -> None:
    status, cell = normalize_text(row[_STATUS]).casefold(), row[_LABEL]
    if status == "reviewed" and not normalize_text(cell):
        cell = row.get(_PROPOSAL, "")  # Reviewed rows are saved without a proposal, so a person accepted this one.
    label = parse_label(cell) if normalize_text(cell) else ""
    if label and entry.decision.label not in ("", label):
        raise ValueError(
            f"{row[_PATH]} has two labels: '{label}' here and '{entry.decision.label}' in an earlier row. Keep one."
        )
    if not entry.decision.label:
        entry.decision = Decision(label, skipped=not label and status not in ("", "unreviewed", "reviewed"))
    entry.rows.append(row)


def _update_rows(entry: Entry) -> None:
    decision = entry.decision
    for row in entry.rows:
        row[_LABEL] = decision.label and format_cell(decision.label)
        if row[_STATUS].strip().casefold() in STATUS_VALUES:  # Any other text is a person's note.
            row[_STATUS] = decision.status
        if decision.label:
            row[_PROPOSAL] = row[_CONFIDENCE] = ""
        elif entry.proposal:
            row[_PROPOSAL], row[_CONFIDENCE] = format_cell(entry.proposal[0]), f"{entry.proposal[1]:.2f}"
