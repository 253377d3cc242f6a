"""The one rule for replacing a user's file: without `overwrite`, only if it is byte for byte what partnet wrote there.

Each write leaves a receipt in the cache, named by the file's path and checksum. A file with no receipt is refused, so a
cleared or read-only cache can only cause a refusal, never a loss.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from partnet.cache import get_cache_directory
from partnet.errors import PartnetError
from partnet.files import atomic_write, check_writable_directory, make_write_error, remove_stale_temporaries

type PathArgument = str | os.PathLike[str]


def check_output(
    path: PathArgument,
    *,
    overwrite: bool = False,
    suffixes: Sequence[str] = (),
    inputs: Iterable[PathArgument | None] = (),
) -> Path:
    """Raise now if `write_output` would refuse `path` later. Call this before the slow work.

    Args:
        overwrite: Allow replacing a file that was edited, or that partnet did not write.
        suffixes: The allowed suffixes, in lower case. By default, any.
        inputs: Files that the job reads. They are never replaced, even with `overwrite`.

    Returns:
        `path` with `~` expanded.
    """
    path = Path(path).expanduser()
    if suffixes and path.suffix.lower() not in suffixes:
        raise PartnetError(f"{path}: the file name must end in {' or '.join(suffixes)}.")
    check_writable_directory(path.resolve().parent)
    try:
        status = path.stat()
    except FileNotFoundError:
        return path
    except OSError as error:
        raise make_write_error(path, error) from error
    if not path.is_file():
        raise PartnetError(f"{path}: this exists and is not a regular file. Choose another name.")
    for input_path in filter(None, inputs):
        with suppress(OSError, ValueError):
            if os.path.samestat(status, Path(input_path).expanduser().stat()):
                raise PartnetError(f"{path}: the output would replace this input. Choose another name.")
    if status.st_size and not overwrite and read_receipt(path) is None:
        raise PartnetError(
            f"{path}: this file already exists, and it was edited or partnet has no record of writing it. "
            "Choose another name, or add --overwrite (in Python, overwrite=True) to replace it."
        )
    return path


@contextmanager
def write_output(path: PathArgument, *, overwrite: bool = False, owner: str = "") -> Iterator[Path]:
    """Yield a temporary path that atomically becomes `path` if the block succeeds and the rule allows it.

    Args:
        owner: Identifies the input that this file belongs to, for outputs with one file per image. `read_receipt`
            returns it. The caller then calls `remove_stale_temporaries` itself, once per directory.
    """
    path = check_output(path, overwrite=overwrite)
    target = path.resolve()
    if not owner:
        remove_stale_temporaries(target.parent, target.name)
    with atomic_write(path) as temporary_path:
        yield temporary_path
        check_output(path, overwrite=overwrite)  # The file may have been edited while the block ran.
        # The receipt precedes the rename, so that a kill between them leaves no output without one.
        previous_receipt, receipt = None, _get_receipt_path(target, temporary_path)
        with suppress(OSError):
            previous_receipt = _get_receipt_path(target, target)
        with suppress(OSError):
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.write_text(owner, encoding="utf-8")
    if previous_receipt and previous_receipt != receipt:
        with suppress(OSError):
            previous_receipt.unlink()


def write_output_text(path: PathArgument, text: str, *, overwrite: bool = False) -> None:
    with write_output(path, overwrite=overwrite) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def read_receipt(path: Path) -> str | None:
    """Return the `owner` that `path` was written with, or None unless it is still exactly what partnet wrote."""
    try:
        return _get_receipt_path(path.resolve(), path).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_receipt_path(target: Path, content_path: Path) -> Path:
    name = hashlib.sha256(compute_file_digest(content_path).encode() + os.fsencode(target)).hexdigest()[:32]
    return get_cache_directory() / "receipts" / name
