"""The evidence for a prediction, as signed contributions of regions and as a heatmap over the image."""

import math
from dataclasses import dataclass, field

import numpy as np

from partnet.data.images import Size

MAX_HEATMAP_SIDE = 2048
# The standard deviation of the Gaussian smoothing, as a fraction of each box's side. It hides the patch grid.
SMOOTHING = 0.3


@dataclass(frozen=True, eq=False)
class Evidence:
    """What each of R image regions contributed to a prediction. Regions may overlap and differ in size."""

    # (R, 4) left, top, right and bottom, in pixels of the upright original image.
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    # (R,) signed contributions to the label's score.
    label_contributions: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    # (R,) signed contributions to the label's score minus the runner-up's.
    margin_contributions: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))


NO_EVIDENCE = Evidence()


def compute_heatmap(
    boxes: np.ndarray, contributions: np.ndarray, image_size: Size, max_side: int = MAX_HEATMAP_SIDE
) -> np.ndarray:
    """Spread each contribution over its box, with Gaussian smoothing.

    Args:
        boxes: (R, 4) in pixels of the image.
        contributions: (R,) signed values.
        image_size: The image's width and height.
        max_side: A larger image gets a proportionally smaller heatmap.

    Returns:
        (H, W) float32 values that sum to the sum of `contributions`.
    """
    scale = min(1, max_side / max(image_size))
    width, height = (max(1, round(side * scale)) for side in image_size)
    columns = _compute_axis_weights(boxes[:, 0::2] * (width / image_size[0]), width)
    rows = _compute_axis_weights(boxes[:, 1::2] * (height / image_size[1]), height)
    # A smoothed box is the outer product of its two axes, so the sum over boxes is one matrix product.
    return np.asarray((rows.T * contributions.astype(np.float32)) @ columns)


def _compute_axis_weights(intervals: np.ndarray, length: int) -> np.ndarray:
    """Return (R, length) weights, each row summing to 1, for (R, 2) intervals along one axis."""
    starts, ends = intervals.astype(np.float32).clip(0, length).T[..., None]
    sides = np.maximum(ends - starts, 1)
    offsets = np.arange(length, dtype=np.float32) + 0.5 - (starts + ends) / 2
    # tanh(x * sqrt(2 / pi)) approximates erf(x / sqrt(2)), which NumPy lacks.
    slopes = math.sqrt(2 / math.pi) / (SMOOTHING * sides)
    weights = np.tanh((offsets + sides / 2) * slopes) - np.tanh((offsets - sides / 2) * slopes)
    weights[weights < 1e-3] = 0
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))
