"""Perceptual signatures, which recognize a training image after resizing, recompression or a metadata edit.

A signature is a random projection of a 32x32 gray thumbnail and its 4x4 colors. The distance between two estimates
the RMS difference of those, in levels of 255, and its 64 values are too few to reconstruct the image.
Models store signatures, so a change to their definition needs a migration.
"""

import hashlib
import math
from collections.abc import Collection, Sequence

import numpy as np

from partnet.data.fingerprints import LUMA_WEIGHTS, downsample_thumbnails

SIGNATURE_SIZE = 64
MAX_COPY_DISTANCE = 8.0
# All frames of a fixed camera lie within that distance, so a copy must also be much nearer to its original than
# to the other training images.
MAX_DISTANCE_RATIO = 0.4
EQUAL_PIXELS_DISTANCE = 0.05
COMPARED_NEIGHBOR = 3  # The third nearest training image sets the scale, since the nearer ones may be copies too.
BATCH_SIZE = 256


def compute_signatures(thumbnails: np.ndarray) -> np.ndarray:
    """Project (N, 32, 32, 3) uint8 thumbnails to (N, SIGNATURE_SIZE) float16 signatures."""
    gray_projection, color_projection = _make_projection(32 * 32), _make_projection(4 * 4 * 3)
    signatures = np.zeros((len(thumbnails), SIGNATURE_SIZE), np.float16)
    for start in range(0, len(thumbnails), BATCH_SIZE):
        batch = thumbnails[start : start + BATCH_SIZE]
        gray, colors = batch @ LUMA_WEIGHTS - 128, downsample_thumbnails(batch, 4) - 128
        projected = (
            gray.reshape(len(batch), -1) @ gray_projection + colors.reshape(len(batch), -1) @ color_projection / 2
        )
        signatures[start : start + BATCH_SIZE] = projected
    return signatures


def match_training_images(
    digests: Sequence[str],
    signatures: np.ndarray,
    training_digests: Collection[str],
    training_signatures: np.ndarray | None,
) -> np.ndarray:
    """Return an (N,) mask of the images that are training images, or copies of them.

    Without `training_signatures`, as in models of formats 1 and 2, only identical files match.
    """
    known_digests = set(training_digests)
    mask = np.array([digest in known_digests for digest in digests], bool)
    if training_signatures is None or not len(training_signatures):
        return mask
    references = np.unique(training_signatures.astype(np.float32), axis=0)
    squared_norms, pending = np.vecdot(references, references), np.flatnonzero(~mask)
    for start in range(0, len(pending), BATCH_SIZE):
        indices = pending[start : start + BATCH_SIZE]
        queries = signatures[indices].astype(np.float32)
        scores = squared_norms - 2 * queries @ references.T
        distances = np.linalg.norm(queries - references[scores.argmin(1)], axis=1)
        is_near = distances <= MAX_COPY_DISTANCE
        scales = np.full(len(indices), np.inf)
        if len(references) >= COMPARED_NEIGHBOR:
            neighbors = scores[is_near].argpartition(COMPARED_NEIGHBOR - 1, axis=1)[:, COMPARED_NEIGHBOR - 1]
            scales[is_near] = np.linalg.norm(queries[is_near] - references[neighbors], axis=1)
        mask[indices] = is_near & (distances <= np.maximum(EQUAL_PIXELS_DISTANCE, MAX_DISTANCE_RATIO * scales))
    return mask


def _make_projection(input_size: int) -> np.ndarray:
    """Return an (input_size, SIGNATURE_SIZE) matrix of random signs. A hash fixes it across NumPy versions."""
    content = hashlib.shake_128(f"partnet {input_size}".encode()).digest(input_size * SIGNATURE_SIZE // 8)
    bits = np.unpackbits(np.frombuffer(content, np.uint8)).reshape(input_size, SIGNATURE_SIZE)
    return (2 * bits.astype(np.float32) - 1) / math.sqrt(input_size * SIGNATURE_SIZE)
