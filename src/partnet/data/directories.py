"""Finding the image files below a directory."""

import os
import re
from collections import Counter, deque
from pathlib import Path

from partnet.data.formats import DRAWING_SUFFIX, IMAGE_SUFFIXES, RAW_SUFFIXES, SIDECAR_SUFFIXES, VIDEO_SUFFIXES
from partnet.data.images import has_image_header
from partnet.errors import PartnetError, format_list
from partnet.files import check_reachable

# What operating systems, network storage and photo managers add. Several of these hold thumbnails or deleted images.
SYSTEM_DIRECTORY = re.compile(
    r"\..*|@(eadir|recycle|recently-snapshot|__thumb|sharebin|tmp)|\$recycle\.bin|__macosx|__pycache__"
    r"|#(recycle|snapshot)|~snapshot|recycle[rd]|lost(\+found|\.dir)|found\.\d+|_gsdata_|.*\.lrdata"
    r"|system volume information|network trash folder|temporary items|trashbox|_vti_cnf|captureone",
    re.IGNORECASE | re.DOTALL,
)
NON_IMAGE_SUFFIXES = RAW_SUFFIXES | VIDEO_SUFFIXES | SIDECAR_SUFFIXES


def find_images(directory: Path, warnings: list[str]) -> list[Path]:
    """Return every image below `directory`, sorted. What is skipped is appended to `warnings`."""
    files = _list_files(directory, warnings)
    skipped = Counter(
        suffix for path in files if (suffix := path.suffix.lower()) in RAW_SUFFIXES or suffix in VIDEO_SUFFIXES
    )
    if skipped:
        counts = ", ".join(f"{count} {suffix}" for suffix, count in skipped.items())
        warnings.append(f"{directory}: skipped raw and video files ({counts}). Export them as JPEG to use them.")
    drawings = {path for path in files if path.name.endswith(DRAWING_SUFFIX)}
    if drawings:
        warnings.append(f"{directory}: skipped drawings that --draw wrote ({len(drawings)} *{DRAWING_SUFFIX}).")
    return [path for path in files if path not in drawings and _is_image(path)]


def _list_files(root: Path, warnings: list[str]) -> list[Path]:
    """Visit each real directory once. Links come last, so that a directory is listed under its own name."""
    real_root = root.resolve()
    pending, visited, files, repeated = deque([(root, real_root)]), set(), [], []
    while pending:
        directory, real_path = pending.popleft()
        if real_path in visited or real_path in real_root.parents:
            repeated.append(str(directory))
            continue
        visited.add(real_path)
        try:
            with os.scandir(directory) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError as error:
            raise PartnetError(f"{directory}: {error.strerror}.") from error
        for entry in entries:
            path = directory / entry.name
            if not _is_directory(entry):
                if not entry.name.startswith("."):
                    files.append(path)
            elif SYSTEM_DIRECTORY.fullmatch(entry.name):
                continue
            elif entry.is_symlink() or entry.is_junction():
                pending.append((path, path.resolve()))
            else:
                pending.appendleft((path, real_path / entry.name))
    if repeated:
        warnings.append(f"Skipped links to directories that are already read: {format_list(repeated, ', ')}.")
    return sorted(files, key=lambda path: path.parts)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False  # A link that cannot be followed. `_is_image` reports the cause.


def _is_image(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return True
    if suffix in NON_IMAGE_SUFFIXES:
        return False
    check_reachable(path)
    return path.is_file() and has_image_header(path)
