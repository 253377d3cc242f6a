"""The interface that every backbone adapter implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn


class BackboneFeatures(NamedTuple):
    """The output of one forward pass over B crops, at T locations."""

    tokens: Tensor  # (B, T, N), from the final layer
    global_feature: Tensor  # (B, N)
    intermediate_tokens: tuple[Tensor, ...]  # (B, T, N_i), one for each of `intermediate_dims`
    intermediate_global_features: tuple[Tensor, ...]  # (B, N_i): the class token, or else the mean token
    attention: Tensor | None  # (B, T), the class token's attention in the last block, summing to 1


class BackboneAdapter(nn.Module, ABC):
    """A timm model as a function from crops to `BackboneFeatures`."""

    embed_dim: int
    intermediate_dims: tuple[int, ...]
    prunes_tokens: bool  # If False, `token_indices` selects outputs but saves no computation.
    has_attention: bool

    @abstractmethod
    def get_input_size(self, requested_size: int) -> int:
        """Return the crop size in pixels that the model accepts in place of `requested_size`."""

    @abstractmethod
    def get_grid_size(self, requested_size: int) -> int:
        """Return the number of tokens along each side of a crop of `get_input_size(requested_size)` pixels."""

    @abstractmethod
    def get_layer_parameters(self) -> list[list[nn.Parameter]]:
        """Group all parameters by layer, from input to output, for layer-wise learning rate decay."""

    @abstractmethod
    def forward(self, crops: Tensor, token_indices: Tensor | None = None) -> BackboneFeatures:
        """Extract features.

        Args:
            crops: (B, 3, S, S) RGB values from 0 to 255, where S comes from `get_input_size`.
            token_indices: (B, T) row-major indices into the token grid, or None for all tokens.
        """


def gather_tokens(tokens: Tensor, token_indices: Tensor | None) -> Tensor:
    """Select (B, T) `token_indices` from (B, L, N) `tokens`, or return all of them for None."""
    if token_indices is None:
        return tokens
    return tokens.gather(1, token_indices[..., None].expand(-1, -1, tokens.shape[2]))


def select_layer_indices(layer_count: int, depths: Sequence[float]) -> list[int]:
    """Return the index of the layer that completes each fraction in `depths` of `layer_count` layers."""
    return [min(max(int(depth * layer_count + 0.5) - 1, 0), layer_count - 1) for depth in depths]
