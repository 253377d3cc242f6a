"""The entry points of the data readers: from the paths, tables and images that a user gives to samples."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from partnet.data.camtrap_dp import DESCRIPTOR_FILE, MEDIA_FILE, find_package_directory, read_labelled_media
from partnet.data.coco import read_coco_table
from partnet.data.columns import find_column
from partnet.data.detections import DetectorIndex, format_skip_counts, read_detector_samples
from partnet.data.directories import find_images
from partnet.data.formats import IMAGE_SUFFIXES, TABLE_SUFFIXES, TEXT_TABLE_SUFFIXES
from partnet.data.images import Source
from partnet.data.labels import merge_label_spellings, parse_label
from partnet.data.layouts import read_directory
from partnet.data.manifest import Manifest
from partnet.data.merging import merge_datasets
from partnet.data.samples import Dataset, PathArgument, Reading, Sample, normalize_text
from partnet.data.table import convert_dataframe, format_cell, is_dataframe, read_table
from partnet.errors import PartnetError, format_list
from partnet.files import check_reachable

__all__ = [
    "DataSource",
    "PathArgument",
    "Reading",
    "estimate_sample_count",
    "get_column_values",
    "read_dataset",
    "read_inputs",
    "scan_dataset",
]

logger = logging.getLogger(__name__)

# A path, a pandas DataFrame or an iterable of (image, label) pairs; or a list of any of those.
type DataSource = PathArgument | Dataset | Iterable[Any]


def read_dataset(data: DataSource, reading: Reading) -> Dataset:
    """Read labelled images, log the warnings, and raise if there are errors. A `Dataset` is returned as it is."""
    if isinstance(data, Dataset):
        return data
    dataset = scan_dataset(data, reading)
    if dataset.errors:
        raise PartnetError(format_list(dataset.errors))
    _log_warnings(dataset.warnings)
    return dataset


def scan_dataset(data: DataSource, reading: Reading) -> Dataset:
    """Read labelled images, and leave the warnings and the errors in rows for the caller to report."""
    datasets = _scan_sources(data, reading)
    warnings: list[str] = []
    if reading.boxes:
        samples = [sample for dataset in datasets for sample in dataset.samples]
        index = DetectorIndex(Path(reading.boxes).expanduser(), reading.root, samples)
        datasets = [replace(item, samples=index.attach_boxes(item.samples, warnings)) for item in datasets]
    dataset = merge_datasets(datasets)
    if counts := format_skip_counts(dataset.samples):
        warnings.append(f"{reading.boxes}: skipped the images that have no animal box ({counts}).")
    samples = [sample for sample in dataset.samples if not sample.skip_reason]
    dataset = Dataset(samples, dataset.warnings + warnings, dataset.errors)
    if not samples and not dataset.errors:
        raise PartnetError(" ".join(["The data has no labelled images.", *dataset.warnings]))
    return merge_label_spellings(dataset) if any(sample.columns for sample in samples) else dataset


def read_inputs(inputs: Source | Iterable[Source | Sample], reading: Reading) -> Iterator[Sample]:
    """Yield the samples to predict, from any mix of images, directories, manifests, DataFrames and detector files.

    Manifests are read lazily, unless `reading.boxes` is set. A sample with a `skip_reason` must get no class.
    """
    samples = (sample for item in _list_inputs(inputs) for sample in _read_input(item, reading))
    if not reading.boxes:
        yield from samples
        return
    all_samples, warnings = list(samples), list[str]()
    if any(sample.file and not sample.box and not sample.detector_result for sample in all_samples):
        index = DetectorIndex(Path(reading.boxes).expanduser(), reading.root, all_samples)
        all_samples = index.attach_boxes(all_samples, warnings)
    _log_warnings(warnings)
    yield from all_samples


def estimate_sample_count(inputs: Iterable[PathArgument], reading: Reading) -> int | None:
    """Estimate the length of `read_inputs` without parsing, for a progress bar. None if it takes parsing."""
    count = 0
    for path in (Path(item).expanduser() for item in inputs):
        if path.is_dir():
            count += len(find_images(path, []))
        elif path.suffix.lower() in TEXT_TABLE_SUFFIXES and path.is_file():
            with suppress(OSError), path.open("rb") as file:
                count += sum(not line.isspace() for line in file) - 1
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            count += 1
        else:
            return None
    return None if reading.boxes else max(count, 0)


def get_column_values(samples: Iterable[Sample], column: str) -> list[str]:
    """Return each sample's cell in a manifest column."""
    values = []
    for sample in samples:
        matches = find_column(sample.columns, column)
        if len(matches) != 1:
            known = ", ".join(sample.columns) or "none, as it does not come from a manifest"
            raise PartnetError(f"{sample.name}: it needs one column named '{column}'. Its columns are: {known}.")
        values.append(normalize_text(sample.columns[matches[0]]))
    return values


