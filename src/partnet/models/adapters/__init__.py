"""One interface over timm's model families: crops in, per-location tokens and a global feature out."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from partnet.errors import PartnetError
from partnet.models.adapters.base import BackboneAdapter, BackboneFeatures
from partnet.models.adapters.feature_map import FeatureMapAdapter
from partnet.models.adapters.transformer import EvaAdapter, TransformerAdapter, ViTAdapter

if TYPE_CHECKING:
    from partnet.models.backbones import Backbone

__all__ = [
    "BackboneAdapter",
    "BackboneFeatures",
    "EvaAdapter",
    "FeatureMapAdapter",
    "TransformerAdapter",
    "ViTAdapter",
    "create_adapter",
    "find_transformer_adapter",
]


def create_adapter(
    backbone: Backbone, input_sizes: Collection[int], depth: int = 0, intermediate_depths: Sequence[float] = ()
) -> BackboneAdapter:
    """Wrap a timm model in the adapter for its family. The adapter shares the model's layers.

    Args:
        input_sizes: every crop size, in pixels, that the caller will pass to `get_input_size`.
        depth: the number of transformer blocks to keep, or 0 for all. Other families require 0.
        intermediate_depths: the fractions of the layers after which intermediate features are returned.
    """
    name = backbone.spec.architecture
    if adapter_class := find_transformer_adapter(backbone.model):
        return adapter_class(backbone, input_sizes, depth, intermediate_depths)
    if depth:
        raise PartnetError(
            f"network.depth={depth} needs a ViT with global attention, which '{name}' is not. Set it to 0."
        )
    try:
        return FeatureMapAdapter(backbone, input_sizes, intermediate_depths)
    except (AssertionError, RuntimeError, ValueError) as error:
        native_size = backbone.model.pretrained_cfg["input_size"][-1]
        raise PartnetError(
            f"The backbone '{name}' gives no usable feature map at {max(input_sizes)} px: {error}. "
            f"Use its native size with --image-size {native_size}, or choose another backbone."
        ) from error


def find_transformer_adapter(model: Any) -> type[ViTAdapter | EvaAdapter] | None:
    """Return the adapter that can prune the tokens of a timm model, if there is one."""
    if ViTAdapter.supports(model):
        return ViTAdapter
    return EvaAdapter if EvaAdapter.supports(model) else None
