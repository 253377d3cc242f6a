"""Data set validation: what `partnet check` reports before training."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from partnet.data.duplicates import group_duplicates
from partnet.data.fingerprints import Fingerprints, compute_fingerprints
from partnet.data.graphs import split_indices
from partnet.data.sources import DataSource, Reading, scan_dataset

MIN_CLASS_IMAGES = 5
MAX_LISTED_CLASSES = 200
IGNORED_CHARACTERS = re.compile(r"[\s_\-\u2013'\u2019]")


@dataclass(frozen=True)
class DuplicateGroup:
    paths: list[str]
    exact: bool  # The files are identical.
    labels: list[str]
    splits: list[str]

    @property
    def is_conflicting(self) -> bool:
        """Duplicates across splits inflate the test score, and duplicates across classes contradict each other."""
        return len(self.splits) > 1 or len(self.labels) > 1


@dataclass(frozen=True)
class ValidationReport:
    """The field names are the keys of `check --json`."""

    photos: int  # The number of samples.
    categories: int  # The number of classes.
    classes: dict[str, int]  # Samples by class, in all splits.
    splits: dict[str, int]  # Samples by split.
    bad_rows: list[str]
    unreadable: list[str]
    duplicates: list[DuplicateGroup]  # The conflicting ones first.
    thin_categories: dict[str, int]  # Training samples of each class that has fewer than MIN_CLASS_IMAGES.
    similar_names: list[list[str]]
    notices: list[str]

    @property
    def blocks_training(self) -> bool:
        return bool(self.bad_rows or self.unreadable)


def check(data: DataSource, *, reading: Reading = Reading()) -> ValidationReport:
    """Count the classes, and find invalid rows, unreadable files, duplicates, small classes and similar names."""
    dataset = scan_dataset(data, reading)
    fingerprints = compute_fingerprints(dataset.samples)
    class_counts = dict(sorted(Counter(sample.label for sample in dataset.samples).items()))
    training_counts = Counter(sample.label for sample in dataset.get_training_samples())
    return ValidationReport(
        photos=len(dataset.samples),
        categories=len(class_counts),
        classes=class_counts,
        splits=dict(Counter(sample.split for sample in dataset.samples).most_common()),
        bad_rows=dataset.errors,
        unreadable=fingerprints.unreadable,
        duplicates=sorted(_list_duplicates(fingerprints), key=lambda group: not group.is_conflicting),
        thin_categories={
            name: training_counts[name] for name in class_counts if training_counts[name] < MIN_CLASS_IMAGES
        },
        similar_names=find_similar_names(class_counts),
        notices=dataset.warnings,
    )


def find_similar_names(class_names: Iterable[str]) -> list[list[str]]:
    """Return the sets of names that differ only in letter case, spaces, hyphens, underscores or apostrophes."""
    spellings = defaultdict(list)
    for name in class_names:
        spellings[IGNORED_CHARACTERS.sub("", name.casefold())].append(name)
    return [names for names in spellings.values() if len(names) > 1]


def format_class_counts(counts: Mapping[str, int]) -> str:
    """Format class names with their image counts, as in `Classes: robin (12), wren (7)`."""
    items = [f"{name} ({count:,})" for name, count in sorted(counts.items())]
    if len(items) > MAX_LISTED_CLASSES:
        items[MAX_LISTED_CLASSES:] = [f"and {len(items) - MAX_LISTED_CLASSES:,} more ('check --json' lists all)"]
    return f"Classes: {', '.join(items)}"


def _list_duplicates(fingerprints: Fingerprints) -> list[DuplicateGroup]:
    samples = fingerprints.samples
    return [
        DuplicateGroup(
            paths=[samples[index].file or f"image {index}" for index in indices],
            exact=len({fingerprints.digests[index] for index in indices}) == 1,
            labels=sorted({samples[index].label for index in indices}),
            splits=sorted({samples[index].split for index in indices}),
        )
        for indices in split_indices(group_duplicates(fingerprints))
        if len(indices) > 1
    ]