def _scan_sources(data: Any, reading: Reading) -> list[Dataset]:
    if isinstance(data, Dataset):
        return [data]
    if isinstance(data, str | os.PathLike):
        return [_scan_path(Path(data).expanduser(), reading)]
    if is_dataframe(data):
        return [Manifest(convert_dataframe(data), Path(), reading).read_dataset()]
    if isinstance(data, bytes | Image.Image | np.ndarray) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        raise PartnetError(f"data must be a path, a DataFrame or (image, label) pairs, not {type(data).__name__}.")
    datasets, samples = [], list[Sample]()
    for index, item in enumerate(data):
        if _is_pair(item):
            samples.append(_convert_pair(item, index))
        else:
            datasets += [Dataset(samples), *_scan_sources(item, reading)]
            samples = []
    return [dataset for dataset in [*datasets, Dataset(samples)] if dataset != Dataset([])] or [Dataset([])]


def _is_pair(item: object) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and not isinstance(item[0], tuple | list)


def _convert_pair(pair: tuple[Any, Any], index: int) -> Sample:
    image, label = pair
    label = label.item() if getattr(label, "ndim", None) == 0 else label  # A NumPy or torch scalar.
    if not isinstance(image, str | os.PathLike | bytes | Image.Image | np.ndarray):
        raise PartnetError(
            f"Pair {index}: the image must be a path, bytes, a Pillow image or an array, not {type(image).__name__}."
        )
    if not isinstance(label, str | int | float) or label != label:
        raise PartnetError(f"Pair {index}: the label must be a string or a number, not {label!r:.60}.")
    try:
        return Sample(_retain_source(image), parse_label(format_cell(label)))
    except ValueError as error:
        raise PartnetError(f"Pair {index}: {error}") from error


def _scan_path(path: Path, reading: Reading) -> Dataset:
    check_reachable(path)
    if not path.exists():
        raise PartnetError(f"{path}: there is no such directory or file.")
    if directory := find_package_directory(path):
        table, warnings = read_labelled_media(directory)
        dataset = Manifest(table, directory, reading).read_dataset()
        return replace(dataset, warnings=warnings + dataset.warnings)
    if path.is_dir():
        return read_directory(path, reading)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return Manifest(read_table(path, reading.path_column), path.parent, reading).read_dataset()
    if path.suffix.lower() == ".json":
        return Manifest(read_coco_table(path), path.parent, reading).read_dataset()
    raise PartnetError(
        f"{path}: this is not a data set. Give a directory of class directories, or a manifest (CSV or Excel)."
    )


def _list_inputs(inputs: Any) -> Iterable[Any]:
    is_single = isinstance(inputs, str | os.PathLike | bytes | Image.Image | np.ndarray | Sample) or is_dataframe(
        inputs
    )
    return [inputs] if is_single else inputs


def _read_input(item: Any, reading: Reading) -> Iterable[Sample]:
    if isinstance(item, Sample):
        return [item]
    if is_dataframe(item):
        return _stream_manifest(Manifest(convert_dataframe(item), Path(), reading))
    if not isinstance(item, str | os.PathLike):
        return [Sample(_retain_source(item))]
    path = Path(item).expanduser()
    if path.is_dir():
        warnings: list[str] = []
        images = find_images(path, warnings)
        if not images:
            raise PartnetError(" ".join([f"{path}: there are no images in this directory.", *warnings]))
        _log_warnings(warnings)
        return map(Sample, images)
    if path.name == DESCRIPTOR_FILE:
        path = path.with_name(MEDIA_FILE)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return _stream_manifest(Manifest(read_table(path, reading.path_column), path.parent, reading))
    if path.suffix.lower() == ".json":
        return read_detector_samples(path, reading.root)
    return [Sample(path)]


def _stream_manifest(manifest: Manifest) -> Iterator[Sample]:
    samples = manifest.stream_samples()
    _log_warnings(manifest.warnings)
    return samples


def _retain_source(source: Source) -> Source:
    """Decoding runs later, when the caller may have closed the image or overwritten the array."""
    if isinstance(source, Image.Image):
        with suppress(OSError):  # Decoding raises the same error, with an explanation.
            source.load()
    return source.copy() if isinstance(source, np.ndarray) else source


def _log_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        logger.warning(warning)
