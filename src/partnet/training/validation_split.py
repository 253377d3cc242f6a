"""Choosing the validation images of a gradient-trained recipe."""

import logging
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from partnet.data.groups import IndexedDataset, assign_folds

logger = logging.getLogger(__name__)

MAX_VALIDATION_IMAGES = 5000  # More would cost training images and time without narrowing the estimate much.


class ValidationSplit(NamedTuple):
    """Indices into the samples of an `IndexedDataset`."""

    training: np.ndarray
    validation: np.ndarray


def split_validation(
    dataset: IndexedDataset, labels: np.ndarray, fraction: float, seed: int, key: str = "descent.validation"
) -> ValidationSplit:
    """Hold out the data's own validation split or, without one, `fraction` of the groups. Log the result.

    No group lies on both sides, and every class keeps a training image. A `fraction` of 0 holds out nothing.
    `key` is the recipe key that sets it.
    """
    groups = dataset.groups
    provided_mask = np.array([sample.split == "validation" for sample in dataset.samples])
    if not fraction:
        mask = np.zeros(len(labels), bool)
    elif provided_mask.any():
        mask = provided_mask & ~np.isin(groups, groups[~provided_mask])
    else:
        mask = _select_groups(labels, groups, max(1e-3, min(fraction, MAX_VALIDATION_IMAGES / len(labels), 0.95)), seed)
    mask &= ~np.isin(groups, groups[~np.isin(labels, labels[~mask])])

    validation_count, provided_count = int(mask.sum()), int(provided_mask.sum())
    summary = f"Gradient steps use {len(labels) - validation_count:,} images"
    if provided_count and not fraction:
        logger.info(f"{summary}, the {provided_count:,} of the validation split included ({key} = 0).")
    elif provided_count:
        logger.info(f"{summary}. {validation_count:,} images of the validation split are held out for validation.")
        if moved_count := provided_count - validation_count:
            logger.warning(
                f"{moved_count:,} images of the validation split are trained on: each is in one group with a "
                "training image, or its class has no other training image."
            )
    elif validation_count:
        logger.info(f"{summary}. {validation_count:,} more are held out for validation ({key}).")
    else:
        cause = "there are too few images or groups" if fraction else f"{key} = 0"
        logger.info(f"{summary}. None are held out for validation: {cause}.")
    return ValidationSplit(np.flatnonzero(~mask), np.flatnonzero(mask))


def _select_groups(labels: np.ndarray, groups: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask of whole groups that holds about `fraction` of each class."""
    selected_count, fold_count = Fraction(fraction).limit_denominator(max(20, round(1 / fraction))).as_integer_ratio()
    folds = assign_folds(labels, groups, fold_count, seed)
    # The first folds hold the largest groups, so take evenly spaced ones.
    return np.isin(folds, ((np.arange(selected_count) + 0.5) * fold_count / selected_count).astype(int))
