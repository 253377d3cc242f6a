"""Part metrics, against ground-truth boxes and keypoints that training never reads."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from partnet.data.samples import Annotation

# The baseline: three boxes near the center, as fractions of the image size.
FIXED_BOXES = np.array([(x - 0.15, y - 0.15, x + 0.15, y + 0.15) for x, y in [(0.5, 0.4), (0.4, 0.55), (0.6, 0.55)]])


@dataclass(frozen=True)
class PartMetrics:
    on_object: float  # Percentage of part centers inside the object's box.
    overlap: float  # Mean pairwise IoU of an image's parts.
    keypoint_error: float | None  # In percent of the object's box. None without the parts of training images.
    nmi: float  # Between each keypoint's name and its nearest part, in percent.
    ari: float


@dataclass(frozen=True)
class AnnotatedParts:
    """The (N, P, 4) part boxes of N images, with their annotations."""

    boxes: np.ndarray
    annotations: list[Annotation]

    @property
    def centers(self) -> np.ndarray:
        return np.asarray((self.boxes[..., :2] + self.boxes[..., 2:]) / 2)

    @property
    def keypoints(self) -> np.ndarray:
        return np.stack([annotation.keypoints for annotation in self.annotations])

    def normalize_points(self, points: np.ndarray) -> np.ndarray:
        """Convert (N, K, 2) points to fractions of each object's box."""
        object_boxes = np.array([annotation.box for annotation in self.annotations])[:, None]
        return np.asarray((points - object_boxes[..., :2]) / (object_boxes[..., 2:] - object_boxes[..., :2]))


def make_fixed_boxes(image_sizes: np.ndarray) -> np.ndarray:
    """Return the (N, 3, 4) baseline boxes for (N, 2) image sizes."""
    return np.asarray(FIXED_BOXES * np.tile(image_sizes, 2)[:, None])


def compute_part_metrics(test: AnnotatedParts, training: AnnotatedParts | None) -> PartMetrics:
    centers = test.normalize_points(test.centers)
    ious = [compute_box_iou(test.boxes[:, a], test.boxes[:, b]) for a, b in combinations(range(centers.shape[1]), 2)]
    return PartMetrics(
        100 * float(((centers >= 0) & (centers <= 1)).all(axis=2).mean()),
        float(np.mean(ious)) if ious else 0.0,
        _compute_keypoint_error(test, training) if training else None,
        *_compute_nmi_and_ari(test),
    )


def compute_box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the elementwise intersection over union of two (..., 4) arrays of boxes."""

    def compute_area(top_left: np.ndarray, bottom_right: np.ndarray) -> np.ndarray:
        return np.asarray((bottom_right - top_left).clip(min=0).prod(axis=-1))

    intersection = compute_area(
        np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:])
    )
    union = compute_area(first[..., :2], first[..., 2:]) + compute_area(second[..., :2], second[..., 2:]) - intersection
    return np.asarray(intersection / np.maximum(union, 1e-12))


def _compute_keypoint_error(test: AnnotatedParts, training: AnnotatedParts) -> float:
    """Fit a linear regression from part centers to each keypoint on `training`, and measure its error on `test`."""

    def build_design_matrix(parts: AnnotatedParts) -> np.ndarray:
        centers = parts.normalize_points(parts.centers).reshape(len(parts.boxes), -1)
        return np.column_stack([centers, np.ones(len(centers))])

    training_inputs, test_inputs = build_design_matrix(training), build_design_matrix(test)
    keypoints = (parts.normalize_points(parts.keypoints).swapaxes(0, 1) for parts in (training, test))
    distances = []
    for training_targets, test_targets in zip(*keypoints, strict=True):
        visible = ~np.isnan(training_targets[:, 0])
        if visible.any():
            coefficients = np.linalg.lstsq(training_inputs[visible], training_targets[visible], rcond=None)[0]
            distances.append(np.linalg.norm(test_inputs @ coefficients - test_targets, axis=1))
    return 100 * float(np.nanmean(distances))


def _compute_nmi_and_ari(test: AnnotatedParts) -> tuple[float, float]:
    """Compute both from the contingency table of keypoint names by nearest parts."""
    keypoints = test.keypoints
    image_indices, keypoint_indices = np.nonzero(~np.isnan(keypoints[..., 0]))
    offsets = test.centers[image_indices] - keypoints[image_indices, keypoint_indices][:, None]
    table = np.zeros((keypoints.shape[1], test.boxes.shape[1]))
    np.add.at(table, (keypoint_indices, np.linalg.norm(offsets, axis=2).argmin(axis=1)), 1)

    def compute_entropy(counts: np.ndarray) -> float:
        frequencies = counts[counts > 0] / counts.sum()
        return float(-(frequencies * np.log(frequencies)).sum())

    def count_pairs(counts: np.ndarray) -> float:
        return float((counts * (counts - 1) / 2).sum())

    keypoint_counts, part_counts = table.sum(axis=1), table.sum(axis=0)
    marginal_entropy = compute_entropy(keypoint_counts) + compute_entropy(part_counts)
    nmi = 2 * (marginal_entropy - compute_entropy(table)) / max(marginal_entropy, 1e-12)
    keypoint_pairs, part_pairs = count_pairs(keypoint_counts), count_pairs(part_counts)
    expected_pairs = keypoint_pairs * part_pairs / max(count_pairs(table.sum(keepdims=True)), 1)
    ari = (count_pairs(table) - expected_pairs) / max((keypoint_pairs + part_pairs) / 2 - expected_pairs, 1e-12)
    return 100 * nmi, 100 * ari
