"""The encoder for a frozen ViT: a localization pass, a pass on the foreground, and the region readout."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from partnet.models.box_ops import FeatureGrid, ImageBatch, get_full_box, get_square_box
from partnet.models.encoder import Regions
from partnet.models.localization import compute_saliency, select_crop_and_tokens
from partnet.models.proposals import DiscretizedProposals, to_grid_coordinates
from partnet.models.vit import ViTBackbone, ViTOutput


class ViTFeatures(NamedTuple):
    crop_boxes: Tensor  # (B, 4)
    global_features: Tensor  # (B, 3N)
    region_boxes: Tensor  # (B, R, 4), in canvas pixels
    valid_mask: Tensor  # (B, R)
    region_features: Tensor  # (B, R, 3N)
    detection_features: Tensor  # (B, R, N + 1)
    saliency: Tensor  # (B, G, G), over the crop


class ViTEncoder(nn.Module):
    """With a `localization_grid_size` of 0 there is no localization pass, and the crop is fixed."""

    family: Literal["cnn", "vit"] = "vit"
    output_type: Callable[..., ViTFeatures] = ViTFeatures
    encodes_regions = True

    def __init__(
        self,
        backbone: ViTBackbone,
        proposer: DiscretizedProposals,
        *,
        center_crop: bool,
        localization_grid_size: int,
        token_count: int,
    ) -> None:
        super().__init__()
        self.backbone, self.proposer, self.center_crop = backbone, proposer, center_crop
        self.localization_backbone: ViTBackbone | None = None  # If set, it runs the localization pass.
        self.localization_grid_size, self.token_count = localization_grid_size, token_count
        self.grid_size = proposer.grid_size
        self.global_feature_dim = self.region_feature_dim = 3 * backbone.embed_dim
        self.detection_feature_dim = backbone.embed_dim + 1

    def encode(self, images: ImageBatch, proposals: Tensor | None = None) -> ViTFeatures:
        crop_boxes, token_indices = self.localize_foreground(images)
        output = self.backbone(images, crop_boxes, self.grid_size, token_indices)
        grid = FeatureGrid(crop_boxes, self.grid_size)
        if proposals is None:
            boxes, valid_mask = self.proposer(output.patch_tokens, token_indices)
        else:
            boxes = grid.to_grid(proposals)
            valid_mask = torch.ones_like(boxes[..., 0], dtype=torch.bool)
        coordinates = to_grid_coordinates(token_indices, self.grid_size)[:, None]
        region_mask = ((coordinates >= boxes[:, :, None, :2]) & (coordinates <= boxes[:, :, None, 2:])).all(dim=-1)
        return ViTFeatures(
            crop_boxes=crop_boxes,
            global_features=self.backbone.extract_global_features(output),
            region_boxes=grid.to_canvas(boxes),
            valid_mask=valid_mask,
            region_features=self.backbone.extract_region_features(output, region_mask),
            detection_features=compute_detection_features(output, region_mask, boxes),
            saliency=compute_saliency(output.patch_tokens, output.attention, self.grid_size, token_indices),
        )

    def extract_regions(self, features: ViTFeatures, proposals: Tensor | None = None) -> Regions:
        return Regions(
            features.region_boxes, features.valid_mask, features.region_features, features.detection_features
        )

    def extract_global_features(self, images: ImageBatch, crop_boxes: Tensor) -> Tensor:
        output = self.backbone(images, crop_boxes, self.grid_size, return_patch_tokens=False)
        return self.backbone.extract_global_features(output)

    def localize_foreground(self, images: ImageBatch) -> tuple[Tensor, Tensor]:
        """The (B, 4) crop boxes and (B, T) token indices of the main pass."""
        crop_boxes = get_square_box(images.image_sizes) if self.center_crop else get_full_box(images.image_sizes)
        if not self.localization_grid_size:
            return crop_boxes, torch.arange(self.grid_size**2, device=crop_boxes.device).expand(len(crop_boxes), -1)
        output = (self.localization_backbone or self.backbone)(images, crop_boxes, self.localization_grid_size)
        saliency = compute_saliency(output.patch_tokens, output.attention, self.localization_grid_size)
        return select_crop_and_tokens(saliency, crop_boxes, self.grid_size, self.token_count)


def compute_detection_features(output: ViTOutput, region_mask: Tensor, grid_boxes: Tensor) -> Tensor:
    """The detection stream's input: which part of the foreground a region shows, and how much of it is foreground.

    Every patch token encodes the image's class. Subtracting the foreground's mean token leaves what separates a
    head from a wing, which is similar across classes.

    Returns:
        (B, R, N + 1): the region's mean offset from the foreground's mean token, then its mean foreground weight.
    """
    weights = (output.attention * output.attention.shape[1]).clamp(max=1)[..., None]
    mean = (weights * output.patch_tokens).sum(dim=1, keepdim=True) / weights.sum(dim=1, keepdim=True)
    offsets = functional.normalize(output.patch_tokens - mean, dim=-1) * weights
    sizes = grid_boxes[..., 2:] - grid_boxes[..., :2] + 1
    return region_mask.float() @ torch.cat([offsets, weights], dim=2) / (sizes[..., :1] * sizes[..., 1:])
