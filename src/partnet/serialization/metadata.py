"""`partnet.json`: everything about a stored model that is not an array."""

import hashlib
from typing import Any, Literal

from pydantic import BaseModel

from partnet.config.architecture import Architecture
from partnet.data.class_lists import Taxonomy

FORMAT = 3
METADATA_FILE = "partnet.json"
WEIGHTS_FILE = "weights.safetensors"
TRAINING_FILE = "training.safetensors"
EXAMPLES_FILE = "examples.safetensors"
MODEL_CARD_FILE = "README.md"


class BackboneSpec(BaseModel, frozen=True):
    """What timm needs to create a backbone again without a download."""

    architecture: str
    arguments: dict[str, Any]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


class ModelMetadata(BaseModel, frozen=True):
    format: int = FORMAT
    id: str  # Computed once, at training, so that later changes to this schema cannot change it.
    class_names: list[str]
    architecture: Architecture
    backbones: list[BackboneSpec]
    encoder_family: Literal["attention", "cnn", "vit"]
    member_names: list[str]  # In the order of `NetworkOutput.member_probabilities`.
    calibrated: bool
    taxonomy: Taxonomy | None = None
    sha256: dict[str, str]  # By file name.
    record: dict[str, Any]  # The recipe, the image count and library versions. Prediction does not read it.

    @property
    def has_parts(self) -> bool:
        return self.architecture.needs_streams and not self.architecture.degenerate

    def compute_content_hash(self) -> str:
        """Hash everything that determines the predictions. A new model's `id` is this value."""
        fields = self.model_dump_json(include={"class_names", "architecture", "backbones", "calibrated"})
        return compute_checksum((fields + self.sha256[WEIGHTS_FILE]).encode())[:12]


def compute_checksum(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()
