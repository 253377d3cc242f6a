"""The two EXIF values that partnet needs.

Pillow's parser stops at the first malformed tag and loses the rest, so this one reads each tag on its own.
"""

import struct
from contextlib import suppress
from datetime import datetime

from PIL import ExifTags, Image

INTEGER_FORMATS = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i", 13: "I"}  # By TIFF field type.
ASCII_TYPE = 2
ENTRY_BYTES = 12
TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 (upright) to 8."""
    orientation = _parse_directory(image.info.get("exif")).get(ExifTags.Base.Orientation)
    if orientation is None:
        with suppress(
            Exception
        ):  # Pillow also finds it in XMP and PNG text, and raises anything if they are malformed.
            orientation = image.getexif().get(ExifTags.Base.Orientation)
    return orientation if isinstance(orientation, int) and orientation in TRANSPOSITIONS else 1


def get_exif_time(image: Image.Image) -> datetime | None:
    """Return DateTimeOriginal, or else DateTimeDigitized. DateTime is not used: editors set it when they save."""
    tags: dict[int, int | str] = {}
    if isinstance(offset := _parse_directory(image.info.get("exif")).get(ExifTags.IFD.Exif), int):
        tags = _parse_directory(image.info["exif"], offset)
    elif image.format == "TIFF":
        with suppress(Exception):
            tags = image.getexif().get_ifd(ExifTags.IFD.Exif)
    for tag in (ExifTags.Base.DateTimeOriginal, ExifTags.Base.DateTimeDigitized):
        with suppress(KeyError, ValueError):
            return datetime.fromisoformat(str(tags[tag])[:19].replace(":", "-", 2))
    return None


def _parse_directory(block: object, offset: int | None = None) -> dict[int, int | str]:
    """Return the integer and text tags of the directory at `offset`, by default the first."""
    tags: dict[int, int | str] = {}
    if not isinstance(block, bytes):
        return tags
    block = block.removeprefix(b"Exif\0\0")
    order = "<" if block.startswith(b"II") else ">"
    with suppress(struct.error):
        start = struct.unpack_from(f"{order}I", block, 4)[0] if offset is None else offset
        (entry_count,) = struct.unpack_from(f"{order}H", block, start)
        for position in range(start + 2, start + 2 + ENTRY_BYTES * entry_count, ENTRY_BYTES):
            tag, field_type, count, value = struct.unpack_from(f"{order}HHII", block, position)
            if field_type in INTEGER_FORMATS:
                tags[tag] = struct.unpack_from(order + INTEGER_FORMATS[field_type], block, position + 8)[0]
            elif field_type == ASCII_TYPE and count > 4:
                tags[tag] = block[value : value + min(count, 32)].decode("latin-1")
    return tags
