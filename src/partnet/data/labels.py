"""Labels and splits in manifest rows: which columns hold them, and how their cells are read."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from partnet.data.columns import (
    LABEL_COLUMNS,
    PROPOSED_LABEL_COLUMN,
    REVIEW_STATUS_COLUMN,
    SPLIT_COLUMNS,
    SPLIT_FLAG_COLUMNS,
    find_column,
    find_known_columns,
)
from partnet.data.samples import Box, Dataset, Split, clip_fractional_box, normalize_text, parse_split
from partnet.data.table import Row, Table
from partnet.errors import format_list

SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"}
BOOLEANS = dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True)
BOOLEANS |= dict.fromkeys(["false", "f", "no", "n", "0", "0.0"], False)
ONE_HOT_VALUES = {"0": False, "0.0": False, "1": True, "1.0": True}
UNLABELED_CLASS = "unlabeled"  # Roboflow's one-hot column for images without a class.
ESCAPED_FORMULA = re.compile(r"'(?= *[=+\-@])")
# Autocorrect replaces straight quotes and hyphens with these.
TYPOGRAPHIC_CHARACTERS = str.maketrans("\u2018\u2019\u02bc\u201c\u201d\u2010\u2013\u2014", "'''\"\"---")
MIN_CASELESS_LENGTH = 3  # Shorter labels, such as letters of an alphabet, can differ in case alone.


@dataclass(frozen=True)
class LabelColumns:
    """One column of class names, or one column of 0 and 1 for each class."""

    columns: list[str]
    status_column: str | None = None  # Set for a file that `partnet review` wrote.
    proposal_column: str | None = None

    def parse(self, row: Row) -> list[tuple[str, Box | None]]:
        """Return the row's labels, each with the box that its cell gives. An unlabelled row to skip has none."""
        if len(self.columns) > 1:
            return self._parse_one_hot(row)
        cell = row[self.columns[0]]
        if self.status_column and not normalize_text(cell):
            # In a spreadsheet, setting the status to "reviewed" accepts the proposal.
            is_accepted = normalize_text(row[self.status_column]).casefold() == "reviewed"
            cell = row[self.proposal_column] if is_accepted and self.proposal_column else ""
            if not normalize_text(cell):
                return []
        return _parse_label_studio_cell(cell) if cell.startswith(('[{"', '{"')) else [(parse_label(cell), None)]

    def _parse_one_hot(self, row: Row) -> list[tuple[str, Box | None]]:
        flags = [ONE_HOT_VALUES.get(row[column].strip()) for column in self.columns]
        labels = [column for column, flag in zip(self.columns, flags, strict=True) if flag]
        if None in flags or len(labels) > 1:
            raise ValueError("exactly one class column must be 1 and the others 0: an image has one label.")
        return [(label, None) for label in labels if label.casefold() != UNLABELED_CLASS]


def parse_label(cell: str) -> str:
    """Return the label in a cell. Raises `ValueError` if it is blank or a spreadsheet's error value."""
    label = normalize_text(cell).replace("\xa0", " ")  # Text pasted from a web page has no-break spaces.
    if not label or label in SPREADSHEET_ERRORS:
        raise ValueError(f"the label is {label or 'blank'}. Fill it in, or remove the row.")
    return label[1:] if ESCAPED_FORMULA.match(label) else label


def find_label_columns(table: Table, rows: Sequence[Row], label_column: str, used: Sequence[str]) -> LabelColumns:
    """Find `label_column` or, if the default is absent, another usual name or one-hot columns other than `used`."""
    if table.find_column(label_column) is None and label_column == LABEL_COLUMNS[0]:
        flag_columns = [
            column
            for column in table.header
            if column not in used and all(row[column].strip() in ONE_HOT_VALUES for row in rows)
        ]
        one_hot_row_count = sum(sum(ONE_HOT_VALUES[row[name].strip()] for name in flag_columns) == 1 for row in rows)
        alternatives = [name for name in find_known_columns(table.header, LABEL_COLUMNS) if name not in used]
        if len(alternatives) == 1:
            return LabelColumns(alternatives)
        is_whole_table = len(flag_columns) >= len(table.header) - len(used) - 1
        if not alternatives and len(flag_columns) > 1 and is_whole_table and 2 * one_hot_row_count > len(rows):
            return LabelColumns(flag_columns)
    return LabelColumns(
        [table.require_column([label_column], "--label-column")],
        table.find_column(REVIEW_STATUS_COLUMN),
        table.find_column(PROPOSED_LABEL_COLUMN),
    )


