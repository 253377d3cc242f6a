"""Burst detection. Frames of one burst on both sides of a split would inflate the held-out accuracy.

Three cues find them: capture times, camera motion between consecutive files, and backbone embeddings. A burst has
one label, and no cue may take most of a class, since a continuous session or a distinctive class looks like one.
"""

from datetime import datetime
from itertools import pairwise

import numpy as np

from partnet.data.fingerprints import LUMA_WEIGHTS, Fingerprints, downsample_thumbnails
from partnet.data.graphs import find_components, link_equal_keys, split_indices

MAX_CLASS_SHARE, MAX_BURST_SIZE = 2 / 3, 200
SHORT_BURST_SIZE = 10  # Where the cue is unmistakable, this many frames may be all of a class.
# Seconds between frames, and the size that is allowed whatever the class's. A longer run is cut at the next interval.
FRAME_INTERVALS = ((30, 0), (10, 0), (3, SHORT_BURST_SIZE), (1, SHORT_BURST_SIZE))

MOTION_SIZE = 16  # At this size a handheld camera moves less than a pixel, so a linear model of the motion holds.
MIN_MOTION_SHARE = 0.45  # Of the difference between two frames, which the motion must explain.
MIN_FRAME_CORRELATION = 0.6
FILE_NEIGHBORS = 2

# A burst's mean and longest links, as shares of its distance to the nearest image outside it.
MAX_MEAN_LINK_RATIO, MAX_LINK_RATIO = 0.55, 0.8
WINDOW_SIZE = 3000  # A larger class is clustered in windows of consecutive samples.
MAX_REFERENCE_IMAGES = 8000
BATCH_SIZE = 1024


def link_burst_frames(fingerprints: Fingerprints) -> np.ndarray:
    """Return (2, E) edges between the frames that capture times or camera motion show to be a burst."""
    labels = link_equal_keys(sample.label for sample in fingerprints.samples)[1]
    timed, intervals = _link_by_time(fingerprints.capture_times, labels)
    for (_, min_limit), (max_interval, _) in pairwise([*FRAME_INTERVALS, (-1, 0)]):
        mask = ~_is_in_oversized_group(timed, labels, min_limit) | (intervals <= max_interval)
        timed, intervals = timed[:, mask], intervals[mask]
    moved = _link_by_motion(fingerprints.thumbnails, labels)
    return np.hstack([timed, moved[:, ~_is_in_oversized_group(moved, labels, SHORT_BURST_SIZE)]])


