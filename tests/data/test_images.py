import io
import struct
import subprocess
import sys
import threading
import zlib
from datetime import datetime

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from partnet import PhotoError
from partnet.data import images
from partnet.data.images import decode_image, open_decoded_image
from partnet.data.pixel_budget import pixel_budget
from partnet.data.resizing import load_resized_image, prefetch_map
from partnet.data.samples import Sample
from partnet.data.timestamps import read_capture_time

UPRIGHT = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
# How a camera stores an upright image under each EXIF orientation, from the standard's table.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}
TEXTURE = Image.fromarray(np.random.default_rng(1).integers(0, 256, (40, 60, 3), np.uint8)).resize((240, 160))


def encode_image(image, image_format, **options):
    content = io.BytesIO()
    image.save(content, image_format, **options)
    return content.getvalue()


def decode_pixels(source):
    return np.asarray(decode_image(source).image).astype(int)


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def insert_jpeg_segment(content, marker, data):
    return content[:2] + struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data + content[2:]


def make_png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def make_tiff(tags, pixel_bytes):
    tags = dict(sorted({259: 1, 273: 8, 277: 1, 278: 1, 279: len(pixel_bytes), **tags}.items()))
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return (
        b"II*\0"
        + struct.pack("<I", 8 + len(pixel_bytes))
        + pixel_bytes
        + struct.pack("<H", len(tags))
        + entries
        + bytes(4)
    )


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", STORED)
def test_decode_applies_orientation(orientation, image_format):
    content = encode_image(
        Image.fromarray(STORED[orientation]), image_format, exif=make_exif(orientation), lossless=True
    )
    assert (decode_pixels(content) == UPRIGHT).all()
    assert (decode_pixels(Image.open(io.BytesIO(content))) == UPRIGHT).all()
    assert (decode_pixels(decode_image(content).image) == UPRIGHT).all()
    assert decode_image(content).size == (10, 6)


def test_decode_reduces_jpeg_and_reports_original_size():
    decoded = decode_image(encode_image(Image.new("RGB", (1600, 800)), "JPEG", exif=make_exif(6)), lambda size: 0.1)
    assert (decoded.size, decoded.image.size) == ((800, 1600), (100, 200))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "entry",
    [(282, 10, 1, 38), (282, 2, 8, 38), (271, 2, 900, 60_000), (34665, 4, 1, 60_000), (270, 99, 1, 0)],
    ids=["signed rational", "text for a number", "offset past the end", "missing directory", "unknown type"],
)
def test_decode_reads_orientation_beside_malformed_exif_tag(entry):
    content = encode_image(TEXTURE, "JPEG")
    entries = b"".join(struct.pack("<HHII", *fields) for fields in sorted([entry, (274, 3, 1, 6)]))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4) + struct.pack("<ii", -1, 0)
    expected = np.rot90(np.asarray(Image.open(io.BytesIO(content))), -1)
    assert (decode_pixels(insert_jpeg_segment(content, 0xE1, exif)) == expected).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("marker", "data"),
    [
        (0xE0, b"JFIF\0"),
        (0xE1, b"Exif\0\0garbage"),
        (0xE2, b"ICC_PROFILE\0"),
        (0xE2, b"MPF\0II*\0\x08\0\0\0\xff\xff"),
        (0xED, b"Photoshop 3.0\x008BIM\x04\x04"),
        (0xEE, b"Adobe"),
    ],
)
def test_decode_ignores_malformed_jpeg_segment(marker, data):
    content = encode_image(TEXTURE, "JPEG", exif=make_exif(3))
    expected = np.asarray(Image.open(io.BytesIO(content)))[::-1, ::-1]
    position = content.index(b"\xff\xdb") - 2
    actual = decode_pixels(content[:position] + insert_jpeg_segment(content[position:], marker, data))
    assert (actual == expected).all()


