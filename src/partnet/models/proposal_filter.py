"""The object-level filter of Filtered Selective Search."""

from typing import Any

import torch
from torch import Tensor, nn

from partnet.models.box_ops import FeatureGrid, ImageBatch, crop_and_resize, get_full_box
from partnet.models.normalization import Normalize

FILTER_BACKBONE = "resnet34.tv_in1k"
INPUT_SIZE = 224
RELATED_PROBABILITY_MASS = 0.9
MIN_SCORE = 0.5
MIN_KEPT_FRACTION = 0.05


class ProposalFilter(nn.Module):
    """An ImageNet classifier that scores a box by the ImageNet classes of the training images."""

    class_mask: Tensor

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.normalize = Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
        self.register_buffer("class_mask", torch.ones(model.num_classes))

    def classify_boxes(self, images: ImageBatch, boxes: Tensor) -> Tensor:
        """(B, R, ImageNet classes): the classifier's probabilities for the mean features in (B, R, 4) `boxes`."""
        crop_boxes = get_full_box(images.image_sizes)
        features = self.model.forward_features(self.normalize(crop_and_resize(images, crop_boxes, INPUT_SIZE)))
        grid_size = features.shape[-1]
        boxes = FeatureGrid(crop_boxes, grid_size).to_grid(boxes)[..., None]
        positions = torch.arange(grid_size, device=boxes.device)
        column_mask, row_mask = ((positions >= boxes[:, :, :2]) & (positions <= boxes[:, :, 2:])).unbind(2)
        region_mask = (row_mask[..., :, None] & column_mask[..., None, :]).flatten(2).float()
        pooled = region_mask @ features.flatten(2).transpose(1, 2) / region_mask.sum(dim=2, keepdim=True)
        logits: Tensor = self.model.get_classifier()(pooled)
        return logits.softmax(dim=-1)

    def select_classes(self, mean_probabilities: Tensor) -> None:
        """Keep the fewest classes that hold `RELATED_PROBABILITY_MASS` of the training images' mean probabilities."""
        probabilities, order = mean_probabilities.sort(descending=True)
        selected = probabilities.cumsum(0) - probabilities < RELATED_PROBABILITY_MASS
        self.class_mask[order.to(self.class_mask.device)] = selected.to(self.class_mask)

    def forward(self, images: ImageBatch, boxes: Tensor) -> Tensor:
        """(B, R): which boxes show the object. The best `MIN_KEPT_FRACTION` always pass, so the result is not empty."""
        scores = self.classify_boxes(images, boxes) @ self.class_mask
        return scores >= scores.quantile(1 - MIN_KEPT_FRACTION, dim=1, keepdim=True).clamp(max=MIN_SCORE)
