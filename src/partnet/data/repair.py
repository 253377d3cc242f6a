"""Recovery of JPEG and PNG files whose pixel data is intact, but whose metadata or end marker is not."""

import io
import random
import struct
import zlib
from contextlib import suppress
from dataclasses import dataclass

from PIL import JpegImagePlugin

from partnet.data.pixel_budget import pixel_budget, raised_pillow_limit

JPEG_SIGNATURE, PNG_SIGNATURE = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
END_OF_IMAGE = b"\xff\xd9"
START_OF_SCAN, COMMENT, APP0, APP1, APP2, APP14, APP15 = 0xDA, 0xFE, 0xE0, 0xE1, 0xE2, 0xEE, 0xEF
PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
MAX_PROFILE_BYTES = 32 * 2**20
PROBE_BYTES = 512


@dataclass(frozen=True)
class RepairedFile:
    content: bytes  # The file without its metadata.
    info: dict[str, bytes]  # The EXIF block and ICC profile that it had, under Pillow's keys.


def repair_file(content: bytes) -> RepairedFile:
    """Repair a file that starts with `JPEG_SIGNATURE` or `PNG_SIGNATURE`. Raises if pixel data is missing."""
    return _repair_png(content) if content.startswith(PNG_SIGNATURE) else _repair_jpeg(content)


def _repair_png(content: bytes) -> RepairedFile:
    view, position = memoryview(content), len(PNG_SIGNATURE)
    chunks, info = [view[:position]], {}
    while position + 12 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, position)
        data = view[position + 8 : position + 8 + length]
        if kind == b"IEND":
            break
        if kind in PNG_PIXEL_CHUNKS:
            chunks.append(view[position : position + 12 + length])
        elif kind == b"eXIf":
            info["exif"] = bytes(data)
        elif kind == b"iCCP":
            with suppress(zlib.error):
                compressed = bytes(data).partition(b"\0")[2][1:]
                info["icc_profile"] = zlib.decompressobj().decompress(compressed, MAX_PROFILE_BYTES)
        position += 12 + length
    return RepairedFile(b"".join([*chunks, PNG_END]), info)


def _repair_jpeg(content: bytes) -> RepairedFile:
    segments, position = [content[:2]], 2
    info: dict[str, bytes] = {}
    while True:
        position = content.index(b"\xff", position)
        marker, length = struct.unpack_from(">BH", content, position + 1)
        if marker == START_OF_SCAN:
            break
        if marker in (0x00, 0xFF):  # Padding between segments.
            position += 1
            continue
        segment = content[position : position + 2 + length]
        data = segment[4:]
        if marker == APP1 and data.startswith(b"Exif\0\0"):
            info.setdefault("exif", data)
        elif marker == APP2 and data.startswith(b"ICC_PROFILE\0"):
            info["icc_profile"] = info.get("icc_profile", b"") + data[14:]
        is_metadata = marker == COMMENT or APP0 <= marker <= APP15
        # Adobe's segment states the color transform, so it belongs to the pixel data.
        if not is_metadata or (marker == APP14 and len(data) >= 12):
            segments.append(segment)
        position += 2 + length

    scans = content[position:]
    if END_OF_IMAGE in scans:
        return RepairedFile(b"".join([*segments, scans]), info)
    if scans.endswith(bytes(16)):  # An interrupted copy can leave zeros up to the file's full length.
        scans = scans.rstrip(b"\0") + b"\0"
    body = b"".join([*segments, scans.rstrip(b"\xff")])
    # With an end marker, libjpeg fills missing data with gray. The data is complete if what follows it has no effect.
    noise = random.Random(0).randbytes(PROBE_BYTES).replace(b"\xff", b"\x7f")
    if len({_compute_pixel_checksum(body + probe + END_OF_IMAGE) for probe in (bytes(PROBE_BYTES), noise)}) > 1:
        raise OSError("image file is truncated")
    return RepairedFile(body + END_OF_IMAGE, info)


def _compute_pixel_checksum(content: bytes) -> int:
    with raised_pillow_limit:
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(content))
    with pixel_budget.reserve(image.width * image.height):
        checksum = 0
        for top in range(0, image.height, 256):
            checksum = zlib.crc32(image.crop((0, top, image.width, top + 256)).tobytes(), checksum)
        image.close()
    return checksum
