"""A list of prediction records on disk, so that memory does not grow with their number."""

import io
import json
from array import array
from collections.abc import Iterator
from typing import IO

from partnet.evaluation.scoring import Record


class RecordSpool:
    """Stores records in a temporary `file`. It can be indexed, and iterated over any number of times."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets = array("q")

    def append(self, record: Record) -> None:
        self._offsets.append(self._file.seek(0, io.SEEK_END))
        self._file.write(json.dumps(record).encode() + b"\n")

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Record:
        self._file.seek(self._offsets[index])
        record: Record = json.loads(self._file.readline())
        return record

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))
