"""Drawing part boxes, heatmaps and legends on images."""

import functools
import io
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from partnet.data.resizing import load_resized_image
from partnet.data.samples import Box, Sample

# Okabe and Ito's palette, which stays distinct under the common kinds of color blindness.
PART_COLORS = ("#e69f00", "#56b4e9", "#cc79a7", "#009e73", "#f0e442", "#d55e00", "#0072b2")
BACKGROUND_COLOR = "#bbbbbb"
POSITIVE_COLOR, NEGATIVE_COLOR = "#ff3b00", "#0066ff"
MAX_HEATMAP_OPACITY = 0.75
DEFAULT_LONGER_SIDE = 800
MIN_LONGER_SIDE = 480
LINE_HEIGHT = 26
TAG_SIZE = 18
DASH_LENGTH = 6
MAX_LINE_LENGTH = 150
# Pillow's own font lacks most scripts. These come with Windows, macOS and most Linux desktops.
FONT_NAMES = ("Arial Unicode.ttf", "msyh.ttc", "NotoSansCJK-Regular.ttc", "DejaVuSans.ttf", "arial.ttf")


def get_part_color(number: int) -> str:
    """Return the color of part `number`. Number 0 is the background detector."""
    return PART_COLORS[(number - 1) % len(PART_COLORS)] if number else BACKGROUND_COLOR


def format_fraction(fraction: float) -> str:
    """Format as a whole percentage that never rounds up to certainty."""
    return ">99%" if fraction >= 0.995 else f"{round(100 * fraction)}%"


def draw_part_boxes(
    sample: Sample,
    boxes: Sequence[Box],
    longer_side: int = DEFAULT_LONGER_SIDE,
    background: Box | None = None,
    *,
    absent_numbers: Collection[int] = (),
    heatmap: np.ndarray | None = None,
) -> Image.Image:
    """Draw the whole image with its part boxes, numbered from 1.

    Args:
        boxes: In pixels of the upright original image.
        background: The background detector's box.
        absent_numbers: The parts that are not present. Their boxes are thin and dashed.
        heatmap: Signed values over the whole image, at any resolution, drawn below the boxes.
    """
    resized = load_resized_image(replace(sample, box=None), longer_side)
    image = _resize_longer_side(resized.image, max(min(MIN_LONGER_SIDE, longer_side), *resized.image.size))
    if heatmap is not None:
        image = overlay_heatmap(image, heatmap)
    scale = np.tile(np.divide(image.size, resized.original_size), 2)
    draw = ImageDraw.Draw(image)
    if sample.box:
        draw.rectangle((scale * sample.get_crop_box(resized.original_size)).tolist(), outline="white", width=1)
    for number, box in [*([(0, background)] if background else []), *enumerate(boxes, 1)]:
        left, top, right, bottom = (box * scale).tolist()
        if number in absent_numbers:
            _draw_dashed_rectangle(draw, (left, top, right, bottom), get_part_color(number))
        else:
            draw.rectangle((left, top, right, bottom), outline=get_part_color(number), width=3)
        _draw_tag(draw, left, top, number)
    return image


def overlay_heatmap(image: Image.Image, heatmap: np.ndarray) -> Image.Image:
    """Tint a desaturated copy of `image` red where `heatmap` is positive and blue where it is negative."""
    peak = float(np.abs(heatmap).max())
    if not peak:
        return image.copy()
    normalized = Image.fromarray((heatmap / peak).astype(np.float32))
    values = np.asarray(normalized.resize(image.size, Image.Resampling.BILINEAR))[..., None]
    tint = np.where(values > 0, ImageColor.getrgb(POSITIVE_COLOR), ImageColor.getrgb(NEGATIVE_COLOR))
    opacity = MAX_HEATMAP_OPACITY * np.abs(values)
    # In grayscale, a red or blue subject cannot be mistaken for evidence.
    gray = np.asarray(image.convert("L"))[..., None]
    return Image.fromarray((gray * (1 - opacity) + tint * opacity).round().astype(np.uint8))


def add_legend(image: Image.Image, heading: str, lines: Mapping[int, str], caption: str = "") -> Image.Image:
    """Append a heading below `image`, then a line for each part number, then `caption`."""
    heading = _to_single_line(heading)
    rows = [(number, _to_single_line(text)) for number, text in lines.items()]
    heading_font, font = _load_font(18), _load_font(15)
    widths = [heading_font.getlength(heading), font.getlength(caption)]
    widths += [LINE_HEIGHT + font.getlength(text) for _, text in rows]
    height = image.height + LINE_HEIGHT * (1 + len(rows) + bool(caption)) + 16
    result = Image.new("RGB", (max(image.width, math.ceil(max(widths)) + 20), height), "white")
    result.paste(image)
    draw = ImageDraw.Draw(result)
    draw.text((10, image.height + 8), heading, "black", heading_font)
    top = image.height + 10 + LINE_HEIGHT
    for number, text in rows:
        _draw_tag(draw, 10, top, number)
        draw.text((10 + LINE_HEIGHT, top), text, "black", font)
        top += LINE_HEIGHT
    draw.text((10, top), caption, "black", font)
    return result


def crop_sample(sample: Sample, box: Box, longer_side: int) -> Image.Image:
    """Crop `box` from the original image, and resize it to `longer_side`."""
    return _resize_longer_side(load_resized_image(replace(sample, box=box), longer_side).image, longer_side)


def encode_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85, comment=b"")  # Pillow would copy the source's comment.
    return buffer.getvalue()


def draw_contact_sheet(images: Sequence[Image.Image], columns: int = 4, cell: int = 400) -> Image.Image:
    """Arrange `images` in a grid of square cells of `cell` pixels."""
    columns = min(columns, len(images))
    sheet = Image.new("RGB", (columns * cell, math.ceil(len(images) / columns) * cell), "white")
    for index, image in enumerate(images):
        thumbnail = image.copy()
        thumbnail.thumbnail((cell - 10, cell - 10))
        sheet.paste(thumbnail, (index % columns * cell + 5, index // columns * cell + 5))
    return sheet


def _resize_longer_side(image: Image.Image, longer_side: int) -> Image.Image:
    scale = longer_side / max(image.size)
    return image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))


def _to_single_line(text: str) -> str:
    """Replace line breaks, control characters and undecodable bytes, which Pillow cannot measure, and truncate."""
    line = "".join(character if character.isprintable() else " " for character in text)
    return line if len(line) <= MAX_LINE_LENGTH else f"{line[: MAX_LINE_LENGTH - 3]}..."


def _draw_dashed_rectangle(draw: ImageDraw.ImageDraw, box: Box, color: str) -> None:
    left, top, right, bottom = map(round, box)
    for x in range(left, right, 2 * DASH_LENGTH):
        for y in (top, bottom):
            draw.line((x, y, min(x + DASH_LENGTH, right), y), color)
    for y in range(top, bottom, 2 * DASH_LENGTH):
        for x in (left, right):
            draw.line((x, y, x, min(y + DASH_LENGTH, bottom)), color)


def _draw_tag(draw: ImageDraw.ImageDraw, left: float, top: float, number: int) -> None:
    draw.rectangle((left, top, left + TAG_SIZE, top + TAG_SIZE), fill=get_part_color(number))
    draw.text((left + 10, top + 10), str(number or "B"), "black", _load_font(14), anchor="mm")


@functools.cache
def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in FONT_NAMES:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
