"""A two-point learning curve, which estimates whether more training images would improve the accuracy."""

from typing import NamedTuple

import numpy as np
import torch

from partnet.evaluation.metrics import compute_paired_difference, compute_percentage
from partnet.training.folds import NEVER_HELD_OUT
from partnet.training.lda import RunningMoments, fit_lda

MAX_EVALUATED_IMAGES = 3000
MIN_EVALUATED_IMAGES = 20
SHRINKAGE = 0.5
BATCH_SIZE = 4096


class LearningCurve(NamedTuple):
    """The held-out top-1 of a linear probe on the frozen features, in percent."""

    half_top1: float  # Trained on half of the training folds
    full_top1: float
    gain_interval: tuple[float, float]  # The 95% interval of the paired difference


def compute_learning_curve(
    embeddings: np.ndarray, labels: np.ndarray, folds: np.ndarray, groups: np.ndarray
) -> LearningCurve | None:
    """Cross-validate a probe on (N, D) `embeddings`, trained on all the other folds and on each half of them.

    Returns None if there are too few folds or images, or if the backbone was tuned on some, which would leak labels.
    """
    fold_ids = np.unique(folds)
    if len(fold_ids) < 3 or NEVER_HELD_OUT in fold_ids:
        return None
    evaluated: list[int] = []
    half_correct, full_correct = [], []
    for fold in fold_ids:
        other_folds = fold_ids[fold_ids != fold]
        half_masks = [np.isin(folds, half) for half in np.array_split(other_folds, 2)]
        # A class that is missing from a half would count as a gain, however easy it is.
        is_known = np.isin(labels, labels[half_masks[0]]) & np.isin(labels, labels[half_masks[1]])
        indices = np.random.default_rng(0).permutation(np.flatnonzero(is_known & (folds == fold)))
        indices = indices[: MAX_EVALUATED_IMAGES - len(evaluated)]
        if not len(indices):
            continue
        full, *halves = (
            _predict_with_lda(embeddings, labels, np.flatnonzero(mask), indices) == labels[indices]
            for mask in (folds != fold, *half_masks)
        )
        evaluated += indices.tolist()
        half_correct.append(np.mean(halves, axis=0))
        full_correct.append(full)
    if len(evaluated) < MIN_EVALUATED_IMAGES:
        return None
    half, full = np.concatenate(half_correct), np.concatenate(full_correct)
    _, low, high = compute_paired_difference(full, half, groups[evaluated])
    return LearningCurve(compute_percentage(half), compute_percentage(full), (low, high))


def _predict_with_lda(
    embeddings: np.ndarray, labels: np.ndarray, training_indices: np.ndarray, test_indices: np.ndarray
) -> np.ndarray:
    """Return the class of each test image, by linear discriminant analysis with shrinkage and uniform priors."""
    moments = RunningMoments(int(labels.max()) + 1, embeddings.shape[1])
    for start in range(0, len(training_indices), BATCH_SIZE):
        batch = training_indices[start : start + BATCH_SIZE]
        moments.add(torch.from_numpy(embeddings[batch]).float(), torch.from_numpy(labels[batch]))
    classifier = fit_lda(moments.compute(), SHRINKAGE, torch.ones(embeddings.shape[1]))
    return classifier.compute_logits(torch.from_numpy(embeddings[test_indices]).float()).argmax(dim=1).numpy()
