"""Records of CSV and TSV text, parsed lazily."""

import csv
import re
import threading
from collections import deque
from collections.abc import Iterator
from itertools import islice

from partnet.files import MAX_TEXT_BYTES

LINE = re.compile(r"[^\n]*\n|[^\n]+")
TSV_CELL = re.compile(r'\t(?: *"((?:[^"]|"")*+)"(?=\t|\Z)|([^\t]*))')
TSV_UNCLOSED_CELL = re.compile(r'(?:^|\t)"(?:[^"\t]|"")*+\Z')
TSV_CELL_CONTINUATION = re.compile(r'(?:[^"\t]|"")*+(?:(?P<closing>"(?:\t|\Z))|\Z)')
BATCH_SIZE = 1000

_field_limit_lock = threading.Lock()


def parse_records(text: str, delimiter: str, strict: bool = True) -> Iterator[list[str]]:
    """Yield the cells of each record. With `strict`, a misplaced quote in a CSV raises `csv.Error`."""
    lines = (match[0] for match in LINE.finditer(text))
    return _parse_tsv(lines) if delimiter == "\t" else _parse_csv(lines, delimiter, strict)


def _parse_csv(lines: Iterator[str], delimiter: str, strict: bool) -> Iterator[list[str]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    while True:
        records: list[list[str]] = []
        error = None
        with _field_limit_lock:  # The limit on a cell's length is process-wide, so it is restored before each yield.
            saved_limit = csv.field_size_limit(MAX_TEXT_BYTES)
            try:
                records.extend(islice(reader, BATCH_SIZE))
            except csv.Error as caught:
                error = caught
            finally:
                csv.field_size_limit(saved_limit)
        yield from records
        if error:
            raise error
        if not records:
            return


def _parse_tsv(lines: Iterator[str]) -> Iterator[list[str]]:
    """Spreadsheets quote the cells of a TSV and most programs do not, so a quote counts only around a whole cell."""
    lookahead = deque[str]()

    def read_line() -> str | None:
        return lookahead.popleft() if lookahead else next(lines, None)

    while (line := read_line()) is not None:
        line = line.removesuffix("\n")
        if '"' not in line:
            yield line.split("\t")
            continue
        # A quoted cell spans lines only if it closes before the next tab.
        continuation: list[str] = []
        while TSV_UNCLOSED_CELL.search(line) and (following := read_line()) is not None:
            continuation.append(following.removesuffix("\n"))
            match = TSV_CELL_CONTINUATION.match(continuation[-1])
            if match is None:
                break
            if match["closing"]:
                line, continuation = "\n".join([line, *continuation]), []
        lookahead.extendleft(reversed(continuation))
        yield [quoted.replace('""', '"') or bare for quoted, bare in TSV_CELL.findall(f"\t{line}")]
