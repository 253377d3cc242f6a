"""Predictions with chosen values, for the tests of what is done with them."""

import csv
import io

import numpy as np
from helpers import write_image
from PIL import ExifTags, Image

from partnet import Part, Prediction
from partnet.data.samples import Sample
from partnet.inference.decisions import Decision


def make_prediction(source, label="fox", confidence=0.9, needs_review=False, **fields):
    defaults = {"calibrated": True, "unfamiliar": False, "parts": [], "novelty": 0.0, "size": (96, 72)}
    return Prediction(
        label=label,
        confidence=confidence,
        runner_up="other",
        class_names=[label, "other"],
        class_probabilities=np.array([confidence, 1 - confidence]),
        other_shares={},
        member_probabilities={},
        background=None,
        sample=source if isinstance(source, Sample) else Sample(source),
        **{"decision": Decision(needs_review)} | defaults | fields,
    )


def make_part(**fields):
    defaults = {"number": 1, "box": (10, 10, 60, 60), "label": "fox", "vote": 0.9, "share": 0.3, "lead": 0.2}
    return Part(**defaults | fields, feature=np.zeros(1))


def write_dated_image(path, capture_time, **options):
    """Write a JPEG with a capture time, in the form 2026:05:01 23:59:00, and a GPS position."""
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = capture_time
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] = (47.0, 12.0, 34.0)
    return write_image(path, exif=exif, **options)


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def read_csv(path):
    return parse_csv(path.read_text("utf-8-sig", newline=""))


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
