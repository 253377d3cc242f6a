"""Duplicate detection: identical files, and resized or recompressed copies."""

import numpy as np

from partnet.data.fingerprints import LUMA_WEIGHTS, Fingerprints, downsample_thumbnails
from partnet.data.graphs import find_components, link_equal_keys

MIN_EDGE_SIMILARITY = 0.95
MAX_COLOR_DIFFERENCE = 20  # Of 255, in any cell of a 4x4 grid.
# Resampling and compression change all pixels a little; another subject on the same background changes a few a lot.
# So the largest difference may exceed NOISE_FACTOR times the 90th percentile by at most MAX_LOCAL_DIFFERENCE.
NOISE_FACTOR, MAX_LOCAL_DIFFERENCE = 4, 12
# More distinct files than this, with several labels, are a fixed camera's frames of subjects too small to see.
MAX_MIXED_LABEL_COPIES = 4
# Two images at the minimum similarity share one table's hash 18% of the time, and some table's 99.8%.
HASH_TABLES, HASH_BITS = 32, 16
BUCKET_NEIGHBORS = 6  # Longer runs of copies still connect, as a chain.
BATCH_SIZE = 4096


def group_duplicates(fingerprints: Fingerprints) -> np.ndarray:
    """Return an (N,) group id for each sample, which its duplicates and near-duplicates share."""
    count, identical = len(fingerprints.samples), link_equal_keys(fingerprints.digests)
    similar = _find_similar_pairs(fingerprints.thumbnails)
    groups = find_components(count, similar, identical)
    label_ids = link_equal_keys(sample.label for sample in fingerprints.samples)[1]
    label_counts, file_counts = (
        np.bincount(np.unique([groups, ids], axis=1)[0], minlength=count) for ids in (label_ids, identical[1])
    )
    is_fixed_camera = (label_counts > 1) & (file_counts > MAX_MIXED_LABEL_COPIES)
    pair_groups = groups[similar[0]]
    keep_mask = ~is_fixed_camera[pair_groups]
    return find_components(count, similar[:, keep_mask], identical)


def _find_similar_pairs(thumbnails: np.ndarray) -> np.ndarray:
    """Find candidates by locality-sensitive hashing, so that time is linear in the images, then verify them."""
    count = len(thumbnails)
    colors, edges = np.zeros((count, 48), np.float32), np.zeros((count, 2 * 16 * 15), np.float32)
    for start in range(0, count, BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        colors[batch] = downsample_thumbnails(thumbnails[batch], 4).reshape(-1, 48)
        edges[batch] = _compute_edge_descriptors(thumbnails[batch])

    generator, corner = np.random.default_rng(0), colors[:, 0].copy()
    candidates = []
    for _ in range(HASH_TABLES):
        projections = edges @ generator.standard_normal((edges.shape[1], HASH_BITS), np.float32)
        hashes = (projections > 0) @ (1 << np.arange(HASH_BITS))
        # All frames of a fixed camera share a bucket, so the order within it keeps copies adjacent.
        order = np.lexsort([projections[:, 0], hashes])
        for step in range(1, BUCKET_NEIGHBORS + 1):
            first, second = order[:-step], order[step:]
            mask = (hashes[first] == hashes[second]) & (np.abs(corner[first] - corner[second]) <= MAX_COLOR_DIFFERENCE)
            first, second = first[mask], second[mask]
            candidates.append(np.minimum(first, second) * count + np.maximum(first, second))

    pair_ids = np.unique(np.concatenate(candidates))
    similarities = np.zeros(len(pair_ids), np.float32)
    for start in range(0, len(pair_ids), BATCH_SIZE):
        first, second = np.divmod(pair_ids[start : start + BATCH_SIZE], count)
        has_same_colors = np.abs(colors[first] - colors[second]).max(1) <= MAX_COLOR_DIFFERENCE
        similarities[start : start + BATCH_SIZE] = has_same_colors * np.vecdot(edges[first], edges[second])

    # Comparing pixels is the slow test, so each image gets it only with its most similar candidates.
    mask = similarities >= MIN_EDGE_SIMILARITY
    pairs = np.stack(np.divmod(pair_ids[mask], count))
    pairs = pairs[:, np.lexsort([-similarities[mask], pairs[0]])]
    pairs = pairs[:, np.arange(pairs.shape[1]) - np.searchsorted(pairs[0], pairs[0]) < BUCKET_NEIGHBORS]
    batches = np.array_split(pairs, 1 + pairs.shape[1] // BATCH_SIZE, axis=1)
    return np.hstack(
        [batch[:, _compute_local_difference(*thumbnails[batch]) <= MAX_LOCAL_DIFFERENCE] for batch in batches]
    )


def _compute_edge_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Return unit vectors of gradients. Unlike brightness, they differ between two birds centered in a plain sky."""
    gray = downsample_thumbnails(thumbnails, 16) @ LUMA_WEIGHTS
    edges = np.hstack([np.diff(gray, axis=axis).reshape(len(gray), -1) for axis in (1, 2)])
    return np.asarray(edges / (np.linalg.norm(edges, axis=1, keepdims=True) + 1e-6))


def _compute_local_difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return how far the largest difference between (N, H, W, 3) uint8 images stands out from their noise."""
    channels = np.maximum(first, second) - np.minimum(first, second)
    red, green, blue = np.moveaxis(channels, -1, 0)
    difference = np.maximum(np.maximum(red, green), blue).astype(np.int16)
    ordered = np.sort(difference.reshape(len(first), first.shape[1] * first.shape[2]), axis=1)
    return np.asarray(ordered[:, -1] - NOISE_FACTOR * ordered[:, int(0.9 * ordered.shape[1])])
