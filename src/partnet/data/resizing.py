"""The network's input: a sample cropped, resized and padded to a square canvas.

There are three coordinate spaces. *Original* pixels belong to the upright image. *Canvas* pixels are what the
network takes and returns; `ResizedImage` converts them to original pixels. *Feature map* positions stay inside
the network.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from PIL import Image

from partnet.data.images import Size, open_decoded_image
from partnet.data.samples import Box, Sample
from partnet.errors import PhotoError

DECODING_THREADS = 8


@dataclass(frozen=True)
class ResizedImage:
    """A sample's pixels, as they lie in the top left corner of the canvas."""

    image: Image.Image
    crop_box: Box  # The part of the original that `image` shows.
    original_size: Size

    @property
    def size(self) -> Size:
        return self.image.size

    def to_original(self, boxes: np.ndarray) -> np.ndarray:
        """Convert (..., 4) boxes from canvas pixels to original pixels."""
        left, top, right, bottom = self.crop_box
        scale = (right - left) / self.size[0], (bottom - top) / self.size[1]
        return np.asarray(boxes * np.tile(scale, 2) + (left, top, left, top))


def load_resized_image(sample: Sample, max_side: int) -> ResizedImage:
    """Decode and crop a sample, and shrink it if its longer side is above `max_side`."""
    if sample.skip_reason:
        raise PhotoError(f"{sample.name}: the detector file gives no animal box ({sample.skip_reason}).")

    def get_min_scale(size: Size) -> float:
        left, top, right, bottom = sample.get_crop_box(size)
        return min(1.0, max_side / max(right - left, bottom - top))

    with open_decoded_image(sample.source, get_min_scale) as decoded:
        try:
            crop_box = left, top, right, bottom = sample.get_crop_box(decoded.size)
        except PhotoError as error:
            raise PhotoError(f"{sample.name}: {error}") from error
        scale = get_min_scale(decoded.size)
        size = max(1, round((right - left) * scale)), max(1, round((bottom - top) * scale))
        (width, height), (original_width, original_height) = decoded.image.size, decoded.size
        decoded_box = (
            left * width / original_width,
            top * height / original_height,
            right * width / original_width,
            bottom * height / original_height,
        )
        image = decoded.image.resize(size, Image.Resampling.BICUBIC, decoded_box)
    image.info = {}  # The profile and the orientation are already applied.
    return ResizedImage(image, crop_box, decoded.size)


def pad_images(batch: np.ndarray, images: list[ResizedImage]) -> np.ndarray:
    """Copy `images` into a (B, S, S, 3) uint8 `batch`, padded with zeros. Returns their (B, 2) widths and heights."""
    batch[:] = 0
    for target, resized in zip(batch, images, strict=True):
        target[: resized.image.height, : resized.image.width] = np.asarray(resized.image)
    return np.array([resized.image.size for resized in images], np.float32)


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], buffer_size: int
) -> Iterator[Result]:
    """Map `function` over `items` in threads and in order, at most `buffer_size` items ahead of the consumer."""
    with ThreadPoolExecutor(min(buffer_size, DECODING_THREADS)) as pool:
        yield from pool.map(function, items, buffersize=buffer_size)
