"""The image decoder: any source becomes the upright sRGB image that a viewer shows."""

import io
import math
import os
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from partnet.data.color import convert_to_srgb, find_gray_range
from partnet.data.exif import TRANSPOSITIONS, get_exif_time, get_orientation
from partnet.data.formats import RAW_SUFFIXES, VIDEO_SUFFIXES
from partnet.data.pixel_budget import MAX_PIXELS, pixel_budget, raised_pillow_limit
from partnet.data.repair import JPEG_SIGNATURE, PNG_SIGNATURE, repair_file
from partnet.errors import PartnetError, PhotoError, import_extra

MAX_FILE_BYTES = 4 * 10**9
# Pillow opens many other formats, some by running an external program. No camera writes those.
FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "AVIF", "JPEG2000", "PPM")
HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
HEADER_BYTES = 4096
# Above this size, an image is converted and reduced in strips, so that it is never copied whole.
LARGE_IMAGE_PIXELS = 64_000_000
STRIP_PIXELS = 4_000_000
LARGE_FILE_BYTES = 32 * 2**20
PREDICT_MANY_HINT = "In Python, predict_many takes several images."
RAW_FILE_MESSAGE = "this is a raw file or a thumbnail, and partnet does not develop raw files. Export them as JPEG."

type FileSource = str | os.PathLike[str] | bytes
type Source = FileSource | Image.Image | np.ndarray
type Size = tuple[int, int]
type ScaleFunction = Callable[[Size], float]

_large_repair_lock = threading.Lock()  # A repair holds the whole file in memory.


@dataclass(frozen=True)
class DecodedImage:
    """An upright RGB image, possibly decoded at less than the original's `size`."""

    image: Image.Image
    size: Size


