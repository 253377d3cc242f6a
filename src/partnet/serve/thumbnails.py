"""JPEG previews of samples. Browsers cannot decode every format that partnet reads, so the server encodes them."""

from partnet.data.resizing import load_resized_image
from partnet.data.samples import Sample
from partnet.inference.drawing import encode_jpeg

THUMBNAIL_SIZE = 384
PREVIEW_SIZE = 1600
THUMBNAIL_THREAD_COUNT = 4


def create_thumbnail(sample: Sample, max_size: int = THUMBNAIL_SIZE) -> bytes:
    """Encode the image, or the sample's box, with a longer side of at most `max_size` pixels and no metadata."""
    return encode_jpeg(load_resized_image(sample, max_size).image)
