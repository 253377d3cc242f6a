"""Deciding where a directory's labels are: in official lists, in tables beside the images, or in directory names."""

from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from partnet.data.class_directories import read_class_directories
from partnet.data.coco import read_coco_table
from partnet.data.columns import LABEL_COLUMNS, PREDICTION_COLUMNS, REVIEW_STATUS_COLUMN, find_known_columns
from partnet.data.directories import find_images
from partnet.data.formats import TABLE_SUFFIXES
from partnet.data.labels import LabelColumns
from partnet.data.manifest import Manifest
from partnet.data.official import read_official_dataset
from partnet.data.paths import is_container_name
from partnet.data.samples import Dataset, Reading, Split, concatenate_datasets, normalize_text, parse_split
from partnet.data.table import Row, read_table
from partnet.errors import PartnetError, format_list

COCO_SUFFIX = ".coco.json"
MAX_TABLES = 20  # More in one directory are sidecars, one for each image.
MAX_COMPARED_ROWS = 1000


def read_directory(root: Path, reading: Reading) -> Dataset:
    if dataset := read_official_dataset(root):
        return dataset
    warnings: list[str] = []
    images = find_images(root, warnings)
    manifests = _find_label_manifests(root, {path.parent for path in images}, reading, warnings)
    dataset = _read_manifests(manifests, len(images)) if manifests else read_class_directories(root, images)
    return replace(dataset, warnings=warnings + dataset.warnings)


def _find_label_manifests(
    root: Path, image_directories: set[Path], reading: Reading, warnings: list[str]
) -> list[Manifest]:
    """Return the tables that label the images, or nothing if the directory names do."""

    def is_flat(directory: Path) -> bool:
        return directory.resolve() == root.resolve() or is_container_name(directory.name) or len(image_directories) == 1

    are_all_flat = all(map(is_flat, image_directories))
    real_directories = {directory.resolve() for directory in image_directories}
    labelled, unlabelled, errors = [], [], []
    for path in _find_tables(root, image_directories):
        try:
            manifest = _open_manifest(path, reading)
        except PartnetError as error:
            errors += [str(error)] if path.suffix.lower() != ".txt" else []
            continue
        if manifest is None:
            continue
        rows = [row for row in manifest.first_rows if row[manifest.path_column].strip()]
        listed = [(row, Path(manifest.resolve_path(row)).parent) for row in rows[:: 1 + len(rows) // MAX_COMPARED_ROWS]]
        listed_directories = {directory for _, directory in listed}
        if real_directories and real_directories.isdisjoint(directory.resolve() for directory in listed_directories):
            continue  # The table is about other images.
        candidates = _list_label_candidates(manifest)
        if not candidates:
            # The labels may be in a column of another name, such as dx. Reading the table lists its columns.
            if len(manifest.table.header) > 1:
                unlabelled.append(manifest)
        elif all(map(is_flat, listed_directories)):
            labelled.append(manifest)
        elif manifest.table.find_column(REVIEW_STATUS_COLUMN) or any(_names_directories(c, listed) for c in candidates):
            continue
        elif reading.label_column != LABEL_COLUMNS[0]:
            labelled.append(manifest)
        else:
            raise PartnetError(
                f"{root}: the labels are ambiguous: {path.name} gives other labels than the directory names. "
                f"To use the table, give {path} as the data. To use the directories, move the table away."
            )
    if labelled:
        return labelled
    if are_all_flat and errors and not unlabelled:
        raise PartnetError(f"{root}: the labels seem to be in a table, which cannot be used. {errors[0]}")
    if are_all_flat:
        return unlabelled[:1]
    warnings += [
        f"{manifest.table.name} lists these images, but the directory names are used as the labels. "
        "To use one of its columns, name it with --label-column."
        for manifest in unlabelled
    ]
    return []


def _read_manifests(manifests: list[Manifest], image_count: int) -> Dataset:
    paths = [Path(manifest.table.name) for manifest in manifests]
    names = format_list(list(map(str, paths)), ", ")
    if len({(path.parent, _get_table_split(path)) for path in paths}) < len(paths):
        raise PartnetError(f"Several tables label these images: {names}. Give the right ones as the data.")
    dataset = concatenate_datasets(
        [manifest.read_dataset(_get_table_split(path)) for manifest, path in zip(manifests, paths, strict=True)]
    )
    warnings = [f"The labels come from {names}."]
    if (unlisted_count := image_count - len({sample.name for sample in dataset.samples})) > 0:
        warnings.append(f"Skipped {unlisted_count:,} images that have no label there.")
    return replace(dataset, warnings=warnings + dataset.warnings)


def _find_tables(root: Path, image_directories: set[Path]) -> list[Path]:
    """Look in `root`, in its subdirectories that lead to images, and in the container directories below those."""
    directories = {root}
    for directory in image_directories:
        parts = directory.parts[len(root.parts) :]
        depth = len(parts[:1]) + len(list(takewhile(is_container_name, parts[1:])))
        directories.update(root.joinpath(*parts[:length]) for length in range(1, depth + 1))
    tables = []
    for directory in sorted(directories):
        paths = [
            path
            for path in directory.iterdir()
            if (path.suffix.lower() in TABLE_SUFFIXES or path.name.endswith(COCO_SUFFIX))
            and not path.name.startswith((".", "~$"))
            and "submission" not in path.name.casefold()  # Kaggle's template has placeholder labels.
        ]
        tables += sorted(paths, key=lambda path: (path.suffix.lower() == ".txt", path))[:MAX_TABLES]
    return tables


def _open_manifest(path: Path, reading: Reading) -> Manifest | None:
    """Return the table at `path`, unless it holds predictions. Raises if it is invalid or lists no existing image."""
    table = read_coco_table(path) if path.name.endswith(COCO_SUFFIX) else read_table(path, reading.path_column)
    if table.find_column(*PREDICTION_COLUMNS):
        return None
    manifest = Manifest(table, path.parent, reading)
    manifest.check_files()
    return manifest


def _list_label_candidates(manifest: Manifest) -> list[LabelColumns]:
    try:
        return [manifest.find_label_columns()]
    except PartnetError:
        return [LabelColumns([column]) for column in find_known_columns(manifest.table.header, LABEL_COLUMNS)]


def _names_directories(label_columns: LabelColumns, listed: list[tuple[Row, Path]]) -> bool:
    """Whether most labels are names of the images' directories, or either is a numbering of the other."""
    pairs = []
    for row, directory in listed:
        with suppress(ValueError):
            pairs += [(_fold_name(label), directory) for label, _ in label_columns.parse(row)]
    if 2 * sum(label in map(_fold_name, directory.parts) for label, directory in pairs) >= len(pairs):
        return True
    mapping = {(label, directory.name) for label, directory in pairs}
    labels, names = map(set, zip(*mapping, strict=True))
    is_numbering = all(map(str.isdecimal, labels)) or all(map(str.isdecimal, names))
    return is_numbering and len(mapping) == len(labels) == len(names)


def _get_table_split(path: Path) -> Split:
    stem = path.stem.casefold().replace("labels", "").replace("annotations", "")
    return parse_split(stem) or parse_split(path.parent.name) or "train"


def _fold_name(name: str) -> str:
    """Keep the letters, or else the number: `001.Black_Tern` and `black tern` are one name, as are `007` and `7`."""
    name = normalize_text(name).casefold()
    return "".join(filter(str.isalpha, name)) or name.lstrip("0") or "0"