def get_source_name(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"


@contextmanager
def open_decoded_image(source: Source, get_min_scale: ScaleFunction) -> Iterator[DecodedImage]:
    """Decode an image, which counts against the pixel budget and is valid until the block ends.

    Args:
        get_min_scale: maps the upright original size to the lowest scale that the caller needs.

    Raises:
        PhotoError: the source cannot be decoded. The message names it and the cause.
    """
    with ExitStack() as resources:
        try:
            decoded = _decode_source(source, get_min_scale, resources)
        # Decoders report corrupt data with many exception types, from SyntaxError to struct.error.
        except Exception as error:
            raise PhotoError(f"{get_source_name(source)}: {_describe_error(error, source)}") from error
        yield decoded


def decode_image(source: Source, get_min_scale: ScaleFunction = lambda size: 1.0) -> DecodedImage:
    """Decode an image for the caller to keep. See `open_decoded_image`."""
    with open_decoded_image(source, get_min_scale) as decoded:
        image = decoded.image.copy()
    image.info = {}  # Otherwise, decoding it again would apply the profile and the orientation twice.
    return DecodedImage(image, decoded.size)


def has_image_header(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            _open_image(file)
    except OSError, ValueError, SyntaxError:
        return False
    except PartnetError, Image.DecompressionBombError:
        pass  # It is an image, and decoding it reports the cause.
    return True


def read_exif_time(source: Source) -> datetime | None:
    """Return the capture time in an image's EXIF block, without decoding it. None if either is unreadable."""
    if isinstance(source, np.ndarray):
        return None
    if isinstance(source, Image.Image):
        return get_exif_time(source)
    with suppress(Exception), _open_file(source) as file:
        return get_exif_time(_open_image(file))
    return None


def _decode_source(source: Source, get_min_scale: ScaleFunction, resources: ExitStack) -> DecodedImage:
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim != 3 or source.shape[2] != 3:
            raise PhotoError(
                f"an array must be uint8 RGB of shape (height, width, 3), not {source.dtype} {source.shape}."
            )
        _reserve_pixels((source.shape[1], source.shape[0]), resources)
        return _convert_image(Image.fromarray(source), get_min_scale)
    if isinstance(source, Image.Image):
        _reserve_pixels(source.size, resources)
        return _convert_image(source, get_min_scale)
    if not isinstance(source, str | os.PathLike | bytes):
        raise PhotoError(
            f"expected a path, bytes, an image or an array, not {type(source).__name__}. {PREDICT_MANY_HINT}"
        )

    return _decode_file(source, get_min_scale, resources)


def _decode_file(source: FileSource, get_min_scale: ScaleFunction, resources: ExitStack) -> DecodedImage:
    with _open_file(source) as file:
        byte_count = file.seek(0, os.SEEK_END)
        if byte_count == 0:
            raise PhotoError("the file is empty. Copy it again, or remove it.")
        if byte_count > MAX_FILE_BYTES:
            raise PhotoError(f"the file is over the limit of {MAX_FILE_BYTES // 10**9} GB. Save a smaller copy.")
        file.seek(0)
        is_repairable = file.read(len(PNG_SIGNATURE)).startswith((JPEG_SIGNATURE, PNG_SIGNATURE))
        try:
            image = _open_image(file)
            if image.format == "TIFF" and _is_raw_file(image, source):
                raise PhotoError(RAW_FILE_MESSAGE)
            return _load_image(image, get_min_scale, resources)
        except Exception as error:
            if not is_repairable or isinstance(error, PartnetError | MemoryError | Image.DecompressionBombError):
                raise
            resources.close()  # The second attempt reserves its own pixels.
            with suppress(Exception), _large_repair_lock if byte_count > LARGE_FILE_BYTES else nullcontext():
                repaired = repair_file(source if isinstance(source, bytes) else Path(source).read_bytes())
                image = _open_image(io.BytesIO(repaired.content))
                image.info.update(repaired.info.items())
                return _load_image(image, get_min_scale, resources)
            raise


def _open_file(source: FileSource) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    path = Path(source)
    if path.is_fifo():  # Opening one blocks until a writer appears.
        raise PhotoError("this is a pipe, not a file.")
    return path.open("rb")


def _open_image(file: BinaryIO) -> Image.Image:
    """Parse the header. The pixels are decoded by `load`."""
    file.seek(0)
    header = file.read(HEADER_BYTES)
    file.seek(0)
    with raised_pillow_limit:
        if header[4:12] in HEIF_BRANDS and b"avif" not in header[:32]:
            image: Image.Image = import_extra("pillow_heif", "heic").HeifImageFile(file)
            return image
        Image.preinit()
        if not header.startswith((JPEG_SIGNATURE, PNG_SIGNATURE)):
            Image.init()
        image = Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
    if image.format == "AVIF" and len(color_box := header.partition(b"colrnclx")[2]) >= 4:  # Pillow omits this box.
        primaries, transfer = struct.unpack_from(">HH", color_box)
        image.info["nclx_profile"] = {"color_primaries": primaries, "transfer_characteristics": transfer}
    return image


def _is_raw_file(tiff_image: Image.Image, source: Source) -> bool:
    tags = getattr(tiff_image, "tag_v2", {})
    is_thumbnail = tags.get(ExifTags.Base.NewSubfileType) == 1
    return is_thumbnail or ExifTags.Base.DNGVersion in tags or _get_suffix(source) in RAW_SUFFIXES


def _reserve_pixels(size: Size, resources: ExitStack, decoded_size: Size | None = None) -> None:
    if math.prod(size) > MAX_PIXELS:
        raise Image.DecompressionBombError
    if 0 in size:
        raise PhotoError(f"its size is {size[0]}x{size[1]} pixels.")
    resources.enter_context(pixel_budget.reserve(math.prod(decoded_size or size)))


def _load_image(image: Image.Image, get_min_scale: ScaleFunction, resources: ExitStack) -> DecodedImage:
    stored_size = image.size
    if image.format in ("JPEG", "MPO"):
        scale = get_min_scale(_get_upright_size(stored_size, get_orientation(image)))
        image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    drafted_from = stored_size if image.size != stored_size else None
    # A progressive JPEG buffers all of its coefficients, whatever the scale.
    _reserve_pixels(stored_size, resources, None if image.info.get("progressive") else image.size)
    resources.callback(image.close)  # Frees the pixels before the budget is released, even if a traceback holds them.
    with raised_pillow_limit if image.format in ("AVIF", "TIFF") else nullcontext():  # These check it again.
        image.load()
    return _convert_image(image, get_min_scale, drafted_from)


def _convert_image(image: Image.Image, get_min_scale: ScaleFunction, drafted_from: Size | None = None) -> DecodedImage:
    """Convert to upright sRGB, without changing `image`. `drafted_from` is a JPEG's size before reduced decoding."""
    image.load()  # This turns a TIFF upright, and finds the metadata that follows a PNG's pixels.
    orientation, gray_range = get_orientation(image), find_gray_range(image)
    upright_size = _get_upright_size(drafted_from or image.size, orientation)
    width, height = image.size
    if width * height <= LARGE_IMAGE_PIXELS:
        converted = convert_to_srgb(image, gray_range)
    else:
        # Stopping at twice the needed size leaves the antialiasing to the caller's resize.
        factor = max(1, int(max(image.size) / max(upright_size) / get_min_scale(upright_size) / 2))
        converted = Image.new("RGB", (math.ceil(width / factor), math.ceil(height / factor)))
        strip_height = factor * math.ceil(STRIP_PIXELS / width / factor)
        for top in range(0, height, strip_height):
            strip = image.crop((0, top, width, min(top + strip_height, height)))
            converted.paste(convert_to_srgb(strip, gray_range).reduce(factor), (0, top // factor))
    if orientation in TRANSPOSITIONS:
        converted = converted.transpose(TRANSPOSITIONS[orientation])
    return DecodedImage(converted, upright_size)


def _get_upright_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation >= 5 else size


def _get_suffix(source: Source) -> str:
    return Path(get_source_name(source)).suffix.lower()


def _describe_error(error: Exception, source: Source) -> str:
    if isinstance(error, PartnetError):
        return str(error)
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"it is over the limit of {MAX_PIXELS // 10**6} megapixels. Save a smaller copy."
    if isinstance(error, MemoryError):
        return "there is not enough memory to decode it. Save a smaller copy."
    if isinstance(error, IsADirectoryError):
        return f"this is a directory, not an image. {PREDICT_MANY_HINT}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}."
    if _get_suffix(source) in RAW_SUFFIXES:
        return RAW_FILE_MESSAGE
    if _get_suffix(source) in VIDEO_SUFFIXES:
        return "this is a video. Export its frames as JPEG."
    if isinstance(error, UnidentifiedImageError):
        return "this is not an image in a supported format. Save it as JPEG or PNG, or remove it."
    if "truncated" in str(error).lower():
        return "the file is truncated. Copy it again, or remove it."
    return f"the file is corrupt ({error}). Copy it again, or remove it."
