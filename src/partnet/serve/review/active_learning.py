"""Label proposals and active learning on fixed image features, in NumPy.

Proposals come from ridge regression on one-hot labels. Images are selected by V-optimal design: each pick most reduces
the regression's predictive variance, summed over the unlabelled images and weighted toward those with a low top-2
margin. The constants were chosen by cross-validation on training images; `benchmarks/review.py` measures the result.
"""

from dataclasses import dataclass

import numpy as np

UNLABELLED = -1
RIDGE_PENALTY = 0.3
BIAS_FEATURE = 0.3
MARGIN_SCALE = 0.25  # An image's weight falls by a factor of e for each such increase in its margin.
BATCH_SIZE = 12
GROUP_SIZE = 24
# The first labels are requested in small groups: near-identical images are quick to name, but add little information.
COLD_START_LABEL_COUNT = 24
COLD_START_GROUP_SIZE = 6
MAX_BATCH_CANDIDATES = 96  # The images with the lowest margins.
MAX_GROUP_CANDIDATES = 256
MAX_TARGETS = 2048
MAX_CALIBRATION_IMAGES = 1024
MAX_SCORE_ELEMENTS = 2**22  # Bounds the (images, classes) score matrix that is in memory at once.
LOGIT_SCALES = np.arange(2.0, 15.0)
MIN_SUSPECT_CONFIDENCE = 0.7
MIN_SUSPECT_CLASS_SIZE = 5


@dataclass(frozen=True)
class Proposals:
    """The classifier's output for N images. For a labelled image it is the leave-one-out prediction."""

    classes: np.ndarray  # (N, 2) indices of the best class and the runner-up
    confidences: np.ndarray  # (N, 2)
    margins: np.ndarray  # (N,) best score minus the runner-up's
    suspect_mask: np.ndarray  # (N,) True where the other labels contradict the image's own


@dataclass(frozen=True)
class Query:
    """The images to ask about next."""

    indices: np.ndarray
    is_group: bool  # Whether they are similar, and so likely to share one class.


