"""The second cascade stage of formats 1 and 2: the class token of a flipped crop, for low-confidence images."""

import torch
from torch import Tensor, nn

from partnet.models.box_ops import ImageBatch
from partnet.models.localization import select_crop_and_tokens
from partnet.models.vit import ViTBackbone


class CascadeStage(nn.Module):
    """Without a `backbone` of its own, it uses the encoder's backbone and the image-level model's head."""

    weight: Tensor

    def __init__(self, grid_size: int, token_count: int, backbone: ViTBackbone | None, class_count: int) -> None:
        super().__init__()
        self.grid_size, self.token_count, self.backbone = grid_size, token_count, backbone
        self.head = nn.Linear(3 * backbone.embed_dim, class_count) if backbone else None
        # Its ensemble weight on a low-confidence image, which is fitted only if it has its own backbone.
        self.register_buffer("weight", torch.tensor(0.5), persistent=backbone is not None)

    def extract_features(
        self, shared_backbone: ViTBackbone, images: ImageBatch, crop_boxes: Tensor, saliency: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The (B, F) image-level feature and its crop, from the main pass's `crop_boxes` and `saliency`."""
        backbone = self.backbone or shared_backbone
        crop_boxes, indices = select_crop_and_tokens(saliency, crop_boxes, self.grid_size, self.token_count, flip=True)
        output = backbone(images, crop_boxes, self.grid_size, indices, return_patch_tokens=False)
        return backbone.extract_global_features(output), crop_boxes
