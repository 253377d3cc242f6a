"""Samples that are verified and grouped, ready for training or evaluation."""

import logging
from dataclasses import dataclass

import numpy as np

from partnet.data.bursts import link_burst_frames
from partnet.data.duplicates import group_duplicates
from partnet.data.fingerprints import compute_fingerprints
from partnet.data.graphs import find_components, link_equal_keys, split_indices
from partnet.data.samples import Sample
from partnet.data.signatures import compute_signatures
from partnet.data.sources import get_column_values
from partnet.errors import PhotoError, format_list

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class IndexedDataset:
    samples: list[Sample]
    digests: list[str]
    groups: np.ndarray  # (N,) ids. A group stays on one side of every held-out split.
    grouped_by: str  # Describes the grouping, for the log.
    signatures: np.ndarray  # (N, K) float16, for `match_training_images`.
    unreadable: list[str]  # An error message for each sample that was skipped.


def index_samples(
    samples: list[Sample], group_column: str | None = None, *, skip_unreadable: bool = False
) -> IndexedDataset:
    """Decode every image once, so that an unreadable one is found before the slow work, and group the samples.

    Boxes of one image, duplicates, bursts and equal values of `group_column` each share a group.
    """
    if group_column:
        get_column_values(samples, group_column)  # Reports a missing column before the images are read.
    fingerprints = compute_fingerprints(samples)
    samples, unreadable = fingerprints.samples, fingerprints.unreadable
    if unreadable and not (skip_unreadable and samples):
        hint = "\n'partnet check' lists every unreadable image, and 'train --skip-unreadable' skips them."
        raise PhotoError(format_list(unreadable) + hint * bool(samples))
    if unreadable:
        logger.warning("\n".join([f"Skipped {len(unreadable):,} unreadable images:", *unreadable]))

    edges = [
        link_equal_keys(sample.file or id(sample.source) for sample in samples),
        link_equal_keys(group_duplicates(fingerprints).tolist()),
        link_burst_frames(fingerprints),
    ]
    if group_column:  # A blank cell links nothing.
        edges.append(
            link_equal_keys(cell or index for index, cell in enumerate(get_column_values(samples, group_column)))
        )
    return IndexedDataset(
        samples,
        fingerprints.digests,
        find_components(len(samples), *edges),
        f"the column '{group_column}', duplicates and bursts" if group_column else "duplicates and bursts",
        compute_signatures(fingerprints.thumbnails),
        unreadable,
    )


def assign_folds(labels: np.ndarray, groups: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return an (N,) fold index for each sample. Each whole group goes to the fold with the fewest of its classes."""
    members = split_indices(groups)
    shuffled = [members[index] for index in np.random.default_rng(seed).permutation(len(members))]
    class_counts, fold_sizes = np.zeros((fold_count, labels.max() + 1)), np.zeros(fold_count)
    folds = np.zeros(len(labels), np.int64)
    for indices in sorted(shuffled, key=len, reverse=True):
        fold = np.lexsort([fold_sizes, class_counts[:, labels[indices]].sum(axis=1)])[0]
        np.add.at(class_counts[fold], labels[indices], 1)
        fold_sizes[fold] += len(indices)
        folds[indices] = fold
    return folds
