"""Reading text files, and atomic writes. `output_files` decides whether a user's file may be replaced."""

import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from partnet.errors import PartnetError

MAX_TEXT_BYTES = 2 * 10**9
MAX_TEMPORARY_NAME_LENGTH = 40  # Characters of up to four bytes, so that the whole name fits in 255 bytes.
TEMPORARY_NAME = re.compile(r"\.(?P<target>.*)\.(?P<pid>\d{1,9})-[0-9a-f]{8}\.partnet-tmp", re.DOTALL)
STALE_TEMPORARY_SECONDS = 3600


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise PartnetError(f"{path}: the file is over the limit of 2 GB. Split it.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise PartnetError(
            f"{path}: the file is not UTF-8 text. Save it again as UTF-8 (in Excel: 'CSV UTF-8')."
        ) from error
    except OSError as error:
        raise PartnetError(f"{path}: {error.strerror}.") from error


def check_reachable(path: Path) -> None:
    """Report a permission error, which pathlib's `exists`, `is_file` and `is_dir` treat as a missing file."""
    try:
        path.stat()
    except PermissionError as error:
        raise PartnetError(f"{path}: {error.strerror}.") from error
    except OSError, ValueError:
        pass  # The caller reports the missing file.


def check_writable_directory(directory: Path) -> None:
    """Check that files can be created in `directory`, which need not exist yet."""
    absolute = directory.resolve()
    ancestor = next(path for path in (absolute, *absolute.parents) if path.exists())
    if not ancestor.is_dir():
        raise PartnetError(f"{directory}: cannot write here: {ancestor} is not a directory. Choose another path.")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise PartnetError(f"{directory}: cannot write here: {ancestor} is read-only. Choose another path.")


def get_temporary_path(path: Path) -> Path:
    """Return a unique hidden sibling of `path`, so that renaming one to the other is atomic."""
    return path.with_name(f".{path.name[:MAX_TEMPORARY_NAME_LENGTH]}.{os.getpid()}-{secrets.token_hex(4)}.partnet-tmp")


def remove_stale_temporaries(directory: Path, target_name: str | None = None) -> None:
    """Remove the files and directories from `get_temporary_path` that a killed process left in `directory`.

    With `target_name`, only those of that target are removed.
    """
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            match = TEMPORARY_NAME.fullmatch(entry.name)
            if not match or (target_name and match["target"] != target_name[:MAX_TEMPORARY_NAME_LENGTH]):
                continue
            with suppress(OSError):
                # Process ids are reused, so age counts too.
                age = time.time() - entry.stat(follow_symlinks=False).st_ctime
                if age < STALE_TEMPORARY_SECONDS and _is_process_running(int(match["pid"])):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    shutil.rmtree(entry)
                else:
                    Path(entry).unlink()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path`, or the target of that symbolic link, if the block succeeds.

    It replaces any existing file. For a path that a user chose, call `output_files.write_output`.
    """
    target = path.resolve()
    temporary_path = get_temporary_path(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            with suppress(OSError):  # The target may not exist, and not every file system has modes.
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise make_write_error(path, error) from error


def make_write_error(path: Path, error: OSError) -> PartnetError:
    return PartnetError(
        f"{path}: cannot write here: {error.strerror or error}. Fix that, then run the same command again."
    )


def _is_process_running(pid: int) -> bool:
    if os.name == "nt":  # There `os.kill` has no signal that only tests, so staleness depends on age alone.
        return True
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
