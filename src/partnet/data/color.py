"""Conversion of any pixel format and color space to 8-bit sRGB."""

import functools
import io
import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageCms, ImageFilter

from partnet.errors import PhotoError

# Float and 32-bit images do not declare their white level. Each pair is a usual level and the largest value
# attributed to it, which leaves room for overshoot from resampling.
WHITE_LEVELS = ((255, 300), (4095, 4095), (65535, 70_000))
FLOAT_WHITE_LEVELS = ((1, 2), *WHITE_LEVELS)
INTEGER_WHITE_LEVELS = (*WHITE_LEVELS, (2**31 - 1, 2**31 - 1))
MAX_UNDERSHOOT = 0.1  # Of the white level.

# Code points of ITU-T H.273, which an `nclx` box holds: the xy chromaticities of red, green and blue.
BT709 = 1
PRIMARIES = {
    BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
D65_XYZ = (0.9505, 1.0, 1.0891)
LINEAR, PQ, HLG = 8, 16, 18
HDR_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
LUT_SIZE = 65


@dataclass(frozen=True)
class GrayRange:
    """How the values of a 16-bit, 32-bit or float image map to gray levels."""

    white_level: float
    is_inverted: bool


def find_gray_range(image: Image.Image) -> GrayRange | None:
    """Return the range of a loaded image, or None if it has 8 bits per channel."""
    if not (image.mode.startswith("I") or image.mode == "F"):
        return None
    tags = getattr(image, "tag_v2", {})
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == 0  # WhiteIsZero
    if image.mode.startswith("I;16") or (image.format == "PPM" and image.mode == "I"):
        return GrayRange(2 ** int(tags.get(ExifTags.Base.BitsPerSample, (16,))[0]) - 1, is_inverted)
    values = np.asarray(image)
    lowest, highest = float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))  # NaN is ignored.
    for white_level, max_value in FLOAT_WHITE_LEVELS if image.mode == "F" else INTEGER_WHITE_LEVELS:
        if highest <= max_value:
            if lowest >= -MAX_UNDERSHOOT * white_level:
                return GrayRange(white_level, is_inverted)
            break
    raise PhotoError(
        f"its pixel values run from {lowest:g} to {highest:g}, which is no standard range. Save it with 8 or 16 bits."
    )


def convert_to_srgb(image: Image.Image, gray_range: GrayRange | None) -> Image.Image:
    """Return the image in sRGB, composited on white. An image that needs no conversion is returned itself."""
    icc_profile, nclx_profile = image.info.get("icc_profile"), image.info.get("nclx_profile")
    if gray_range:
        image = _convert_to_8_bits(image, gray_range)
    alpha = None
    if image.has_transparency_data:
        image = image if image.mode in ("LA", "RGBA") else image.convert("LA" if image.mode in ("1", "L") else "RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    if isinstance(icc_profile, bytes) and (transform := _build_icc_transform(icc_profile, image.mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if nclx_profile and not icc_profile:
        primaries, transfer = nclx_profile["color_primaries"], nclx_profile["transfer_characteristics"]
        if lookup_table := _build_nclx_lookup_table(primaries, transfer):
            image = image.filter(lookup_table)
    if alpha:
        image.paste((255, 255, 255), mask=ImageChops.invert(alpha))
    return image


def _convert_to_8_bits(image: Image.Image, gray_range: GrayRange) -> Image.Image:
    values = np.asarray(image)
    levels = np.nan_to_num(values * np.float32(255 / gray_range.white_level), copy=False)
    pixels = levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8)
    gray = Image.fromarray(255 - pixels if gray_range.is_inverted else pixels)
    if "transparency" in image.info:
        gray.putalpha(Image.fromarray(values != image.info["transparency"]))
    return gray


@functools.lru_cache(maxsize=16)
def _build_icc_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    # Viewers ignore a profile that is malformed, or made for other channels.
    with suppress(OSError, ValueError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        name = ImageCms.getProfileDescription(source).strip().lower()
        if not name.startswith(("srgb iec", "srgb built-in")):
            # The transform's one-pixel cache is not thread-safe.
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(source, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    return None


@functools.lru_cache(maxsize=4)
def _build_nclx_lookup_table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT | None:
    """Return the conversion from a HEIF or AVIF color space to sRGB, or None if viewers treat it as sRGB."""
    primaries = primaries if primaries in PRIMARIES else BT709
    if primaries == BT709 and transfer not in (LINEAR, PQ, HLG):
        return None
    levels = _linearize(np.linspace(0, 1, LUT_SIZE), transfer)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    matrix = np.linalg.solve(_compute_rgb_to_xyz(BT709), _compute_rgb_to_xyz(primaries))
    linear = (np.stack([red, green, blue], axis=-1) @ matrix.T).clip(0, 1)
    encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(LUT_SIZE, encoded.astype(np.float32))


def _compute_rgb_to_xyz(primaries: int) -> np.ndarray:
    columns = np.array([(x, y, 1 - x - y) for x, y in PRIMARIES[primaries]]).T
    return np.asarray(columns * np.linalg.solve(columns, D65_XYZ))


def _linearize(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Invert a transfer function, so that reference white is 1. The HDR constants are from ITU-R BT.2100."""
    if transfer == LINEAR:
        return signal
    if transfer == PQ:
        power = signal ** (32 / 2523)
        luminance = (np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
        return np.asarray(luminance * 10_000 / HDR_REFERENCE_WHITE_NITS)
    if transfer == HLG:
        a = 0.17883277
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.5) / a + math.log(4 * a)) + 1 - 4 * a) / 12)
        return np.asarray(scene**1.2 * 1000 / HDR_REFERENCE_WHITE_NITS)
    return np.asarray(np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4))
