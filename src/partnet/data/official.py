"""CUB-200-2011, Flowers 102 and Oxford-IIIT Pet, as unpacked from their archives."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from partnet.data.samples import Annotation, Dataset, Sample, Split
from partnet.errors import PartnetError
from partnet.files import read_text


def read_official_dataset(root: Path) -> Dataset | None:
    """Return the data set in `root`, if it has one of the official layouts."""
    for directory, marker, read in (
        (root, "train_test_split.txt", _read_cub),
        (root / "CUB_200_2011", "train_test_split.txt", _read_cub),
        (root, "setid.mat", _read_flowers),
        (root, "annotations/trainval.txt", _read_pets),
    ):
        if (directory / marker).is_file():
            try:
                return Dataset(read(directory))
            except (KeyError, IndexError, ValueError, OSError) as error:
                raise PartnetError(
                    f"{directory}: the lists of this data set are corrupt or do not match ({error!r}). "
                    "Unpack the archive again."
                ) from error
    return None


def _read_rows(path: Path, max_splits: int = -1) -> list[list[str]]:
    lines = (line.strip() for line in read_text(path).splitlines())
    return [line.split(maxsplit=max_splits) for line in lines if line and not line.startswith("#")]


def _read_cub(root: Path) -> list[Sample]:
    names, flags, classes, labels = (
        dict(_read_rows(root / f"{table}.txt", 1))
        for table in ("images", "train_test_split", "classes", "image_class_labels")
    )
    splits: dict[str, Split] = {"1": "train", "0": "test"}
    annotations = _read_cub_annotations(root)
    return [
        Sample(root / "images" / name, classes[labels[key]], splits[flags[key]], annotation=annotations.get(key))
        for key, name in names.items()
    ]


def _read_cub_annotations(root: Path) -> dict[str, Annotation]:
    boxes, locations = root / "bounding_boxes.txt", root / "parts" / "part_locs.txt"
    if not (boxes.is_file() and locations.is_file()):
        return {}
    keypoints = defaultdict(list)
    for image_id, _, x, y, visible in _read_rows(locations):
        keypoints[image_id].append((float(x), float(y)) if visible == "1" else (np.nan, np.nan))
    annotations = {}
    for image_id, *values in _read_rows(boxes):
        left, top, width, height = map(float, values)
        annotations[image_id] = Annotation((left, top, left + width, top + height), np.array(keypoints[image_id]))
    return annotations


def _read_flowers(root: Path) -> list[Sample]:
    from scipy.io import loadmat

    labels, sets = loadmat(root / "imagelabels.mat")["labels"][0], loadmat(root / "setid.mat")
    splits: dict[str, Split] = {"trnid": "train", "valid": "validation", "tstid": "test"}
    return [
        Sample(root / "jpg" / f"image_{number:05d}.jpg", f"{labels[number - 1]:03d}", split)
        for name, split in splits.items()
        for number in sets[name][0].tolist()
    ]


def _read_pets(root: Path) -> list[Sample]:
    splits: dict[str, Split] = {"trainval": "train", "test": "test"}
    return [
        Sample(root / "images" / f"{name}.jpg", name.rpartition("_")[0], split)
        for table, split in splits.items()
        for name, *_ in _read_rows(root / "annotations" / f"{table}.txt")
    ]
