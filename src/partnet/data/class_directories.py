"""Labels and splits from directory names."""

import filecmp
import os
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from partnet.data.paths import is_container_name
from partnet.data.samples import Dataset, Sample, Split, normalize_text, parse_split
from partnet.errors import PartnetError, format_list

UNLABELLED_NAMES = {"unknown", "unlabeled", "unlabelled"}
COPY_PROBE_COUNT = 20

type Parts = tuple[str, ...]  # A file's path, relative to some directory.


def read_class_directories(root: Path, images: list[Path]) -> Dataset:
    """Label the `images` below `root`. Raises where the directories are not classes, or it is ambiguous."""
    files = [path.parts[len(root.parts) :] for path in images]
    # An unpacked archive often wraps everything in one more directory.
    while (wrapper := _find_only_directory(files, min_depth=3)) and not parse_split(wrapper):
        root, files = root / wrapper, [parts[1:] for parts in files]

    children = _group_by_directory(files)
    # A split holds class directories, which distinguishes it from a class that is named "train".
    splits = {name: split for name, below in children.items() if (split := parse_split(name)) and _has_directory(below)}
    loose_counts = Counter({str(root): sum(len(parts) == 1 for parts in files)})
    samples: list[Sample] = []
    warnings: list[str] = []
    if "train" in splits.values():
        loose_counts.update({str(root / name): len(children[name]) for name in children.keys() - splits.keys()})
    elif classes := {name: below for name, below in children.items() if name not in splits}:
        _check_flat_splits(root, classes)
        samples += _read_classes(root, classes, "train", warnings)

    for name in sorted(splits, key=lambda name: splits[name] != "train"):
        directory, below = root / name, children[name]
        while (wrapper := _find_only_directory(below, min_depth=2)) and _is_wrapper(wrapper, samples):
            directory, below = directory / wrapper, [parts[1:] for parts in below]
        loose_counts[str(directory)] += sum(len(parts) == 1 for parts in below)
        samples += _read_classes(directory, _group_by_directory(below), splits[name], warnings)

    if not samples:
        hint = " If this is one class's directory, give its parent." if files else ""
        raise PartnetError(
            f"{root}: found no images in class directories. Put each class's images in a directory of its own, "
            f"such as {root / 'wren' / '001.jpg'}, or give a manifest of their labels.{hint}"
        )
    if loose := [f"{count:,} in {directory}" for directory, count in sorted(loose_counts.items()) if count]:
        warnings.append(f"Skipped images that have no class or lie outside the splits: {format_list(loose, ', ')}.")
    return Dataset(sorted(samples, key=lambda sample: sample.path.parts), warnings)


def _read_classes(directory: Path, classes: dict[str, list[Parts]], split: Split, warnings: list[str]) -> list[Sample]:
    for name in classes:
        if name.encode(errors="replace").decode() != name:
            shown = os.fsencode(directory / name).decode(errors="backslashreplace")
            raise PartnetError(f"{shown}: the directory's name is not UTF-8, so it cannot be a class name. Rename it.")
    subdirectories = {name: sorted(_group_by_directory(files)) for name, files in classes.items()}
    # In wren/train/1.jpg and wren/test/2.jpg, the split is inside the class.
    has_inner_splits = split == "train" and _has_inner_splits(classes)
    if not has_inner_splits:
        _check_class_depth(directory, classes)
        merged = [
            f"'{name}' merges {len(names)} subdirectories ({', '.join(names[:3])}{', ...' * (len(names) > 3)})"
            for name, names in subdirectories.items()
            if len(names) > 1
        ]
        if merged:
            warnings.append(
                f"{directory}: {format_list(merged, '; ')}. If those are the classes, move them up a level."
            )
    return [
        Sample(
            directory.joinpath(name, *parts),
            normalize_text(name),
            (has_inner_splits and len(parts) > 1 and parse_split(parts[0])) or split,
        )
        for name, files in classes.items()
        for parts in files
    ]


