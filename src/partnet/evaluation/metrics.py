"""Accuracy, its confidence interval, and calibration metrics."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Z_95 = 1.959964
CALIBRATION_BINS = 15


def compute_percentage(values: np.ndarray) -> float:
    """Return 100 times the mean of `values`."""
    return 100 * float(np.mean(values))


def compute_standard_error(values: np.ndarray, groups: np.ndarray) -> float:
    """Return the cluster-robust standard error of the mean of `values`, which may be correlated within `groups`."""
    residuals = np.bincount(groups, weights=values - np.mean(values))
    return float(np.sqrt(np.sum(residuals**2)) / len(values))


def compute_accuracy_interval(correct: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Return Wilson's 95% interval in percent, on the effective sample size of the grouped images."""
    rate, error = float(np.mean(correct)), compute_standard_error(correct.astype(float), groups)
    # With no variance between groups to estimate it from, each group counts as one image.
    count = min(len(correct), rate * (1 - rate) / error**2) if error > 1e-12 else len(np.unique(groups))
    center = rate + Z_95**2 / (2 * count)
    half_width = Z_95 * (rate * (1 - rate) / count + (Z_95 / (2 * count)) ** 2) ** 0.5
    scale = 100 / (1 + Z_95**2 / count)
    return max(0.0, scale * (center - half_width)), min(100.0, scale * (center + half_width))


def compute_paired_difference(first: np.ndarray, second: np.ndarray, groups: np.ndarray) -> tuple[float, float, float]:
    """Return the mean of `first - second` in percentage points, then the bounds of its 95% interval."""
    differences = first.astype(float) - second
    mean, half_width = compute_percentage(differences), 100 * Z_95 * compute_standard_error(differences, groups)
    return mean, mean - half_width, mean + half_width


def compute_calibration_bins(confidence: np.ndarray, correct: np.ndarray, bins: int = CALIBRATION_BINS) -> np.ndarray:
    """Return the image count, mean confidence and accuracy of each nonempty bin of equal width."""
    bin_indices = np.minimum((confidence * bins).astype(int), bins - 1)
    masks = [bin_indices == index for index in np.unique(bin_indices)]
    return np.array([(mask.sum(), confidence[mask].mean(), correct[mask].mean()) for mask in masks])


def compute_calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """Return the expected calibration error (ECE), in percent."""
    counts, mean_confidences, accuracies = compute_calibration_bins(confidence, correct).T
    return 100 * float(np.average(np.abs(mean_confidences - accuracies), weights=counts))


class ClassRecall(NamedTuple):
    class_index: int
    recall: float  # In percent.
    image_count: int


@dataclass(frozen=True)
class HeldOut:
    """Predictions for N training images, each by a model that did not train on its group."""

    confidence: np.ndarray
    correct: np.ndarray
    groups: np.ndarray
    labels: np.ndarray | None = None  # True class indices. Model formats 1 and 2 do not store them.

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> HeldOut:
        return cls(arrays["confidence"], arrays["correct"], arrays["groups"], arrays.get("labels"))

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in vars(self).items() if array is not None}

    @property
    def top1(self) -> float:
        return compute_percentage(self.correct)

    @property
    def interval(self) -> tuple[float, float]:
        return compute_accuracy_interval(self.correct, self.groups)

    @property
    def balanced(self) -> float | None:
        """The mean recall over classes in percent, or None without `labels`."""
        recalls = [item.recall for item in self.compute_class_recalls()]
        return float(np.mean(recalls)) if recalls else None

    def compute_class_recalls(self) -> list[ClassRecall]:
        """Return the recall of each class that has held-out images, lowest first. Empty without `labels`."""
        if self.labels is None:
            return []
        counts, correct_counts = np.bincount(self.labels), np.bincount(self.labels, weights=self.correct)
        recalls = [
            ClassRecall(index, float(100 * correct_counts[index] / counts[index]), int(counts[index]))
            for index in np.flatnonzero(counts).tolist()
        ]
        return sorted(recalls, key=lambda item: item.recall)

    def find_threshold(self, precision: float) -> float | None:
        """Return the lowest confidence at or above which `precision` percent of the predictions are correct."""
        order = np.argsort(-self.confidence, kind="stable")
        confidences = self.confidence[order]
        reached = 100 * np.cumsum(self.correct[order]) >= precision * np.arange(1, len(order) + 1)
        reached[:-1] &= confidences[:-1] > confidences[1:]  # A threshold cannot separate equal confidences.
        return float(confidences[reached][-1]) if reached.any() else None
