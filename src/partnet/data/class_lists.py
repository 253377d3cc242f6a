"""Files that name a model's classes: a list of allowed classes, and a taxonomy."""

import difflib
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

from partnet.data.columns import MISSING_VALUES, find_known_columns
from partnet.data.delimited_text import parse_records
from partnet.data.formats import WORKBOOK_SUFFIXES
from partnet.data.samples import normalize_text
from partnet.data.table import DELIMITERS, read_sheets
from partnet.errors import PartnetError, format_list
from partnet.files import read_text

logger = logging.getLogger(__name__)

NON_RANK_COLUMNS = ("id", "note", "notes", "remark", "remarks", "comment", "comments", "author", "authority")
MIN_MISSPELLING_SIMILARITY = 0.9
MAX_SPELLING_COMPARISONS = 1_000_000

type Rows = dict[int, list[str]]  # The cells of each nonempty row, by row number.


@dataclass(frozen=True)
class Taxonomy:
    """The ancestors of each class. Pydantic can store it as a field."""

    ranks: tuple[str, ...]  # The rank of the classes themselves, then ever coarser ranks.
    ancestors: dict[str, tuple[str, ...]]  # By class, a taxon for each of `ranks[1:]`, or "" where it has none.

    def get_taxon(self, class_name: str, rank_index: int) -> str:
        """Return the taxon of a class at `ranks[rank_index]`, or "" if it has none."""
        if rank_index == 0:
            return class_name
        return self.ancestors[class_name][rank_index - 1] if class_name in self.ancestors else ""


class ClassNameMatcher:
    """Finds the class that a typed name means, ignoring letter case and spacing where that is unambiguous."""

    def __init__(self, class_names: Sequence[str]) -> None:
        counts = Counter(map(_fold_name, class_names))
        self._exact = set(class_names)
        self._folded = {key: name for name in class_names if counts[key := _fold_name(name)] == 1}

    def match(self, text: str) -> str | None:
        return text if text in self._exact else self._folded.get(_fold_name(text))


def read_class_list(path: Path, class_names: Sequence[str]) -> list[str]:
    """Read one class per line, or the column of a table that names the most of `class_names`."""
    matcher = ClassNameMatcher(class_names)
    rows = _read_rows(path, matcher)
    if len(rows) == 1:  # The names are on one line.
        return select_classes(chain(*rows.values()), class_names, str(path))
    columns = zip_longest(*rows.values(), fillvalue="")
    return select_classes(max(columns, key=lambda cells: _count_matches(cells, matcher)), class_names, str(path))