def _group_by_directory(files: list[Parts]) -> dict[str, list[Parts]]:
    children = defaultdict(list)
    for parts in files:
        if len(parts) > 1:
            children[parts[0]].append(parts[1:])
    return dict(children)


def _has_directory(files: list[Parts]) -> bool:
    return any(len(parts) > 1 for parts in files)


def _find_only_directory(files: list[Parts], min_depth: int) -> str | None:
    is_wrapped = bool(files) and all(len(parts) >= min_depth and parts[0] == files[0][0] for parts in files)
    return files[0][0] if is_wrapped else None


def _is_wrapper(name: str, training_samples: list[Sample]) -> bool:
    """Whether a split's only directory, as in test/test or test/unknown, is not a class."""
    is_generic = is_container_name(name) or name.casefold() in UNLABELLED_NAMES
    return is_generic and all(sample.label != normalize_text(name) for sample in training_samples)


def _has_inner_splits(classes: dict[str, list[Parts]]) -> bool:
    inner = [parts for files in classes.values() for parts in files if len(parts) > 1 and parse_split(parts[0])]
    return len(classes) > 1 and bool(inner) and all(len(parts) == 2 for parts in inner)


def _check_flat_splits(root: Path, classes: dict[str, list[Parts]]) -> None:
    """Refuse a directory that has a split's name but no class directories. Two such names are ordinary classes."""
    names = {name.casefold() for name in classes}
    ordinary = {"train"} if names.isdisjoint({"invalid"}) else {"train", "valid"}
    flat_splits = [name for name in classes if parse_split(name)]
    if len(flat_splits) == len(classes):
        raise PartnetError(
            f"{root}: its splits ({', '.join(flat_splits)}) have no class directories, and no table beside them has "
            f"labels. Sort the images into directories such as {root / 'train' / 'wren'}, or give a manifest."
        )
    for name in flat_splits:
        if name.casefold() not in ordinary:
            raise PartnetError(
                f"{root / name}: '{name}' is ambiguous: it may be a split or a class. If it is a split, sort it into "
                f"class directories or move it away. If it is a class, move all classes into {root / 'train'}."
            )


def _check_class_depth(directory: Path, classes: dict[str, list[Parts]]) -> None:
    """Refuse directories that hold whole data sets, as when an archive contains two copies of itself."""
    namesakes: dict[Parts, dict[str, Parts]] = defaultdict(dict)  # By a file's last two parts, then by class.
    for name, files in classes.items():
        inner_names = {part for parts in files for part in parts[:-1]}
        has_split_with_classes = any(parse_split(part) == "train" for parts in files for part in parts[:-2])
        if has_split_with_classes or len(inner_names & classes.keys() - {name}) >= max(2, len(classes) // 2):
            raise _make_depth_error(directory, [name])
        for parts in files:
            if len(parts) > 1:
                namesakes[parts[-2:]][name] = parts

    # Cameras reuse file names, so the content must be equal too.
    groups = [sorted(group.items())[:2] for group in namesakes.values() if len(group) > 1]
    probes = groups[:: 1 + len(groups) // COPY_PROBE_COUNT]
    copy_counts = Counter[tuple[str, str]]()
    for (first_name, first), (second_name, second) in probes:
        with suppress(OSError):
            paths = directory.joinpath(first_name, *first), directory.joinpath(second_name, *second)
            copy_counts[first_name, second_name] += filecmp.cmp(*paths, shallow=False)
    for names, count in copy_counts.most_common(1):
        if 2 * count * len(groups) / len(probes) > min(len(classes[name]) for name in names):
            raise _make_depth_error(directory, list(names))


def _make_depth_error(directory: Path, names: list[str]) -> PartnetError:
    return PartnetError(
        f"{directory}: the class directories are one level deeper, or more. These hold a data set or a copy of one, "
        f"not a class: {format_list(names, ', ')}. Give one data set, such as {directory / names[0]}."
    )
