"""Batched JPEG decoding with nvJPEG, for the files whose pixels then match Pillow's. Pillow decodes all others."""

import io
import logging
import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from partnet.data.exif import get_orientation
from partnet.data.images import Size
from partnet.data.resizing import ResizedImage, load_resized_image
from partnet.data.samples import Sample
from partnet.models.box_ops import ImageBatch

logger = logging.getLogger(__name__)

# The A100, H100 and B200 families have hardware JPEG decoders. Elsewhere nvJPEG does its entropy decoding on one CPU
# thread, which is slower than Pillow on several.
HARDWARE_DECODER_CAPABILITIES = {(8, 0), (9, 0), (10, 0), (10, 3)}
MAX_PIXELS = 4_000_000  # Pillow decodes a larger JPEG at a reduced scale, which nvJPEG cannot.
MAX_FILE_BYTES = 4_000_000
MAX_MEAN_DIFFERENCE = 3  # From Pillow, in levels of 255. The decoders interpolate subsampled color differently.
JPEG_SUFFIXES = (".jpg", ".jpeg")

BASELINE_FRAME, START_OF_SCAN, EXIF_OR_XMP, ICC_PROFILE = 0xC0, 0xDA, 0xE1, 0xE2
# Huffman and quantization tables, the restart interval, JFIF, Photoshop resources and comments.
COLOR_NEUTRAL_MARKERS = {0xC4, 0xDB, 0xDD, 0xE0, 0xED, 0xFE}
# For each EXIF orientation: whether to transpose a (3, H, W) image, and which dimensions to flip afterwards.
ORIENTATIONS = {1: (False, ()), 2: (False, (2,)), 3: (False, (1, 2)), 4: (False, (1,))}
ORIENTATIONS |= {5: (True, ()), 6: (True, (2,)), 7: (True, (1, 2)), 8: (True, (1,))}


class JpegFile(NamedTuple):
    content: bytearray
    orientation: int


class DeviceImage(ResizedImage):
    """A `ResizedImage` whose (3, H, W) uint8 `pixels` are on the device."""

    pixels: Tensor

    def __init__(self, pixels: Tensor, original_size: Size) -> None:
        vars(self).update(pixels=pixels, crop_box=(0, 0, *original_size), original_size=original_size)

    @property
    def size(self) -> Size:
        return self.pixels.shape[2], self.pixels.shape[1]

    @property
    def image(self) -> Image.Image:
        return Image.fromarray(self.pixels.permute(1, 2, 0).cpu().numpy())


class GpuDecoder:
    """Thread-safe. It compares its first image with Pillow's, and turns itself off if they differ."""

    def __init__(self, device: torch.device, max_side: int) -> None:
        self.device, self.max_side = device, max_side
        self.is_enabled, self._is_checked, self._lock = True, False, threading.Lock()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def decode(self, samples: Sequence[Sample]) -> list[ResizedImage | None]:
        """Return None for each sample that Pillow must decode, which includes every one that has an error to report."""
        files = {index: file for index, sample in enumerate(samples) if self.is_enabled and (file := read_jpeg(sample))}
        images: dict[int, DeviceImage] = {}
        try:
            with self._lock:
                if files and self.is_enabled:
                    images = dict(zip(files, self._decode_files(list(files.values())), strict=True))
                if images and not self._is_checked:
                    self._check(samples[min(images)], images[min(images)])
        # One corrupt file fails its whole batch. A missing or incompatible library fails the first, in any way.
        except Exception as error:
            logger.debug(f"GPU decoding failed, so Pillow decodes this batch: {error}")
            self.is_enabled, images = self._is_checked, {}
        return [images.get(index) for index in range(len(samples))]

    def _decode_files(self, files: list[JpegFile]) -> list[DeviceImage]:
        from torchvision.io import ImageReadMode, decode_jpeg

        # nvJPEG writes from a stream of its own, so it must not get memory that the network's stream may still use.
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            contents = [torch.frombuffer(file.content, dtype=torch.uint8) for file in files]
            decoded = decode_jpeg(contents, ImageReadMode.RGB, self.device)
            images = [self._prepare(pixels, file.orientation) for pixels, file in zip(decoded, files, strict=True)]
        if self._stream:
            self._stream.synchronize()
        return images

    def _prepare(self, pixels: Tensor, orientation: int) -> DeviceImage:
        """Turn upright and shrink, as `load_resized_image` does."""
        is_transposed, flipped_dims = ORIENTATIONS[orientation]
        pixels = pixels.mT if is_transposed else pixels
        pixels = pixels.flip(flipped_dims) if flipped_dims else pixels
        _, height, width = pixels.shape
        if (scale := self.max_side / max(height, width)) < 1:
            size = max(1, round(height * scale)), max(1, round(width * scale))
            resized = functional.interpolate(pixels[None].float(), size, mode="bicubic", antialias=True)
            pixels = resized[0].round_().clamp_(0, 255).byte()
        return DeviceImage(pixels, (width, height))

    def _check(self, sample: Sample, image: DeviceImage) -> None:
        expected = np.asarray(load_resized_image(sample, self.max_side).image, np.float32)
        if (difference := np.abs(np.asarray(image.image) - expected).mean()) > MAX_MEAN_DIFFERENCE:
            raise ValueError(f"its pixels differ from Pillow's by {difference:.1f} levels on average")
        self._is_checked = True