@pytest.mark.parametrize("position", [33, -12], ids=["before pixels", "after pixels"])
@pytest.mark.parametrize(
    "chunk",
    [
        make_png_chunk(b"zTXt", b"XML:com.adobe.xmp\0\0" + zlib.compress(bytes(2 * PngImagePlugin.MAX_TEXT_CHUNK))),
        make_png_chunk(b"iCCP", b"large\0\0" + zlib.compress(bytes(2 * PngImagePlugin.MAX_TEXT_CHUNK))),
        make_png_chunk(b"pHYs", b"\0"),
        make_png_chunk(b"tEXt", b"Title\0wren")[:-4] + bytes(4),
        make_png_chunk(b"tEXt", b"Raw profile type exif\0\n\n\nnot hexadecimal"),
    ],
    ids=["large text", "large profile", "short chunk", "wrong checksum", "malformed EXIF text"],
)
def test_decode_ignores_malformed_png_chunk(chunk, position):
    content = encode_image(Image.fromarray(STORED[6]), "PNG", exif=make_exif(6))
    assert (decode_pixels(content[:position] + chunk + content[position:]) == UPRIGHT).all()


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def test_decode_reads_jpeg_without_end_marker_but_refuses_missing_pixels(options):
    content = encode_image(TEXTURE, "JPEG", **options)
    expected = np.asarray(Image.open(io.BytesIO(content)))
    for complete in (content[:-1], content[:-2]):
        assert (decode_pixels(complete) == expected).all()
    for removed_byte_count in (200, 1000, len(content) // 2):
        with pytest.raises(PhotoError, match="truncated"):
            decode_image(content[:-removed_byte_count], lambda size: 0.1)


@pytest.mark.parametrize(
    ("mode", "value", "image_format", "expected"),
    [
        ("L", 90, "PNG", (90, 90, 90)),
        ("1", 1, "PNG", (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), "JPEG", (0, 255, 255)),
        ("CMYK", (0, 0, 0, 128), "TIFF", (127, 127, 127)),
        ("LAB", (128, 128, 128), "TIFF", (119, 119, 119)),  # L* = 50 is 18.4% gray.
        ("I;16", 257 * 100, "PNG", (100, 100, 100)),
        ("I;16", 257, "PNG", (1, 1, 1)),
        ("I;16B", 257 * 100, "TIFF", (100, 100, 100)),
        ("I;16", 257, "PPM", (1, 1, 1)),
        ("F", 0.5, "TIFF", (128, 128, 128)),
        ("F", 100.0, "TIFF", (100, 100, 100)),
        ("F", 257 * 100.0, "TIFF", (100, 100, 100)),
        ("I", 100, "TIFF", (100, 100, 100)),
        ("RGBA", (200, 0, 0, 0), "PNG", (255, 255, 255)),
        ("RGBA", (0, 0, 0, 128), "WEBP", (127, 127, 127)),
        ("LA", (0, 128), "PNG", (127, 127, 127)),
        ("RGB", (200, 100, 50), "GIF", (200, 100, 50)),
        ("RGB", (200, 100, 50), "AVIF", (200, 100, 50)),
        ("RGB", (200, 100, 50), "MPO", (200, 100, 50)),
    ],
)
def test_decode_converts_pixel_format_to_srgb(mode, value, image_format, expected):
    assert np.abs(decode_pixels(encode_image(Image.new(mode, (16, 16), value), image_format)) - expected).max() <= 2


@pytest.mark.parametrize("mode", ["I", "F", "RGBA", "P"])
def test_decode_keeps_mid_gray_and_leaves_source_unchanged(mode):
    image = Image.new("L", (4, 4), 128).convert(mode)
    image.info["note"] = "kept"
    content = image.tobytes()
    assert (decode_pixels(image) == 128).all()
    assert (image.tobytes(), image.info) == (content, {"note": "kept"})


def test_decode_ignores_nan_and_refuses_unknown_float_range():
    assert decode_pixels(Image.fromarray(np.float32([[np.nan, 0.2, 1]])))[0, :, 0].tolist() == [0, 51, 255]
    with pytest.raises(PhotoError, match="from -40 to 35"):
        decode_image(Image.fromarray(np.float32([[-40, 35]])))


@pytest.mark.parametrize(("mode", "value"), [("L", 7), ("P", 7), ("I;16", 700), ("RGB", (1, 2, 3))])
def test_decode_shows_transparent_color_as_white(mode, value):
    image = Image.new(mode, (4, 4), value)
    if mode == "P":
        image.putpalette(range(48))
    assert (decode_pixels(encode_image(image, "PNG", transparency=value)) == 255).all()


def test_decode_scales_12_bit_tiff():
    content = make_tiff({256: 2, 257: 1, 258: 12, 262: 1}, b"\xff\xf8\x00\0")
    assert decode_pixels(content)[0, :, 0].tolist() == [255, 128]  # 0xfff and 0x800


def test_decode_inverts_16_bit_white_is_zero_tiff():
    content = make_tiff({256: 2, 257: 1, 258: 16, 262: 0}, struct.pack("<HH", 0, 257 * 200))
    assert decode_pixels(content)[0, :, 0].tolist() == [255, 55]


def test_decode_applies_icc_profile_once():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "swap".encode("utf-16-be"))
    content = encode_image(Image.new("RGB", (4, 4), (200, 100, 20)), "PNG", icc_profile=swapped)
    assert np.abs(decode_pixels(content) - (20, 100, 200)).max() <= 1
    assert (decode_pixels(decode_image(content).image) == decode_pixels(content)).all()