class ActiveLearner:
    """Holds the features and the classifier of the last `fit`."""

    def __init__(self, features: np.ndarray, seed: int = 0) -> None:
        self._mean = features.mean(axis=0)
        self._features = self._normalize_features(features)
        self._random = np.random.default_rng(seed)
        self.fit(np.full(len(features), UNLABELLED))

    def fit(self, labels: np.ndarray) -> Proposals | None:
        """Fit to (N,) class indices, with `UNLABELLED` for unknown ones. Returns None below two classes."""
        self._labels, self._margins = labels, np.zeros(len(labels), np.float32)
        indices = np.flatnonzero(labels != UNLABELLED)
        self._class_indices, targets = np.unique(labels[indices], return_inverse=True)
        labelled = self._features[indices]
        penalty = RIDGE_PENALTY * np.eye(labelled.shape[1], dtype=np.float32)
        self._covariance = np.linalg.inv(labelled.T @ labelled + penalty)
        if len(self._class_indices) < 2:
            return None
        order = np.argsort(targets, kind="stable")
        class_sums = np.add.reduceat(labelled[order], np.flatnonzero(np.diff(targets[order], prepend=-1)))
        self._weights = self._covariance @ class_sums.T
        proposals = self._compute_proposals(indices, targets)
        self._margins = proposals.margins
        return proposals

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return the class indices of new images. The last `fit` must have had two classes."""
        return np.asarray(self._class_indices[(self._normalize_features(features) @ self._weights).argmax(axis=1)])

    def select_query(self, available_mask: np.ndarray) -> Query:
        """Select the most informative images among `available_mask`, or a group while there are few labels."""
        if len(self._class_indices) < 2 or np.count_nonzero(self._labels != UNLABELLED) < COLD_START_LABEL_COUNT:
            return self.select_group(available_mask, COLD_START_GROUP_SIZE)
        available = np.flatnonzero(available_mask)
        candidates = available[np.argsort(self._margins[available], kind="stable")[:MAX_BATCH_CANDIDATES]]
        indices = self._select_by_variance_reduction(candidates, available, BATCH_SIZE)
        return Query(indices[np.argsort(self._predict_rows(indices), kind="stable")], is_group=False)

    def select_group(self, available_mask: np.ndarray, size: int = GROUP_SIZE) -> Query:
        """Select the nearest neighbors of an image that represents many unlabelled ones, most similar first."""
        available = np.flatnonzero(available_mask)
        centers = self._select_by_variance_reduction(self._subsample(available, MAX_GROUP_CANDIDATES), available, 1)
        return Query(self.find_neighbors(centers[0], available_mask, size) if len(centers) else centers, is_group=True)

    def find_neighbors(self, index: int, mask: np.ndarray, count: int) -> np.ndarray:
        """Return the indices of the `count` images among `mask` that are most similar to image `index`."""
        indices = np.flatnonzero(mask)
        similarities = (self._features @ self._features[index])[indices]
        return np.asarray(indices[np.argsort(-similarities, kind="stable")[:count]])

    def _normalize_features(self, features: np.ndarray) -> np.ndarray:
        centered = features - self._mean
        unit = centered / np.maximum(np.linalg.norm(centered, axis=1, keepdims=True), 1e-6)
        return np.pad(unit, ((0, 0), (0, 1)), constant_values=BIAS_FEATURE).astype(np.float32, copy=False)

    def _predict_rows(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray((self._features[indices] @ self._weights).argmax(axis=1))

    def _subsample(self, indices: np.ndarray, count: int) -> np.ndarray:
        return indices if len(indices) <= count else self._random.choice(indices, count, replace=False)

    def _compute_proposals(self, labelled_indices: np.ndarray, labelled_targets: np.ndarray) -> Proposals:
        image_count, class_count = len(self._features), len(self._class_indices)
        targets = np.zeros(image_count, int)
        targets[labelled_indices] = labelled_targets
        leverages, labelled = np.zeros(image_count, np.float32), self._features[labelled_indices]
        leverages[labelled_indices] = ((labelled @ self._covariance) * labelled).sum(axis=1)

        def compute_scores(indices: np.ndarray) -> np.ndarray:
            # Ridge regression's leave-one-out identity. Unlabelled images have a leverage of 0.
            scores = self._features[indices] @ self._weights
            scores[np.arange(len(indices)), targets[indices]] -= leverages[indices]
            return np.asarray(scores / (1 - leverages[indices, None]))

        calibration = self._subsample(labelled_indices, MAX_CALIBRATION_IMAGES)
        logit_scale = _fit_logit_scale(compute_scores(calibration), targets[calibration])
        classes, confidences = np.empty((image_count, 2), int), np.empty((image_count, 2))
        margins = np.empty(image_count, np.float32)
        for indices in np.array_split(np.arange(image_count), 1 + image_count * class_count // MAX_SCORE_ELEMENTS):
            scores = compute_scores(indices)
            classes[indices] = top2 = np.argpartition(-scores, (0, 1), axis=1)[:, :2]
            confidences[indices] = np.take_along_axis(_compute_probabilities(logit_scale * scores), top2, axis=1)
            margins[indices] = -np.diff(np.take_along_axis(scores, top2, axis=1))[:, 0]
        suspect_mask = (
            (self._labels != UNLABELLED)
            & (classes[:, 0] != targets)
            & (confidences[:, 0] >= MIN_SUSPECT_CONFIDENCE)
            & (np.bincount(labelled_targets)[targets] >= MIN_SUSPECT_CLASS_SIZE)
        )
        return Proposals(self._class_indices[classes], confidences, margins, suspect_mask)

    def _select_by_variance_reduction(self, candidates: np.ndarray, available: np.ndarray, count: int) -> np.ndarray:
        targets = self._subsample(available, MAX_TARGETS)
        weights = np.exp(-self._margins[targets] / MARGIN_SCALE)
        # Columns are the candidates, then the targets.
        covariances = self._features[candidates] @ self._covariance @ self._features[np.r_[candidates, targets]].T
        selected: list[int] = []
        for _ in range(min(count, len(candidates))):
            variances = covariances.diagonal() + RIDGE_PENALTY
            gains = covariances[:, len(candidates) :] ** 2 @ weights / variances
            gains[selected] = -1
            selected.append(best := int(gains.argmax()))
            # The posterior covariance does not depend on the label, so it can be updated before the label is known.
            covariances -= np.outer(covariances[:, best], covariances[best] / variances[best])
        return candidates[selected]


def _compute_probabilities(logits: np.ndarray) -> np.ndarray:
    """Softmax with an extra logit of 0, which stands for the classes that have no label yet."""
    exponentials = np.exp(np.minimum(logits, 50))
    return np.asarray(exponentials / (1 + exponentials.sum(axis=1, keepdims=True)))


def _fit_logit_scale(scores: np.ndarray, targets: np.ndarray) -> float:
    """Temperature scaling: return the factor that maximizes the likelihood of `targets`."""
    rows = np.arange(len(targets))
    likelihoods = [np.log(_compute_probabilities(scale * scores)[rows, targets]).sum() for scale in LOGIT_SCALES]
    return float(LOGIT_SCALES[np.argmax(likelihoods)])
