"""The path matcher: from the paths that manifests and detector files record to the files on this machine."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, takewhile
from pathlib import Path
from urllib.parse import unquote

from partnet.data.formats import IMAGE_SUFFIXES
from partnet.data.samples import normalize_text, parse_split
from partnet.errors import PartnetError, format_list

PROBE_COUNT = 64
URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
ABSOLUTE_PATH = re.compile(r"/|[A-Za-z]:/")
LOCAL_URL_PREFIX = re.compile(r"file://(?:localhost)?(?:/(?=[A-Za-z]:))?|(?:https?://[^/]+)?/data/local-files/\?d=")
UPLOAD_HASH = re.compile(r"^[0-9a-f]{8}-")  # Label Studio prepends it to an uploaded file's name.
# Every memory card has these directories, so they do not identify a camera.
CARD_DIRECTORY = re.compile(r"DCIM|[1-9]\d\d\w{5}", re.IGNORECASE)
CONTAINER_WORD = re.compile(
    r"(?<![a-z])(?:images?|imgs?|photos?|pictures?|jpe?gs?|jpegimages|png|data|media)(?![a-z])"
    r"|^(?:part|batch|fold|shard|chunk)[ _-]?\d+$"
)


def is_container_name(name: str) -> bool:
    """Whether a directory name, such as `train_images` or `jpg`, suggests images of any class."""
    return bool(parse_split(name) or CONTAINER_WORD.search(name.casefold()))


def is_url(cell: str) -> bool:
    return bool(URL.match(normalize_path(cell)))


def normalize_path(cell: str) -> str:
    """Return a recorded path with forward slashes, and without quotes, `./` or a local URL scheme."""
    name = cell.strip().strip('"').replace("\\", "/")  # Windows' "Copy as path" adds the quotes.
    if "/" in name and (prefix := LOCAL_URL_PREFIX.match(name)):
        name = unquote(name[prefix.end() :]).replace("\\", "/")
    if name.startswith("~/"):
        name = Path(name).expanduser().as_posix()
    if "./" in name or ("//" in name and not URL.match(name)):
        name = Path(name).as_posix()
    return name


class PathMatcher:
    """Maps a recorded path to a file: it removes `prefix`, and looks for the rest in each of `directories`."""

    def __init__(self, *directories: Path, prefix: str = "") -> None:
        self.directories, self.prefix = directories, prefix
        self._bases = [
            "" if directory == Path() else str(directory).rstrip(os.sep) + os.sep for directory in directories
        ]
        self._list_directory = lru_cache(maxsize=256)(_list_directory)

    def resolve(self, cell: str) -> str:
        """Return the path of the file that `cell` names, or the path where it is expected if it is missing."""
        name = normalize_path(cell)
        if not name:
            raise ValueError("the path is blank. Fill it in, or remove the row.")
        return self.find_file(name) or self._get_candidates(name)[0]

    def find_file(self, name: str) -> str | None:
        """Look for a normalized path as written, then in any letter case and Unicode form, or with an extension."""
        candidates = self._get_candidates(name)
        for candidate in candidates:
            if os.path.isfile(candidate):  # noqa: PTH113
                return candidate
        return next(filter(None, map(self._find_other_spelling, candidates)), None)

    def _get_candidates(self, name: str) -> list[str]:
        name = name.removeprefix(self.prefix)
        is_absolute = ABSOLUTE_PATH.match(name) or URL.match(name)
        name = name if os.sep == "/" else name.replace("/", os.sep)
        return [name] if is_absolute else [base + name for base in self._bases]

    def _find_other_spelling(self, path: str, is_directory: bool = False) -> str | None:
        directory, name = os.path.split(path)
        if not name:
            return None
        if directory and not os.path.exists(directory):
            directory = self._find_other_spelling(directory, is_directory=True) or ""
            if not directory:
                return None
        entries = self._list_directory(directory)
        key = _fold_name(name)
        matches = entries.get((key, is_directory)) or entries.get((UPLOAD_HASH.sub("", key), is_directory), [])
        return os.path.join(directory, matches[0]) if len(matches) == 1 else None  # noqa: PTH118


def fit_path_matcher(
    cells: Iterable[str], directories: Sequence[Path], listing_name: str, known_files: Iterable[str] = ()
) -> PathMatcher:
    """Find where the files of a listing are, when it was written relative to another directory or machine.

    One rule serves the whole listing, and it removes only directories that all of its paths share. A file name alone
    is matched only in `directories` or where it is unambiguous, because cameras reuse the same names.

    Args:
        cells: the recorded paths.
        directories: the base directories that the user stated or implied, in order of preference.
        listing_name: the manifest or detector file.
        known_files: the images that the user named, whose directories are candidates too.
    """
    names = [name for name in map(normalize_path, cells) if name and not URL.match(name)]
    if not names:
        return PathMatcher(directories[0])
    probes = names[:: max(1, len(names) // PROBE_COUNT)]
    shared = list(
        takewhile(
            lambda pair: pair[0] == pair[1], zip(min(names).split("/")[:-1], max(names).split("/")[:-1], strict=False)
        )
    )
    prefixes = list(accumulate((f"{part}/" for part, _ in shared), initial=""))
    known_bases = _find_bases(known_files, {_fold_name(name.removeprefix(prefixes[-1])) for name in names})

    def find_probes(directory: Path, prefix: str) -> set[str]:
        return set(filter(PathMatcher(directory, prefix=prefix).find_file, probes))

    for prefix in prefixes:
        for directory in directories:
            if find_probes(directory, prefix):
                return PathMatcher(directory, prefix=prefix)

        kept_directories = {part for name in probes for part in name.removeprefix(prefix).split("/")[:-1]}
        is_distinctive = not all(map(CARD_DIRECTORY.fullmatch, kept_directories))
        if (is_distinctive or not prefix) and (bases := _remove_suffix(known_bases, prefixes[-1].removeprefix(prefix))):
            return PathMatcher(_select_outermost(bases, listing_name), prefix=prefix)
        if is_distinctive:
            for directory in (Path(os.path.abspath(directories[0])).parent, Path()):
                if find_probes(directory, prefix):
                    return PathMatcher(directory, prefix=prefix)
        if not known_bases and (is_distinctive or not prefix):
            found = {
                directory: matches
                for directory in _list_containers(directories[0])
                if (matches := find_probes(directory, prefix))
            }
            if found:
                return PathMatcher(*_select_containers(found, listing_name), prefix=prefix)
    return PathMatcher(directories[0])


class FileIdentifier:
    """Gives equal keys to the different ways of writing one path. It caches each directory's real path."""

    def __init__(self) -> None:
        self._resolve_directory = lru_cache(maxsize=None)(os.path.realpath)

    def get_key(self, path: str) -> str:
        directory, name = os.path.split(path)
        return os.path.normcase(unicodedata.normalize("NFC", f"{self._resolve_directory(directory)}{os.sep}{name}"))


