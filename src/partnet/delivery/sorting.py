"""Copying or linking images into a directory for each class."""

import logging
import os
import re
import shutil
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from partnet.delivery.outcomes import Outcome, Result, group_outcomes
from partnet.errors import PartnetError
from partnet.files import atomic_write, check_writable_directory, make_write_error, remove_stale_temporaries
from partnet.inference.image_outputs import truncate_name
from partnet.output_files import PathArgument, compute_file_digest
from partnet.progress import track_progress

logger = logging.getLogger(__name__)

REVIEW_DIRECTORY = "_needs_review"
# What some file system forbids or hides, the escape character itself, and the underscore of partnet's own directories.
UNSAFE_CHARACTERS = re.compile(r'[\x00-\x1f\x7f-\x9f<>:"/\\|?*%\ud800-\udfff]|^[._ ]|[. ]$')
WINDOWS_DEVICES = {"con", "prn", "aux", "nul", *(f"{port}{n}" for port in ("com", "lpt") for n in range(1, 10))}


def sort_images(results: Iterable[Result], directory: PathArgument, *, link: bool = False) -> int:
    """Copy each image into `directory/CLASS`, or `directory/_needs_review/CLASS` if it is doubtful.

    No file is moved or replaced. An image that `directory` already holds under a class is not added to another.

    Args:
        results: From `Model.predict_many`. Give it `min_confidence` to separate the doubtful images.
        link: Create symbolic links instead of copies.

    Returns:
        The number of new files.
    """
    directory = Path(directory).expanduser()
    check_writable_directory(directory)
    outcomes_by_path = group_outcomes(results)
    class_directories = _name_class_directories(outcomes_by_path.values())
    existing_files = _ExistingFiles(directory)
    name_counts = Counter[Path]()
    added_count = elsewhere_count = 0
    with track_progress("Sorting images", len(outcomes_by_path)) as advance:
        for name, outcomes in outcomes_by_path.items():
            advance(1)
            source = Path(name)
            if not source.is_file() or not os.access(source, os.R_OK):
                continue  # Its record has the error.
            targets = {directory / _get_subdirectory(outcome, class_directories) for outcome in outcomes}
            current = existing_files.find_directories(source)
            if not any(outcome.needs_review for outcome in outcomes):  # It may have been reviewed since.
                current = {path for path in current if not path.is_relative_to(directory / REVIEW_DIRECTORY)}
            if current - targets:  # The user or an earlier model put it elsewhere.
                elsewhere_count += 1
                continue
            for target in sorted(targets - current):
                _copy_or_link(source, _find_unused_path(target, source, name_counts), link)
                added_count += 1
    if elsewhere_count:
        logger.warning(
            f"{directory}: {elsewhere_count:,} images are already there under another class, and were left there. "
            "To sort by these predictions alone, choose a new directory."
        )
    return added_count


def check_sort_directory(directory: Path, inputs: Iterable[Path]) -> None:
    check_writable_directory(directory)
    for path in inputs:
        if path.is_dir() and directory.resolve().is_relative_to(path.resolve()):
            raise PartnetError(
                f"{directory}: it is inside the input {path}, so a later run would count each image twice. "
                "Choose a directory outside it."
            )


def escape_file_name(text: str) -> str:
    """Percent-encode what cannot be part of one directory name on Linux, macOS and Windows."""
    name = UNSAFE_CHARACTERS.sub(lambda match: f"%{ord(match[0]):02X}", text)
    return f"%{ord(name[0]):02X}{name[1:]}" if name.partition(".")[0].casefold() in WINDOWS_DEVICES else name


class _ExistingFiles:
    """The files that a directory held before this run, by content. Only files of a queried size are read."""

    def __init__(self, directory: Path) -> None:
        self._unread_by_size = defaultdict(list)
        self._directories: dict[int, dict[str, set[Path]]] = defaultdict(lambda: defaultdict(set))
        for parent, _, _ in directory.walk():
            remove_stale_temporaries(parent)
        for path in directory.rglob("*"):
            if path.is_file():
                self._unread_by_size[path.stat().st_size].append(path)

    def find_directories(self, source: Path) -> set[Path]:
        size = source.stat().st_size
        for path in self._unread_by_size.pop(size, []):
            self._directories[size][compute_file_digest(path)].add(path.parent)
        return self._directories[size][compute_file_digest(source)] if size in self._directories else set()


def _name_class_directories(outcomes: Iterable[list[Outcome]]) -> dict[str, str]:
    """Give each class its own directory name, even on a file system that ignores letter case."""
    names, used_keys = {}, set()
    for class_name in sorted({outcome.name for items in outcomes for outcome in items if outcome.is_class}):
        escaped = escape_file_name(class_name)
        name, key = truncate_name(escaped), unicodedata.normalize("NFC", escaped).casefold()
        if name != escaped or key in used_keys:
            name += f"-{zlib.crc32(escaped.encode()):08x}"
        used_keys.add(key)
        names[class_name] = name
    return names


def _get_subdirectory(outcome: Outcome, class_directories: dict[str, str]) -> Path:
    name = class_directories[outcome.name] if outcome.is_class else f"_{truncate_name(escape_file_name(outcome.name))}"
    return Path(REVIEW_DIRECTORY, name) if outcome.needs_review else Path(name)


def _find_unused_path(directory: Path, source: Path, name_counts: Counter[Path]) -> Path:
    """Try the image's own name, then that name after its directory's, then the latter with a counter."""
    if not os.path.lexists(path := directory / source.name):
        return path
    stem = truncate_name(f"{escape_file_name(source.absolute().parent.name or 'root')}_{source.stem}")
    while True:
        name_counts[directory / stem] += 1
        count = name_counts[directory / stem]
        if not os.path.lexists(path := directory / f"{stem}{f'-{count}' if count > 1 else ''}{source.suffix}"):
            return path


def _copy_or_link(source: Path, target: Path, link: bool) -> None:
    if link:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.symlink_to(source.resolve())
        except OSError as error:
            raise make_write_error(target, error) from error
    else:
        with atomic_write(target) as temporary_path:
            shutil.copy2(source, temporary_path)