def test_decode_ignores_malformed_icc_profile():
    assert (decode_pixels(encode_image(Image.fromarray(UPRIGHT), "PNG", icc_profile=b"nonsense")) == UPRIGHT).all()


@pytest.mark.parametrize(
    ("primaries", "transfer", "stored", "expected"),
    [
        (1, 13, (200, 100, 50), (200, 100, 50)),
        (12, 13, (200, 100, 50), (215, 93, 31)),  # By the Display P3 matrix of CSS Color 4.
        (1, 8, (55, 55, 55), (128, 128, 128)),  # 21.6% of linear light.
        (9, 16, (148, 148, 148), (255, 255, 255)),  # BT.2408 puts reference white at 58% in PQ,
        (9, 18, (97, 97, 97), (100, 100, 100)),  # and a gray card, 26 of 203 nits, at 38% in HLG.
    ],
)
def test_decode_applies_heif_nclx_profile(primaries, transfer, stored, expected):
    content = io.BytesIO()
    heif_file = pillow_heif.from_pillow(Image.new("RGB", (64, 64), stored))
    heif_file.save(content, quality=100, color_primaries=primaries, transfer_characteristics=transfer)
    assert np.abs(decode_pixels(content.getvalue()) - expected).max() <= 4


def test_decode_applies_avif_nclx_profile():
    content = encode_image(Image.new("RGB", (16, 16), (200, 100, 50)), "AVIF", quality=100)
    content = content.replace(b"colrnclx\0\x01", b"colrnclx\0\x0c")
    assert np.abs(decode_pixels(content) - (215, 93, 31)).max() <= 3


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.jpg", b"", "the file is empty"),
        ("text.jpg", b"hello", "not an image"),
        ("short.jpg", encode_image(TEXTURE, "JPEG")[:900], "truncated"),
        ("short.png", encode_image(TEXTURE, "PNG")[:900], "truncated"),
        ("postscript.jpg", encode_image(Image.new("RGB", (4, 4)), "EPS"), "not an image"),
        ("raw.NEF", encode_image(TEXTURE, "TIFF"), "Export them as JPEG"),
        ("raw.cr3", b"not a TIFF", "Export them as JPEG"),
        ("upload", encode_image(TEXTURE, "TIFF", tiffinfo={254: 1}), "Export them as JPEG"),
        ("clip.MP4", b"\0\0\0\x18ftypisom", "video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_decode_error_names_file_and_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PhotoError, match=f"{name}: .*{cause}"):
        decode_image(tmp_path / name)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("height", [20_000, 90_000])
def test_decode_refuses_pixel_count_from_header(height):
    header = make_png_chunk(b"IHDR", struct.pack(">IIBBBBB", 30_000, height, 8, 2, 0, 0, 0))
    with pytest.raises(PhotoError, match="limit of 500 megapixels"):
        decode_image(b"\x89PNG\r\n\x1a\n" + header + b"\0\0\0\0IDAT")


def test_decode_refuses_large_file(monkeypatch):
    monkeypatch.setattr(images, "MAX_FILE_BYTES", 10)
    with pytest.raises(PhotoError, match="over the limit"):
        decode_image(bytes(11))


@pytest.mark.parametrize("array", [np.zeros((4, 4, 3), np.float32), np.zeros((3, 8, 8), np.uint8)])
def test_decode_refuses_array_that_is_not_uint8_rgb(array):
    with pytest.raises(PhotoError, match="uint8 RGB"):
        decode_image(array)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "GIF"])
