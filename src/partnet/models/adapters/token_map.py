"""A transformer's tokens as a channels-first feature map, so that the paper's encoder can pool regions from it."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from partnet.models.adapters import create_adapter

if TYPE_CHECKING:
    from partnet.models.backbones import Backbone


class TokenFeatureMap(nn.Module):
    """Has the interface of `CNNBackbone`, for crops of `input_size`, the nearest size that the model accepts."""

    def __init__(self, backbone: Backbone, requested_size: int, depth: int) -> None:
        super().__init__()
        self.adapter = create_adapter(backbone, [requested_size], depth)
        self.input_size = self.adapter.get_input_size(requested_size)
        self.grid_size = self.adapter.get_grid_size(requested_size)

    def forward(self, crops: Tensor) -> Tensor:
        """(B, 3, S, S) pixel values to (B, N, G, G) features."""
        tokens: Tensor = self.adapter(crops).tokens
        return tokens.reshape(tokens.shape[0], self.grid_size, self.grid_size, -1).permute(0, 3, 1, 2)

    def compute_output_shape(self, input_size: int) -> torch.Size:
        return torch.Size([1, self.adapter.embed_dim, self.grid_size, self.grid_size])


@torch.no_grad()
def has_channels_first_output(model: Any, input_size: int) -> bool:
    """Whether a timm model's `forward_features` returns (B, N, H, W). Its weights may be on the meta device."""
    if hasattr(model, "num_prefix_tokens") or getattr(model, "output_fmt", None) == "NHWC":
        return False
    try:
        output = model.eval().forward_features(next(model.parameters()).new_zeros(1, 3, input_size, input_size))
    except AssertionError, RuntimeError:
        return False  # `create_adapter` reports the cause.
    return isinstance(output, Tensor) and output.ndim == 4 and output.shape[1] == model.num_features
