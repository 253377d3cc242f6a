"""One forward pass of a backbone: on the whole image, or on the foreground that an earlier pass found."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from partnet.models.adapters import BackboneAdapter, BackboneFeatures
from partnet.models.attention_pooling import normalize_features
from partnet.models.box_ops import FeatureGrid, ImageBatch, crop_and_resize, flip_boxes, get_full_box, get_square_box
from partnet.models.localization import compute_saliency, select_crop_and_tokens
from partnet.models.proposals import to_grid_coordinates


class Foreground(NamedTuple):
    crop_boxes: Tensor  # (B, 4), in canvas pixels
    saliency: Tensor  # (B, G, G) over the crop, summing to 1


class PassFeatures(NamedTuple):
    """The result of one pass. Each tuple has one entry for each pooled layer, the last layer first."""

    crop_boxes: Tensor  # (B, 4), in canvas pixels
    token_indices: Tensor  # (B, T), row-major in the crop's grid
    tokens: tuple[Tensor, ...]  # (B, T, N_i)
    class_tokens: tuple[Tensor, ...]  # (B, N_i), read only to initialize the queries
    global_features: Tensor  # (B, N)
    attention: Tensor  # (B, T), the class token's, or uniform for a backbone without one


class BackbonePass(nn.Module):
    """Several passes may share one `backbone`. A `token_count` of 0 keeps every token."""

    def __init__(
        self, backbone: BackboneAdapter, size: int, token_count: int = 0, center_crop: bool = False, flip: bool = False
    ) -> None:
        super().__init__()
        self.backbone, self.center_crop, self.flip = backbone, center_crop, flip
        self.input_size, self.grid_size = backbone.get_input_size(size), backbone.get_grid_size(size)
        self.token_count = min(token_count or self.grid_size**2, self.grid_size**2)
        self.token_dims = (backbone.embed_dim, *backbone.intermediate_dims)

    def forward(self, images: ImageBatch, foreground: Foreground | None = None) -> PassFeatures:
        if foreground is not None:
            crop_boxes, token_indices = select_crop_and_tokens(
                foreground.saliency, foreground.crop_boxes, self.grid_size, self.token_count, self.flip
            )
            return self.encode_crops(images, crop_boxes, token_indices)
        crop_boxes = (get_square_box if self.center_crop else get_full_box)(images.image_sizes)
        return self.encode_crops(images, flip_boxes(crop_boxes) if self.flip else crop_boxes)

    def encode_crops(self, images: ImageBatch, crop_boxes: Tensor, token_indices: Tensor | None = None) -> PassFeatures:
        output: BackboneFeatures = self.backbone(crop_and_resize(images, crop_boxes, self.input_size), token_indices)
        if token_indices is None:
            token_indices = torch.arange(self.grid_size**2, device=crop_boxes.device).expand(len(crop_boxes), -1)
        tokens, attention = (output.tokens, *output.intermediate_tokens), output.attention
        if attention is None:
            attention = torch.full_like(output.tokens[..., 0], 1 / output.tokens.shape[1])
        class_tokens = output.intermediate_global_features
        if len(class_tokens) < len(tokens):
            class_tokens = (output.global_feature, *class_tokens)
        global_features = normalize_features(output.global_feature)[0]
        return PassFeatures(crop_boxes, token_indices, tokens, class_tokens, global_features, attention)

    def find_foreground(self, features: PassFeatures) -> Foreground:
        saliency = compute_saliency(features.tokens[0], features.attention, self.grid_size, features.token_indices)
        return Foreground(features.crop_boxes, saliency)

    def get_token_boxes(self, features: PassFeatures) -> Tensor:
        """(B, T, 4): the cell of each token, in canvas pixels."""
        cells = to_grid_coordinates(features.token_indices, self.grid_size)
        return FeatureGrid(features.crop_boxes, self.grid_size).to_canvas(torch.cat([cells, cells], dim=2))