def test_decode_exceeds_and_restores_pillow_limit(monkeypatch, image_format):
    content = encode_image(TEXTURE, image_format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert decode_image(content).size == TEXTURE.size
    assert Image.MAX_IMAGE_PIXELS == 100


def test_import_changes_no_process_wide_setting():
    script = (
        "import warnings, numpy; from PIL import Image; state = Image.MAX_IMAGE_PIXELS, list(warnings.filters);"
        "import partnet.data.images; assert state == (Image.MAX_IMAGE_PIXELS, warnings.filters)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_strip_conversion_matches_whole_conversion(monkeypatch):
    image = TEXTURE.resize((960, 640)).convert("RGBA")
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    sample = Sample(encode_image(image, "PNG", exif=make_exif(6), compress_level=1), box=(40, 100, 600, 900))
    expected = load_resized_image(sample, 100)
    monkeypatch.setattr(images, "LARGE_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(images, "STRIP_PIXELS", 50_000)
    actual = load_resized_image(sample, 100)
    assert (actual.original_size, actual.crop_box) == ((640, 960), (40, 100, 600, 900))
    assert np.abs(np.asarray(actual.image).astype(int) - np.asarray(expected.image)).mean() < 1


@pytest.mark.parametrize(("capacity", "expected"), [(2.5, 2), (0.5, 1)])
def test_pixel_budget_bounds_concurrent_decodes(monkeypatch, capacity, expected):
    monkeypatch.setattr(pixel_budget, "capacity", int(capacity * TEXTURE.width * TEXTURE.height))
    content, open_images, barrier = encode_image(TEXTURE, "PNG"), set(), threading.Barrier(expected, timeout=30)

    def count_open_images(index):
        with pytest.raises(PhotoError):  # A failure must release its reservation.
            decode_image(content[:900])
        with open_decoded_image(content, lambda size: 1):
            open_images.add(index)
            threading.Event().wait(0.01)
            count = len(open_images)
            open_images.remove(index)
        return count

    assert max(prefetch_map(count_open_images, range(16), 8)) <= expected

    def wait_for_other_decodes(index):
        with open_decoded_image(content, lambda size: 1):
            return barrier.wait()

    assert len(set(prefetch_map(wait_for_other_decodes, range(expected), 8))) == expected


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_capture_time_comes_from_exif(image_format):
    exif = Image.Exif()
    exif[0x0132] = "2030:01:01 00:00:00"
    exif.get_ifd(0x8769)[0x9003] = "2026:05:01 21:30:07"
    content = encode_image(TEXTURE, image_format, exif=exif.tobytes())
    assert read_capture_time(Sample(content)) == datetime(2026, 5, 1, 21, 30, 7)
    assert read_capture_time(Sample(content, columns={"DateTime": "NA"})) == datetime(2026, 5, 1, 21, 30, 7)
    assert read_capture_time(Sample(encode_image(TEXTURE, image_format))) is None


@pytest.mark.parametrize(
    "columns",
    [
        {"timestamp": "2026-05-21T21:30:00+02:00"},
        {"DateTimeOriginal": "2026:05:21 21:30:00"},
        {"time_observed_at": "2026-05-21 21:30:00 UTC"},
        {"Date": "21-May-2026", "Time": "21:30:00"},
        {"DateTime": "5/21/2026 9:30 PM"},
        {"date": "21.05.2026", "time": "21:30"},
    ],
    ids=str,
)
def test_capture_time_comes_from_manifest(columns):
    assert read_capture_time(Sample("missing.jpg", columns=columns)) == datetime(2026, 5, 21, 21, 30)


@pytest.mark.parametrize(("cell", "cause"), [("01/02/2026", "ambiguous"), ("spring", "not a date")])
def test_capture_time_refuses_unclear_cell(cell, cause):
    with pytest.raises(PhotoError, match=f"a.jpg: date='{cell}' .*{cause}"):
        read_capture_time(Sample("a.jpg", columns={"date": cell}))


@pytest.mark.skipif(sys.platform != "linux", reason="It reads peak memory from /proc")
def test_decoding_threads_return_memory(tmp_path):
    Image.new("RGB", (6000, 5000)).save(tmp_path / "large.png", compress_level=1)  # 120 MB when decoded.
    script = """
import pathlib, re, sys
from partnet.data import images, pixel_budget, resizing, samples
pixel_budget.pixel_budget.capacity = images.LARGE_IMAGE_PIXELS = 20_000_000
sample = samples.Sample(sys.argv[1])
list(resizing.prefetch_map(lambda index: resizing.load_resized_image(sample, 64), range(8), 8))
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
    peak_kilobytes = int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "large.png"]))
    assert peak_kilobytes < 350_000
