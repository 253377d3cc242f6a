"""The adapter for models that must process the whole image: CNNs, Swin, hybrid ViTs and every other family."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from timm.models import group_parameters
from timm.models.vgg import VGG
from torch import Tensor, nn
from torch.nn import functional

from partnet.models.adapters.base import BackboneAdapter, BackboneFeatures, gather_tokens, select_layer_indices
from partnet.models.normalization import Normalize

if TYPE_CHECKING:
    from partnet.models.backbones import Backbone

MIN_GRID_SIZE = 2


class FeatureMapAdapter(BackboneAdapter):
    """Treats each location of the model's last feature map as a token.

    Raises:
        ValueError: the model's output is not a square feature map.
    """

    prunes_tokens = False
    has_attention = False

    def __init__(
        self, backbone: Backbone, input_sizes: Iterable[int], intermediate_depths: Sequence[float] = ()
    ) -> None:
        super().__init__()
        model, spec = backbone
        self.model, self.normalize = model, Normalize(spec.mean, spec.std)
        self.embed_dim = model.num_features
        self.fixed_input_size = get_fixed_input_size(backbone)
        # A head that changes the width (MobileNet's, VGG's) is replaced by the mean token.
        self.uses_head = getattr(model, "head_hidden_size", None) == self.embed_dim
        if isinstance(model, VGG):
            model.add_module("pre_logits", nn.Identity())  # 120 million unused parameters
        stage_count = len(getattr(model, "feature_info", ())) if hasattr(model, "forward_intermediates") else 0
        self.intermediate_indices = select_layer_indices(stage_count, intermediate_depths) if stage_count else []

        self.grid_sizes = {}  # By input size
        was_training = model.training
        with torch.no_grad():  # The weights may be on the meta device.
            for input_size in {self.get_input_size(size) for size in input_sizes}:
                features = self.eval()._extract_features(
                    next(model.parameters()).new_zeros(1, 3, input_size, input_size)
                )
                self.grid_sizes[input_size] = math.isqrt(features.tokens.shape[1])
        self.train(was_training)
        self.intermediate_dims = tuple(tokens.shape[2] for tokens in features.intermediate_tokens)

    def get_input_size(self, requested_size: int) -> int:
        return self.fixed_input_size or requested_size

    def get_grid_size(self, requested_size: int) -> int:
        return self.grid_sizes[self.get_input_size(requested_size)]

    def get_layer_parameters(self) -> list[list[nn.Parameter]]:
        groups = group_parameters(self.model, self.model.group_matcher(), return_values=True)
        return [groups[layer] for layer in sorted(groups)]

    def forward(self, crops: Tensor, token_indices: Tensor | None = None) -> BackboneFeatures:
        return self._extract_features(self.normalize(crops), token_indices)

    def _extract_features(self, images: Tensor, token_indices: Tensor | None = None) -> BackboneFeatures:
        output, stage_maps = self._run_model(images)
        feature_map = self._to_feature_map(output)
        tokens = feature_map.flatten(2).transpose(1, 2)
        global_feature = self.model.forward_head(output, pre_logits=True) if self.uses_head else tokens.mean(dim=1)
        intermediates = [_resize_feature_map(stage_map, feature_map.shape[2]) for stage_map in stage_maps]
        return BackboneFeatures(
            gather_tokens(tokens, token_indices),
            global_feature,
            tuple(gather_tokens(stage_map.flatten(2).transpose(1, 2), token_indices) for stage_map in intermediates),
            tuple(stage_map.mean(dim=(2, 3)) for stage_map in intermediates),
            None,
        )

    def _run_model(self, images: Tensor) -> tuple[Any, list[Tensor]]:
        """Return the output of `forward_features`, and the (B, N_i, H_i, W_i) map of each intermediate stage."""
        if not self.intermediate_indices:
            return self.model.forward_features(images), []
        # Some models stop at the last stage that is requested, so the final stage always is.
        indices = sorted({*self.intermediate_indices, len(self.model.feature_info) - 1})
        output, stage_maps = self.model.forward_intermediates(images, indices=indices, output_fmt="NCHW")
        return output, [stage_maps[indices.index(index)] for index in self.intermediate_indices]

    def _to_feature_map(self, output: Any) -> Tensor:
        """Convert timm's NCHW, NHWC or NLC output to (B, N, G, G)."""
        if not isinstance(output, Tensor) or output.ndim not in (3, 4):
            raise ValueError("its output is not a single feature map")
        if output.ndim == 3:  # Prefix tokens, such as a class token, precede the square grid.
            grid_size = math.isqrt(output.shape[1] - getattr(self.model, "num_prefix_tokens", 0))
            output = output[:, output.shape[1] - grid_size**2 :].unflatten(1, (grid_size, grid_size))
            if isinstance(getattr(self.model, "norm", None), nn.Identity) and hasattr(self.model, "fc_norm"):
                output = self.model.fc_norm(output)  # An average-pooled transformer keeps its final norm there.
            output = output.permute(0, 3, 1, 2)
        elif output.shape[1] != self.embed_dim or getattr(self.model, "output_fmt", None) == "NHWC":
            output = output.permute(0, 3, 1, 2)
        feature_map: Tensor = output
        _, channel_count, height, width = feature_map.shape
        if channel_count != self.embed_dim or height != width or height < MIN_GRID_SIZE:
            raise ValueError(f"its feature map has the shape {tuple(feature_map.shape[1:])}")
        return feature_map


def get_fixed_input_size(backbone: Backbone) -> int | None:
    """Return the only input size that the model accepts, or None if it accepts any."""
    model, spec = backbone
    size = spec.arguments.get("img_size")
    if size is None and model.pretrained_cfg.get("fixed_input_size"):
        size = model.pretrained_cfg["input_size"][1:]
    return size if size is None or isinstance(size, int) else int(size[0])


def _resize_feature_map(feature_map: Tensor, grid_size: int) -> Tensor:
    """Average a (B, N, H, H) map down to `grid_size`, with operators that ONNX supports at any ratio."""
    stride = max(1, feature_map.shape[2] // grid_size)
    pooled = functional.avg_pool2d(feature_map, stride)
    return pooled if pooled.shape[2] == grid_size else functional.interpolate(pooled, grid_size, mode="bilinear")
