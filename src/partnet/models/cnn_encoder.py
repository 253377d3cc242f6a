"""The paper's encoder: a convolutional backbone, proposals on its feature map, and RoI pooling."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from timm.models.vgg import VGG
from torch import Tensor, nn

from partnet.models.adapters.token_map import TokenFeatureMap
from partnet.models.box_ops import FeatureGrid, ImageBatch, crop_and_resize, get_full_box, get_square_box
from partnet.models.encoder import Regions
from partnet.models.normalization import Normalize
from partnet.models.proposals import DiscretizedProposals, select_extents
from partnet.models.roi_pooling import roi_max_pool


class CNNFeatures(NamedTuple):
    crop_boxes: Tensor  # (B, 4)
    global_features: Tensor  # (B, N)
    feature_map: Tensor  # (B, H, W, N)


class CNNBackbone(nn.Module):
    """A timm CNN up to its last feature map: the paper's base network."""

    def __init__(self, model: Any, normalize: Normalize) -> None:
        super().__init__()
        self.normalize = normalize
        # VGG stops before its last pooling, so that its map has the resolution of a dilated ResNet's.
        self.model = model.features[:-1] if isinstance(model, VGG) else model

    def forward(self, crops: Tensor) -> Tensor:
        """(B, 3, S, S) pixel values to (B, N, H, W) features."""
        forward_features = getattr(self.model, "forward_features", self.model)
        features: Tensor = forward_features(self.normalize(crops).contiguous(memory_format=torch.channels_last))
        return features

    @torch.no_grad()
    def compute_output_shape(self, input_size: int) -> torch.Size:
        """(1, N, H, W). This also works while the weights are on the meta device."""
        crops = torch.zeros(1, 3, input_size, input_size, device=next(self.model.parameters()).device)
        shape: torch.Size = getattr(self.model.eval(), "forward_features", self.model)(crops).shape
        return shape


class CNNEncoder(nn.Module):
    family: Literal["cnn", "vit"] = "cnn"
    output_type: Callable[..., CNNFeatures] = CNNFeatures
    encodes_regions = False

    def __init__(
        self,
        backbone: CNNBackbone | TokenFeatureMap,
        *,
        input_size: int,
        center_crop: bool,
        cells: int,
        extents: list[tuple[int, int]],
        box_count: int,
        bins: int,
    ) -> None:
        super().__init__()
        self.backbone, self.input_size, self.center_crop, self.bins = backbone, input_size, center_crop, bins
        _, self.global_feature_dim, self.grid_size, _ = backbone.compute_output_shape(input_size)
        self.region_feature_dim = self.detection_feature_dim = self.global_feature_dim * bins**2
        self.proposer = DiscretizedProposals(self.grid_size, cells, select_extents(extents, box_count, self.grid_size))

    def get_crop_boxes(self, image_sizes: Tensor, position: Tensor | float = 0.5) -> Tensor:
        return get_square_box(image_sizes, position) if self.center_crop else get_full_box(image_sizes)

    def encode(self, images: ImageBatch, proposals: Tensor | None = None) -> CNNFeatures:
        """The result does not depend on `proposals`, so every proposal method can share it."""
        return self.encode_crops(images, self.get_crop_boxes(images.image_sizes))

    def encode_crops(self, images: ImageBatch, crop_boxes: Tensor) -> CNNFeatures:
        feature_map = self.backbone(crop_and_resize(images, crop_boxes, self.input_size))
        return CNNFeatures(crop_boxes, feature_map.float().mean(dim=(2, 3)), feature_map.permute(0, 2, 3, 1))

    def extract_regions(self, features: CNNFeatures, proposals: Tensor | None = None) -> Regions:
        feature_map, grid = features.feature_map, FeatureGrid(features.crop_boxes, self.grid_size)
        if proposals is None:
            indices = torch.arange(self.grid_size**2, device=feature_map.device).expand(feature_map.shape[0], -1)
            boxes, valid_mask = self.proposer(feature_map.flatten(1, 2), indices)
        else:
            boxes = grid.to_grid(proposals)
            valid_mask = torch.ones_like(boxes[..., 0], dtype=torch.bool)
        pooled = roi_max_pool(feature_map, boxes, self.bins).flatten(2)
        return Regions(grid.to_canvas(boxes), valid_mask, pooled, pooled)

    def extract_global_features(self, images: ImageBatch, crop_boxes: Tensor) -> Tensor:
        return self.encode_crops(images, crop_boxes).global_features
