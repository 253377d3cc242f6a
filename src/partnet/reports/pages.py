"""Rendering HTML templates. All values are escaped and all images are embedded, so a page is self-contained."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from partnet.evaluation.summary import format_percent
from partnet.inference.drawing import encode_jpeg, format_fraction, get_part_color


def encode_data_url(image: Image.Image | bytes) -> str:
    """Return a `data:` URL for a Pillow image or for JPEG bytes."""
    jpeg = image if isinstance(image, bytes) else encode_jpeg(image)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def format_count(count: int, noun: str) -> str:
    plural_suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural_suffix}"


_environment = Environment(
    loader=PackageLoader("partnet.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters |= {
    function.__name__: function
    for function in (encode_data_url, format_count, format_fraction, format_percent, get_part_color)
}


def render_template(name: str, /, **values: Any) -> str:
    return _environment.get_template(name).render(**values)