def select_classes(names: Iterable[str], class_names: Sequence[str], source: str) -> list[str]:
    """Return the `class_names` that `names` lists. `source` names the list in messages."""
    matcher = ClassNameMatcher(class_names)
    matches = {name: matcher.match(name) for name in map(normalize_text, names) if name}
    selected = set(matches.values())
    unknown = [name for name, match in matches.items() if match is None]
    excluded = {_fold_name(name): name for name in class_names if name not in selected}
    # A regional list may name species that the model lacks, but a misspelling would silently exclude a class.
    for name in unknown[: MAX_SPELLING_COMPARISONS // len(class_names)]:
        if similar := difflib.get_close_matches(_fold_name(name), excluded, 1, MIN_MISSPELLING_SIMILARITY):
            raise PartnetError(
                f"{source}: the model has no class '{name}'. Did you mean '{excluded[similar[0]]}'? "
                "Correct the name, or remove it."
            )
    allowed = [name for name in class_names if name in selected]
    if len(allowed) < 2:
        raise PartnetError(
            f"{source}: it lists {len(allowed)} of the model's classes, and at least 2 are needed. "
            f"The model's classes are: {format_list(class_names, ', ')}."
        )
    if unknown:
        logger.warning(f"{source}: these are not classes of the model, and are ignored: {format_list(unknown, ', ')}.")
    return allowed


def read_taxonomy(path: Path, class_names: Sequence[str], optional_names: Iterable[str] = ()) -> Taxonomy:
    """Read a table whose first column is the class and whose further columns are ever coarser ranks.

    Each of `class_names` needs a row. The rows of `optional_names` are kept too, and all others are ignored.
    """
    matcher = ClassNameMatcher([*{*class_names, *optional_names}])
    rows = _select_rank_columns(_read_rows(path, matcher), matcher)
    matches = {number: name for number, cells in rows.items() if (name := matcher.match(cells[0]))}
    if missing := sorted(set(class_names) - set(matches.values())):
        raise PartnetError(
            f"{path}: the first column lacks these classes: {format_list(missing, ', ')}. "
            "Put the classes in the first column, and give each a row, with blank ranks if it has none."
        )
    ranks = _find_rank_names(rows, min(matches))
    if len(ranks) < 2:
        raise PartnetError(f"{path}: it has only one column. Add a column for each coarser rank, such as the genus.")

    spellings: dict[tuple[int, str], str] = {}
    first_rows: dict[tuple[int, str], tuple[int, tuple[str, ...]]] = {}
    ancestors = {}
    for number, name in matches.items():
        taxa = tuple(
            "" if cell.casefold() in MISSING_VALUES else spellings.setdefault((index, _fold_name(cell)), cell)
            for index, cell in enumerate(rows[number][1:])
        )
        for index, taxon in enumerate((name, *taxa)):
            first_number, first_taxa = first_rows.setdefault((index, taxon), (number, taxa[index:]))
            if taxon and first_taxa != taxa[index:]:
                raise PartnetError(
                    f"{path}, row {number}: '{taxon}' belongs to '{', '.join(taxa[index:])}' here, and to "
                    f"'{', '.join(first_taxa)}' in row {first_number}. Columns must be ever coarser ranks."
                )
        ancestors[name] = taxa
    return Taxonomy(ranks, ancestors)


def _find_rank_names(rows: Rows, first_class_row: int) -> tuple[str, ...]:
    """Return the header, or generated names if the table has none."""
    width = len(rows[first_class_row])
    # A title has fewer cells than the header.
    number = max((n for n in rows if n <= first_class_row), key=lambda n: sum(map(bool, rows[n][1:])))
    header = rows[number]
    has_taxa = any(
        any(a == b != "" for a, b in zip(header, cells, strict=True)) for cells in rows.values() if cells != header
    )
    if number == first_class_row or has_taxa:
        header = [""] * width
    names = [name or (f"rank {index}" if index else "class") for index, name in enumerate(header)]
    return tuple(name if name not in names[:index] else f"{name} {index}" for index, name in enumerate(names))


def _read_rows(path: Path, matcher: ClassNameMatcher) -> Rows:
    """Read the sheet, or split the text at the delimiter, that reveals the most class names."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        tables = [read_records() for read_records in read_sheets(path).values()]
    else:
        text = read_text(path)
        # Text has no NUL, so that delimiter reads each line as one cell.
        tables = [parse_records(text, delimiter, strict=False) for delimiter in f"{DELIMITERS}\0"]
    candidates = []
    for records in tables:
        rows = {number: list(map(normalize_text, cells)) for number, cells in enumerate(records, 1)}
        candidates.append({number: cells for number, cells in rows.items() if any(cells) and _is_data(cells, matcher)})
    best_rows = max(candidates, key=lambda rows: _count_matches(chain(*rows.values()), matcher), default={})
    if not best_rows:
        raise PartnetError(f"{path}: the file is empty.")
    return best_rows


def _is_data(cells: list[str], matcher: ClassNameMatcher) -> bool:
    return not cells[0].startswith("#") or matcher.match(cells[0]) is not None


def _select_rank_columns(rows: Rows, matcher: ClassNameMatcher) -> Rows:
    """Drop empty columns and notes, and reverse a table that runs from the coarsest rank to the class."""
    columns = [
        cells
        for cells in zip_longest(*rows.values(), fillvalue="")
        if any(cells) and not find_known_columns([next(filter(None, cells))], NON_RANK_COLUMNS)
    ] or [("",) * len(rows)]
    if _count_matches(columns[-1], matcher) > _count_matches(columns[0], matcher):
        columns.reverse()
    return dict(zip(rows, map(list, zip(*columns, strict=True)), strict=True))


def _count_matches(cells: Iterable[str], matcher: ClassNameMatcher) -> int:
    return len(set(map(matcher.match, set(cells))) - {None})


def _fold_name(name: str) -> str:
    # partnet's own CSV puts an apostrophe before a name that looks like a formula.
    return " ".join(name.casefold().replace("_", " ").replace("\u2019", "'").removeprefix("'").split())
