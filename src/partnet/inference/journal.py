"""The records of a prediction job so far, cached so that it can resume after an interruption."""

import json
import logging
import os
import shutil
from contextlib import suppress
from typing import BinaryIO

from partnet.cache import compute_cache_key, get_cache_directory
from partnet.data.samples import Sample
from partnet.evaluation.scoring import Record

logger = logging.getLogger(__name__)

MIN_FREE_BYTES = 200 * 10**6
FREE_SPACE_CHECK_INTERVAL = 1000  # Records.
INPUT_FIELDS = ("path", "box", "columns")


class Journal:
    """An append-only file of `key record` lines, which neither a kill nor a concurrent run can corrupt.

    A record is reused only for the same `job`, and for a file whose size and timestamps have not changed. If the
    cache is read-only or nearly full, the journal stops recording and the job continues.
    """

    def __init__(self, job: object) -> None:
        self.path = get_cache_directory() / "predictions" / compute_cache_key(job)
        self._offsets: dict[bytes, int] = {}
        self._file: BinaryIO | None = None
        self._write_count = 0
        self._is_writable = True
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # One handle serves the whole run, because a concurrent run of the same job unlinks the file at its end.
            self._file = self.path.open("a+b")
            self._file.seek(0)
            offset = 0
            for line in self._file:
                self._offsets[line.partition(b" ")[0]] = offset
                offset += len(line)
        except OSError as error:
            self._stop_recording(error.strerror)

    def read(self, key: str) -> Record | None:
        """Return an earlier run's record without its `INPUT_FIELDS`, or None if there is no intact one."""
        offset = self._offsets.get(key.encode())
        if self._file is None or offset is None:
            return None
        with suppress(OSError, ValueError):  # A kill can truncate a line.
            self._file.seek(offset)
            _, checksum, text = self._file.readline().decode().rstrip("\n").split(" ", 2)
            if checksum == compute_cache_key(text):
                return dict(json.loads(text))
        return None

    def append(self, key: str, record: Record) -> None:
        if self._file is None or not self._is_writable:
            return
        text = json.dumps({name: value for name, value in record.items() if name not in INPUT_FIELDS})
        try:
            is_check_due = self._write_count % FREE_SPACE_CHECK_INTERVAL == 0
            if is_check_due and shutil.disk_usage(self.path.parent).free < MIN_FREE_BYTES:
                self._stop_recording("the disk is nearly full")
                return
            self._file.write(f"\n{key} {compute_cache_key(text)} {text}\n".encode())
            self._file.flush()
            self._write_count += 1
        except OSError as error:
            self._stop_recording(error.strerror)

    def close(self, *, delete: bool) -> None:
        with suppress(OSError):  # A full disk fails the last flush, and Windows cannot unlink an open file.
            if self._file:
                self._file.close()
            if delete:
                self.path.unlink()

    def _stop_recording(self, cause: str | None) -> None:
        self._is_writable = False
        logger.warning(f"{self.path.parent}: {cause}. This run continues, but cannot resume if it is interrupted.")


def compute_sample_key(sample: Sample) -> str:
    state: list[int] = []
    with suppress(OSError, ValueError):
        status = sample.path.stat()
        state = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return compute_cache_key(os.path.abspath(sample.name), sample.box, sample.skip_reason, state)
