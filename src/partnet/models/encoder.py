"""The encoder interface: from images to an image-level feature and the features of proposed regions."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from partnet.models.box_ops import ImageBatch


class Regions(NamedTuple):
    """The input of the two streams."""

    boxes: Tensor  # (B, R, 4), in canvas pixels
    valid_mask: Tensor  # (B, R), false for a region that contains no token
    features: Tensor  # (B, R, F), for the classification stream
    detection_features: Tensor  # (B, R, any size), for the detection stream


class EncoderOutput(Protocol):
    """A named tuple of tensors with one row for each image, so it can be cached. Each encoder adds its own fields."""

    @property
    def crop_boxes(self) -> Tensor:
        """(B, 4): the part of the canvas that the backbone saw."""

    @property
    def global_features(self) -> Tensor:
        """(B, F): the image-level feature."""

    def _asdict(self) -> dict[str, Any]: ...


class Encoder[Output: EncoderOutput](Protocol):
    """Implemented by `nn.Module`s: `CNNEncoder` and `ViTEncoder`."""

    family: Literal["cnn", "vit"]
    output_type: Callable[..., Output]
    encodes_regions: bool  # Whether the result of `encode` depends on the proposals and their settings.
    grid_size: int
    global_feature_dim: int
    region_feature_dim: int
    detection_feature_dim: int

    def encode(self, images: ImageBatch, proposals: Tensor | None = None) -> Output:
        """Compute everything that needs pixels. (B, R, 4) `proposals` in canvas pixels replace DPP."""

    def extract_regions(self, features: Output, proposals: Tensor | None = None) -> Regions:
        """Compute the regions from the result of `encode`."""

    def extract_global_features(self, images: ImageBatch, crop_boxes: Tensor) -> Tensor:
        """(B, F): the image-level feature of one crop of each image."""


class NetworkInput(NamedTuple):
    """One batch for the ensemble. `images` may be None if `features` are cached and no member needs a second pass."""

    images: ImageBatch | None = None
    proposals: Tensor | None = None  # (B, R, 4) in canvas pixels, where DPP is not used
    features: Any = None  # The encoder's `output_type`, if it is already computed
    class_mask: Tensor | None = None  # (B, C), the classes that may be the label or the runner-up
