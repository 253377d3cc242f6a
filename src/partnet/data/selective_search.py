"""Selective Search region proposals, from OpenCV."""

import numpy as np

from partnet.data.resizing import ResizedImage
from partnet.errors import import_extra

SEARCH_SIZE = 256  # The longer side at which the search runs.
MAX_PROPOSALS = 2000


def run_selective_search(resized: ResizedImage) -> np.ndarray:
    """Return (MAX_PROPOSALS, 4) boxes in canvas pixels, padded with rows of zeros."""
    segmentation = import_extra("cv2.ximgproc", "search").segmentation
    image = resized.image.copy()
    image.thumbnail((SEARCH_SIZE, SEARCH_SIZE))
    searcher = segmentation.createSelectiveSearchSegmentation()
    searcher.setBaseImage(np.ascontiguousarray(np.asarray(image)[..., ::-1]))
    searcher.switchToSelectiveSearchFast()
    # OpenCV shuffles the boxes. Sorting makes the result deterministic.
    proposals = np.unique(np.asarray(searcher.process()).reshape(-1, 4), axis=0).astype(np.float32)
    proposals = proposals[np.linspace(0, len(proposals) - 1, min(len(proposals), MAX_PROPOSALS)).round().astype(int)]
    proposals[:, 2:] += proposals[:, :2]
    boxes = np.zeros((MAX_PROPOSALS, 4), np.float32)
    boxes[: len(proposals)] = proposals * np.tile(np.divide(resized.image.size, image.size), 2)
    return boxes
