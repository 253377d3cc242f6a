"""From the samples that a user names to the items of a review: identity, display name and any existing label."""

import hashlib
import logging
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from partnet.data.box_columns import find_box_format
from partnet.data.columns import (
    DIRECTORY_COLUMNS,
    LABEL_COLUMNS,
    PATH_COLUMNS,
    find_column,
    find_known_columns,
)
from partnet.data.detections import format_skip_counts
from partnet.data.labels import parse_label
from partnet.data.samples import Sample, normalize_text
from partnet.data.sources import Reading
from partnet.errors import PartnetError, format_list
from partnet.serve.review.labels_file import (
    BOX_COLUMNS,
    ORIGINAL_LABEL,
    REQUIRED_COLUMNS,
    SampleKey,
    can_store_path,
    get_sample_key,
)

logger = logging.getLogger(__name__)

MAX_ITEMS = 200_000


@dataclass(frozen=True, slots=True)
class Item:
    id: str  # Stable between runs, so that an open page survives a restart.
    key: SampleKey
    sample: Sample
    name: str
    original_label: str  # From the input, not yet confirmed. Empty if it has none.
    extra_columns: dict[str, str]  # Copied to the item's new row in the labels file.


def collect_items(samples: Iterable[Sample], reading: Reading, class_names: Collection[str]) -> list[Item]:
    """Deduplicate `samples`, and drop those that cannot be labelled.

    A sample's original label is its manifest's label or, without a manifest, its directory's name if that is one of
    `class_names`.
    """
    items: dict[SampleKey, Item] = {}
    known_names, skipped_samples, unstorable_paths = set(class_names), [], []
    for sample in samples:
        if sample.skip_reason:
            skipped_samples.append(sample)
        elif not can_store_path(sample.name):
            unstorable_paths.append(sample.name)
        elif (key := get_sample_key(sample.name, sample.box)) not in items:
            items[key] = _create_item(key, sample, reading, known_names)
        if len(items) > MAX_ITEMS:
            raise PartnetError(f"review takes at most {MAX_ITEMS:,} images at a time. Name fewer directories.")
    if skipped_samples:
        logger.info(f"Left out the detector entries that have no animal: {format_skip_counts(skipped_samples)}.")
    if unstorable_paths:
        logger.warning(
            "Left out these files, whose paths are not UTF-8, contain a backslash, or end in a space or quote. "
            "Rename them:\n" + format_list(unstorable_paths)
        )
    if not items:
        raise PartnetError("There are no images to review.")
    prefix_length = 0
    with suppress(ValueError):  # The paths are on several drives.
        directories = {Path(item.name).parent for item in items.values()}
        prefix_length = len(os.path.commonpath(directories).rstrip(os.sep)) + 1
    return [replace(item, name=item.name[prefix_length:]) for item in items.values()]


def _create_item(key: SampleKey, sample: Sample, reading: Reading, class_names: set[str]) -> Item:
    path, columns, label = os.path.abspath(sample.name), _remove_prediction_columns(dict(sample.columns)), ""
    if columns:
        label_columns = find_known_columns(columns, (reading.label_column, *LABEL_COLUMNS))[:1]
        path_columns = find_known_columns(columns, (reading.path_column, *PATH_COLUMNS))[:1]
        for name in (*label_columns, *find_column(columns, ORIGINAL_LABEL)):
            with suppress(ValueError):  # The cell is blank.
                label = label or parse_label(columns[name])
        box_format = find_box_format(list(columns), [columns]) if sample.box else None
        own_columns = find_known_columns(columns, (*REQUIRED_COLUMNS, ORIGINAL_LABEL, *BOX_COLUMNS, *DIRECTORY_COLUMNS))
        for name in (*label_columns, *path_columns, *own_columns, *(box_format.columns if box_format else ())):
            columns.pop(name, None)
    elif not sample.columns and (directory_name := normalize_text(Path(path).parent.name)) in class_names:
        label = directory_name
    item_id = hashlib.blake2b(repr(key).encode(), digest_size=8).hexdigest()
    return Item(item_id, key, sample, path, label, ({ORIGINAL_LABEL: label} if label else {}) | columns)


def _remove_prediction_columns(columns: dict[str, str]) -> dict[str, str]:
    """Cut a row of `predict`'s CSV to the user's own columns, which come first. Its `label` is no person's label."""
    names = list(columns)
    if "runner_up_confidence" not in names:
        return columns
    end = next((names.index(name) for name in ("predicted_label", "label") if name in names), len(names))
    return {name: columns[name] for name in names[:end]}