def merge_similar_groups(groups: np.ndarray, embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Merge the groups of images that are much closer to each other than to any other image.

    Only ratios of cosine distances are used, so any backbone serves. Different subjects on one background stay
    apart, because images of other classes on that background are as close. Time and memory are linear in N.

    Args:
        groups: (N,) group ids.
        embeddings: (N, D) features of the whole images, from a backbone that was not trained on `labels`.
        labels: (N,) class indices.

    Returns:
        (N,) int64 ids of unions of `groups`.
    """
    features = np.nan_to_num(np.asarray(embeddings, np.float32))
    features /= np.linalg.norm(features, axis=1, keepdims=True) + 1e-12
    other_distances = _compute_other_class_distances(features, labels, groups)
    edges = [link_equal_keys(groups.tolist())]
    for indices in split_indices(labels):
        for window in np.array_split(indices, 1 + len(indices) // WINDOW_SIZE):
            if len(window) > 2:
                max_size = _get_max_burst_size(len(indices))
                edges.append(window[_link_isolated_clusters(features[window], other_distances[window], max_size)])
    return find_components(len(groups), *edges)


def _get_max_burst_size(class_size: int | np.ndarray) -> np.ndarray:
    return np.asarray(np.minimum(MAX_CLASS_SHARE * class_size, MAX_BURST_SIZE))


def _is_in_oversized_group(edges: np.ndarray, labels: np.ndarray, min_limit: int) -> np.ndarray:
    components = find_components(len(labels), edges)
    limits = np.maximum(min_limit, _get_max_burst_size(np.bincount(labels)[labels]))
    return np.asarray((np.bincount(components)[components] > limits)[edges[0]])


def _link_by_time(capture_times: list[datetime | None], labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return edges between successive images of a class, and the seconds between them."""
    seconds = np.array([(time - datetime.min).total_seconds() if time else np.nan for time in capture_times])
    order = np.lexsort([seconds, labels])
    intervals = np.diff(seconds[order])
    mask = (np.diff(labels[order]) == 0) & (intervals <= FRAME_INTERVALS[0][0])
    return np.stack([order[:-1], order[1:]])[:, mask], intervals[mask]


def _link_by_motion(thumbnails: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return edges between neighboring files of a class that differ by a small affine motion of the whole image."""
    order = np.argsort(labels, kind="stable")
    edges = [np.zeros((2, 0), np.int64)]
    for start in range(0, len(order), BATCH_SIZE):
        indices = order[start : start + BATCH_SIZE + FILE_NEIGHBORS]
        gray = downsample_thumbnails(thumbnails[indices], MOTION_SIZE) @ LUMA_WEIGHTS
        gray -= gray.mean((1, 2), keepdims=True)
        gray /= gray.std((1, 2), keepdims=True) + 1e-3  # Removes a change of exposure.
        for step in range(1, FILE_NEIGHBORS + 1):
            is_candidate = (gray[:-step] * gray[step:]).mean((1, 2)) >= MIN_FRAME_CORRELATION
            first = np.flatnonzero(is_candidate & (labels[indices[:-step]] == labels[indices[step:]]))
            first = first[_compute_motion_share(gray[first], gray[first + step]) >= MIN_MOTION_SHARE]
            edges.append(indices[np.stack([first, first + step])])
    return np.hstack(edges)


def _compute_motion_share(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the R² of one Lucas-Kanade step with an affine model, for (N, S, S) images."""
    y, x = np.meshgrid(*[np.linspace(-1, 1, MOTION_SIZE, dtype=np.float32)] * 2, indexing="ij")
    gradients = np.gradient((first + second) / 2, axis=(1, 2))
    basis = np.stack([gradient * weight for gradient in gradients for weight in (1, x, y)], axis=1)
    basis, difference = basis.reshape(-1, 6, MOTION_SIZE**2), (second - first).reshape(-1, MOTION_SIZE**2, 1)
    products = basis @ difference
    motion = np.linalg.solve(basis @ basis.mT + 1e-3 * np.eye(6), products)
    return np.asarray((motion * products).sum((1, 2)) / ((difference**2).sum((1, 2)) + 1e-6))


def _compute_other_class_distances(features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each image's distance to the nearest image of another class and group, among a bounded sample."""
    reference = np.random.default_rng(0).permutation(len(features))[:MAX_REFERENCE_IMAGES]
    reference_features, distances = features[reference], np.zeros(len(features), np.float32)
    for start in range(0, len(features), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        mask = (labels[batch, None] != labels[reference]) & (groups[batch, None] != groups[reference])
        distances[batch] = 1 - (features[batch] @ reference_features.T).max(1, where=mask, initial=-1)
    return distances


def _link_isolated_clusters(features: np.ndarray, other_distances: np.ndarray, max_size: np.ndarray) -> np.ndarray:
    """Return edges within the single-linkage clusters of one class that are far from every other image."""
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import squareform

    count = len(features)
    # The floor keeps rounding errors between equal features from looking like structure.
    merges = linkage(squareform(np.maximum(1 - features @ features.T, 1e-6), checks=False), "single")
    members = [[index] for index in range(count)]
    link_sums, longest_links, isolations = [0.0] * count, [0.0] * count, other_distances.tolist()
    edges = []
    for first, second, distance in zip(*merges[:, :2].astype(int).T.tolist(), merges[:, 2].tolist(), strict=True):
        for child in (first, second):
            isolation, link_count = min(distance, isolations[child]), len(members[child]) - 1
            is_isolated = link_sums[child] < MAX_MEAN_LINK_RATIO * isolation * link_count
            if is_isolated and longest_links[child] < MAX_LINK_RATIO * isolation and link_count + 1 <= max_size:
                edges += [(members[child][0], index) for index in members[child][1:]]
        members.append((members[first] + members[second])[: MAX_BURST_SIZE + 1])
        link_sums.append(link_sums[first] + link_sums[second] + distance)
        longest_links.append(distance)
        isolations.append(min(isolations[first], isolations[second]))
    return np.array(edges, np.int64).reshape(-1, 2).T