def _fold_name(name: str) -> str:
    return normalize_text(name).casefold()


def _list_directory(directory: str) -> dict[tuple[str, bool], list[str]]:
    """Index a directory's entries by (folded name, is a directory). Images are also indexed without extension."""
    entries: dict[tuple[str, bool], list[str]] = {}
    try:
        with os.scandir(directory or ".") as scan:
            for entry in scan:
                key = _fold_name(entry.name)
                entries.setdefault((key, entry.is_dir()), []).append(entry.name)
                stem, dot, extension = key.rpartition(".")
                if dot + extension in IMAGE_SUFFIXES:
                    entries.setdefault((stem, False), []).append(entry.name)
    except OSError, ValueError:
        pass  # Opening the image reports the cause.
    return entries


def _find_bases(files: Iterable[str], relative_names: set[str]) -> set[Path]:
    """Return the directories from which one of `relative_names` leads to one of `files`."""
    bases = set()
    for file in files:
        parts = os.path.abspath(file).replace(os.sep, "/").split("/")
        for index in range(1, len(parts)):
            if _fold_name("/".join(parts[index:])) in relative_names:
                bases.add("/".join(parts[:index]) + "/")
                break
    return set(map(Path, bases))


def _remove_suffix(directories: set[Path], suffix: str) -> set[Path]:
    """Return the parents from which the relative path `suffix` leads to one of `directories`."""
    return {
        Path(*directory.parts[: len(directory.parts) - suffix.count("/")])
        for directory in directories
        if _fold_name(f"{directory.as_posix()}/").endswith(_fold_name(f"/{suffix}"))
    }


def _list_containers(directory: Path) -> list[Path]:
    try:
        containers = sorted(path for path in directory.iterdir() if is_container_name(path.name) and path.is_dir())
    except OSError:
        return []
    # An unpacked archive often repeats its name, as in train/train.
    return containers + [path / path.name for path in containers if (path / path.name).is_dir()]


def _select_containers(matches: dict[Path, set[str]], listing_name: str) -> list[Path]:
    """Choose among directories that each hold some of the listed files."""
    split = parse_split(Path(listing_name).stem.removesuffix("_labels"))
    matches = {path: names for path, names in matches.items() if split and parse_split(path.name) == split} or matches
    if sum(map(len, matches.values())) > len(set().union(*matches.values())):
        raise _make_ambiguity_error(matches, listing_name)
    return list(matches)


def _select_outermost(directories: set[Path], listing_name: str) -> Path:
    outermost = min(directories, key=lambda directory: len(directory.parts))
    if not all(directory.is_relative_to(outermost) for directory in directories):
        raise _make_ambiguity_error(directories, listing_name)
    return outermost


def _make_ambiguity_error(directories: Iterable[Path], listing_name: str) -> PartnetError:
    return PartnetError(
        f"{listing_name}: its paths match files in several directories: "
        f"{format_list(sorted(map(str, directories)), ', ')}. Name the right one with --root."
    )
