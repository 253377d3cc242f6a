"""Rank the training images by how likely their label is wrong, from cross-validated predictions."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from partnet.data.samples import Sample
from partnet.inference.writers import write_rows

logger = logging.getLogger(__name__)

MAX_LOGGED_SUSPECTS = 10
# A class is rare beside one with this many times its images. Its errors toward that class are then expected...
RARITY_RATIO = 4
# ...unless its other images reach this recall, counted as if it had one more error (which takes 9 images).
MIN_RELIABLE_RECALL = 0.9


class RankedImage(NamedTuple):
    """One row of the suspects file."""

    path: str
    label: str
    looks_like: str
    label_score: float
    suspect: bool


def rank_suspects(
    samples: list[Sample], class_names: list[str], labels: np.ndarray, label_scores: np.ndarray, predictions: np.ndarray
) -> list[RankedImage]:
    """Rank the held-out images by their label's probability, lowest first. Errors that rarity explains come last.

    Args:
        labels: (N,) class indices.
        label_scores: (N,) the held-out probability of each image's label, or NaN if it was never held out.
        predictions: (N,) the held-out predicted class indices.
    """
    is_held_out = ~np.isnan(label_scores)
    is_wrong = is_held_out & (predictions != labels)
    image_counts, held_out_counts, correct_counts = (
        np.bincount(labels[mask], minlength=len(class_names))
        for mask in (slice(None), is_held_out, is_held_out & ~is_wrong)
    )
    is_reliable = correct_counts >= MIN_RELIABLE_RECALL * held_out_counts
    is_rare = RARITY_RATIO * image_counts[labels] <= image_counts[predictions]
    is_explained = is_wrong & is_rare & ~is_reliable[labels]
    order = np.lexsort([label_scores, is_explained])
    return [
        RankedImage(
            samples[index].name,
            samples[index].label,
            class_names[predictions[index]],
            float(label_scores[index]),
            bool(is_wrong[index] and not is_explained[index]),
        )
        for index in order[is_held_out[order]].tolist()
    ]


def log_suspects(ranking: list[RankedImage]) -> None:
    if suspects := [image for image in ranking if image.suspect][:MAX_LOGGED_SUSPECTS]:
        logger.info("These images may be mislabelled, or only difficult (--suspects FILE.csv ranks all images):")
        for image in suspects:
            logger.info(f"  {image.path}: labelled {image.label}, looks like {image.looks_like}")


def write_suspects(path: Path, ranking: list[RankedImage], overwrite: bool) -> None:
    write_rows(path, RankedImage._fields, (image._asdict() for image in ranking), overwrite=overwrite)