def find_split_columns(table: Table, rows: Sequence[Row], split_column: str | None) -> list[str]:
    """Find `split_column` or, by default, a column of split names or else the boolean columns such as `is_valid`."""
    if split_column:
        return [table.require_column([split_column], "--split-column")]
    if column := table.find_column(SPLIT_COLUMNS[0]):
        return [column]
    # The other names have other meanings too, so the values must agree.
    for column in find_known_columns(table.header, SPLIT_COLUMNS):
        if 2 * sum(bool(parse_split(row[column])) for row in rows) > len(rows):
            return [column]
    flag_columns = find_known_columns(table.header, SPLIT_FLAG_COLUMNS)
    return [name for name in flag_columns if 2 * sum(_parse_boolean(row[name]) is not None for row in rows) > len(rows)]


def parse_row_split(row: Row, columns: Sequence[str]) -> Split:
    """Return the split that `columns` give a row. Of several flags, the first that holds the row out decides."""
    for column in columns:
        split = parse_split(row[column])
        if split is None:
            flag_names = find_column(SPLIT_FLAG_COLUMNS, column)
            flag = _parse_boolean(row[column])
            if not flag_names or flag is None:
                expected = "true or false" if flag_names else "train, validation or test"
                raise ValueError(f"the split is '{row[column]}' in the column {column}. Write {expected}.")
            split = SPLIT_FLAG_COLUMNS[flag_names[0]][not flag]
        if split != "train":
            return split
    return "train"


def merge_label_spellings(dataset: Dataset) -> Dataset:
    """Give one spelling to a label that a spreadsheet wrote in several, such as 7 and 7.0, or Wren and wren."""
    counts = Counter(sample.label for sample in dataset.samples)
    spellings = defaultdict(list)
    for label, _ in counts.most_common():
        spellings[_fold_label(label)].append(label)
    variants = {key: labels for key, labels in spellings.items() if len(labels) > 1}
    # The commonest spelling is kept, or for a number the one without decimals.
    replacements = {
        label: key if key.isdecimal() else labels[0] for key, labels in variants.items() for label in labels
    }

    errors = [
        f"The labels '{key}' and '{short}' may be one class, since spreadsheets drop leading zeros. "
        "Write them alike, or rename one."
        for key in spellings
        if key.isdecimal() and (short := key.lstrip("0") or "0") != key and short in spellings
    ]
    if not variants:
        return replace(dataset, errors=dataset.errors + errors)
    merged = [f"{' and '.join(map(repr, labels))} as '{replacements[labels[0]]}'" for labels in variants.values()]
    return Dataset(
        [
            replace(item, label=replacements[item.label]) if item.label in replacements else item
            for item in dataset.samples
        ],
        [*dataset.warnings, f"Read different spellings as one class: {format_list(merged, '; ')}."],
        dataset.errors + errors,
    )


def are_same_label(first: str, second: str) -> bool:
    return first == second or _fold_label(first) == _fold_label(second)


def _fold_label(label: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", label).translate(TYPOGRAPHIC_CHARACTERS).split())
    text = re.sub(r"^(\d+)[.,]0+$", r"\1", text)
    return text.casefold() if len(text) >= MIN_CASELESS_LENGTH else text


def _parse_boolean(cell: str) -> bool | None:
    return BOOLEANS.get(normalize_text(cell).casefold())


def _parse_label_studio_cell(cell: str) -> list[tuple[str, Box | None]]:
    """Read a choice, a taxonomy path or labelled rectangles, which Label Studio exports as JSON in a cell."""
    labels: list[tuple[str, Box | None]] = []
    try:
        value = json.loads(cell)
        for result in value if isinstance(value, list) else [value]:
            (label,) = (
                result.get("rectanglelabels") or result.get("choices") or [path[-1] for path in result["taxonomy"]]
            )
            box = None
            if "rectanglelabels" in result:
                x, y, width, height = (result[key] / 100 for key in ("x", "y", "width", "height"))
                box = clip_fractional_box((x, y, x + width, y + height))
            if result.get("rotation"):
                raise ValueError("rotated rectangle")
            labels.append((parse_label(label), box))
    except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError("the label cell must hold one choice, or upright rectangles with one label each.") from error
    return labels