def collate_on_device(images: Sequence[ResizedImage], canvas_size: int, device: torch.device) -> ImageBatch:
    canvases = torch.zeros(len(images), 3, canvas_size, canvas_size, dtype=torch.uint8, device=device)
    stream, sizes = torch.cuda.current_stream(device) if device.type == "cuda" else None, []
    for canvas, image in zip(canvases, images, strict=True):
        if isinstance(image, DeviceImage):
            pixels = image.pixels
            if stream:  # Its memory belongs to the decoder's stream, which must not reuse it before this copy has run.
                pixels.record_stream(stream)
        else:
            pixels = torch.from_numpy(np.array(image.image)).permute(2, 0, 1)
        _, height, width = pixels.shape
        canvas[:, :height, :width].copy_(pixels)
        sizes.append((width, height))
    return ImageBatch(canvases, torch.tensor(sizes, dtype=torch.float32))


def has_hardware_decoder(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None
    return is_nvidia and torch.cuda.get_device_capability(device) in HARDWARE_DECODER_CAPABILITIES


def read_jpeg(sample: Sample) -> JpegFile | None:
    """Read a sample that is the whole of a complete, baseline, YCbCr JPEG file in sRGB. Return None for any other."""
    file_name = sample.file
    if sample.box or sample.skip_reason or not (file_name and file_name.lower().endswith(JPEG_SUFFIXES)):
        return None
    with suppress(OSError, ValueError, IndexError, SyntaxError):
        path = Path(file_name)
        if 0 < path.stat().st_size <= MAX_FILE_BYTES:  # A pipe has size 0.
            return _parse_jpeg(bytearray(path.read_bytes()))
    return None


def _parse_jpeg(content: bytearray) -> JpegFile | None:
    """Scan the header's segments. `Image.open` would take a third of an image's time on a GPU."""
    if not (content.startswith(b"\xff\xd8") and content.endswith(b"\xff\xd9")):
        return None
    offset, has_frame, has_exif = 2, False, False
    while content[offset] == 0xFF and (marker := content[offset + 1]) != START_OF_SCAN:
        end = offset + 2 + int.from_bytes(content[offset + 2 : offset + 4])
        segment = content[offset + 4 : end]
        if marker == BASELINE_FRAME:
            pixel_count = int.from_bytes(segment[1:3]) * int.from_bytes(segment[3:5])
            has_frame = segment[0] == 8 and 0 < pixel_count <= MAX_PIXELS and segment[6::3] == b"\1\2\3"
        elif marker == EXIF_OR_XMP:
            has_exif = True
        elif marker not in COLOR_NEUTRAL_MARKERS and not (marker == ICC_PROFILE and b"sRGB IEC61966" in segment):
            return None
        offset = end
    if not has_frame or content[offset] != 0xFF:
        return None
    return JpegFile(content, get_orientation(Image.open(io.BytesIO(content), formats=["JPEG"])) if has_exif else 1)
