"""One pass over the images, which decodes each and keeps what identifies it."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import numpy as np
from PIL import Image

from partnet.data.images import open_decoded_image, read_exif_time
from partnet.data.resizing import load_resized_image, prefetch_map
from partnet.data.samples import Sample
from partnet.data.timestamps import get_manifest_time
from partnet.errors import PhotoError
from partnet.progress import track_progress

THUMBNAIL_SIZE = 32
DECODED_SIZE = 128
PREFETCH_IMAGES = 32
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Fingerprints:
    samples: list[Sample]  # The readable ones.
    digests: list[str]
    thumbnails: np.ndarray  # (N, 32, 32, 3) uint8
    capture_times: list[datetime | None]
    unreadable: list[str]  # An error message for each other sample.


def compute_digest(sample: Sample) -> str:
    """Identify a sample by its content and its box, whatever its path. Models store these digests."""
    source = sample.source
    if isinstance(source, bytes):
        content = hashlib.sha256(source)
    elif isinstance(source, Image.Image | np.ndarray):
        with open_decoded_image(source, lambda size: 1) as decoded:
            content = hashlib.sha256(f"{decoded.size}".encode() + decoded.image.tobytes())
    else:
        try:
            with sample.path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256")
        except OSError as error:
            raise PhotoError(f"{sample.name}: {error.strerror}.") from error
    if sample.box:
        content.update(repr([float(side) for side in sample.box]).encode())
    return content.hexdigest()[:32]


def compute_fingerprints(samples: list[Sample]) -> Fingerprints:
    readable: list[Sample] = []
    digests, capture_times, unreadable = [], [], []
    thumbnails = np.zeros((len(samples), THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), np.uint8)
    with track_progress("Checking images", len(samples)) as advance:
        for sample, result in zip(samples, prefetch_map(_read_sample, samples, PREFETCH_IMAGES), strict=True):
            if isinstance(result, str):
                unreadable.append(result)
            else:
                digest, thumbnails[len(readable)], capture_time = result
                readable.append(sample)
                digests.append(digest)
                capture_times.append(capture_time)
            advance(1)
    return Fingerprints(readable, digests, thumbnails[: len(readable)], capture_times, unreadable)


def downsample_thumbnails(thumbnails: np.ndarray, size: int) -> np.ndarray:
    """Average (N, 32, 32, 3) thumbnails to (N, size, size, 3) float32."""
    factor = THUMBNAIL_SIZE // size
    rows = thumbnails.reshape(-1, size, factor, THUMBNAIL_SIZE, 3).sum(2, np.uint16)
    return np.asarray(rows.reshape(-1, size, size, factor, 3).sum(3, np.uint16) / np.float32(factor**2))


def _read_sample(sample: Sample) -> tuple[str, np.ndarray, datetime | None] | str:
    try:
        image = load_resized_image(sample, DECODED_SIZE).image
        digest = compute_digest(sample)
    except PhotoError as error:
        return str(error)
    capture_time = None
    with suppress(PhotoError):  # An unclear date only costs the grouping one cue.
        capture_time = get_manifest_time(sample)
    if capture_time is None or capture_time.time() == datetime.min.time():  # A date alone cannot show a burst.
        capture_time = read_exif_time(sample.source)
    return digest, np.asarray(image.resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BILINEAR)), capture_time
