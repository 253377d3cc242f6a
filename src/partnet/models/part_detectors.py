"""The detection stream for attention pooling: it divides the learned attention among P parts, and boxes each."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from partnet.models.backbone_pass import PassFeatures
from partnet.models.box_ops import FeatureGrid, compute_box_area, compute_box_ioa
from partnet.models.proposals import DiscretizedProposals

# Lengths are fractions of the image's width and height.
BANDWIDTH = 0.15  # The standard deviation of the mean shift's Gaussian kernel
MEAN_SHIFT_STEPS = 3
BOX_STANDARD_DEVIATIONS = 2.0  # A box's half-width
MAX_BOX_AREA = 0.145  # Rounding to whole pixels then stays under 15%.
EPSILON = 1e-20


class Parts(NamedTuple):
    boxes: Tensor  # (B, P, 4), in canvas pixels
    attention: Tensor  # (B, P), each detector's fraction of the attention

    def compute_coverage(self, token_boxes: Tensor) -> Tensor:
        """(B, T): the largest fraction of each token's cell that one box covers."""
        return compute_box_ioa(self.boxes, token_boxes).amax(dim=1)

    def assign_tokens(self, token_boxes: Tensor) -> Tensor:
        """(B, P, T), summing over parts to the coverage. Overlapping boxes divide a token by their attention."""
        ioa = compute_box_ioa(self.boxes, token_boxes)
        weights = ioa * (self.attention[..., None] + 1e-6)
        return weights / (weights.sum(dim=1, keepdim=True) + EPSILON) * ioa.amax(dim=1, keepdim=True)


def compute_part_descriptors(tokens: Tensor, attention: Tensor) -> Tensor:
    """(B, T, N) unit vectors that say which part each token shows.

    Every token encodes the image's class. Subtracting the attended mean leaves what separates a head from a wing,
    which is similar across classes and does not depend on position.
    """
    return functional.normalize(tokens - attention[:, None] @ tokens, dim=2)


class PartDetectors(nn.Module):
    """As in the paper, a softmax across detectors comes before one over the proposed regions.

    The last prototype is the background detector's. It takes tokens from the others, and gets no box.
    """

    def __init__(self, token_dim: int, detector_count: int, proposer: DiscretizedProposals, sharpness: float) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(torch.zeros(detector_count + 1, token_dim))
        self.biases = nn.Parameter(torch.zeros(detector_count + 1))
        self.proposer, self.sharpness = proposer, sharpness

    def propose_regions(self, features: PassFeatures) -> Tensor:
        """(B, R, 4) DPP boxes, in canvas pixels. A cell without tokens gets empty boxes."""
        boxes, valid_mask = self.proposer(features.tokens[0], features.token_indices)
        return FeatureGrid(features.crop_boxes, self.proposer.grid_size).to_canvas(boxes).mul(valid_mask[..., None])

    def forward(
        self, tokens: Tensor, attention: Tensor, token_boxes: Tensor, regions: Tensor, image_sizes: Tensor
    ) -> Parts:
        """Locate the parts.

        Args:
            tokens: (B, T, N).
            attention: (B, T), summing to 1.
            token_boxes: (B, T, 4), in canvas pixels.
            regions: (B, R, 4) proposals, in canvas pixels.
            image_sizes: (B, 2).
        """
        logits = compute_part_descriptors(tokens, attention) @ self.prototypes.T + self.biases
        memberships = logits.softmax(dim=2)[..., :-1]
        weights = memberships.transpose(1, 2) * attention[:, None] + EPSILON
        scale = torch.cat([image_sizes, image_sizes], dim=1)[:, None]
        token_boxes, regions = token_boxes / scale, regions / scale

        # The square root favors neither the smallest region nor the largest.
        scores = weights @ compute_box_ioa(regions, token_boxes).transpose(1, 2)
        scores = scores / compute_box_area(regions)[:, None].clamp(min=1e-6).sqrt() + EPSILON
        region_weights = (self.sharpness * scores / scores.amax(dim=2, keepdim=True)).softmax(dim=2)
        boxes = fit_boxes(weights, token_boxes, region_weights @ _get_centers(regions))
        return Parts(boxes * scale, weights.sum(dim=2))


def fit_boxes(weights: Tensor, token_boxes: Tensor, centers: Tensor) -> Tensor:
    """(B, P, 4): move (B, P, 2) `centers` to the nearest mode of (B, P, T) `weights`, and box the spread around it."""
    positions = _get_centers(token_boxes)

    def weight_nearby_tokens(centers: Tensor, bandwidth: float) -> tuple[Tensor, Tensor]:
        squared_offsets = (positions[:, None] - centers[:, :, None]).square()
        nearby = weights * (squared_offsets.sum(dim=3) / (-2 * bandwidth**2)).exp() + EPSILON
        return nearby / nearby.sum(dim=2, keepdim=True), squared_offsets

    for _ in range(MEAN_SHIFT_STEPS):
        centers = weight_nearby_tokens(centers, BANDWIDTH)[0] @ positions
    nearby, squared_offsets = weight_nearby_tokens(centers, 2 * BANDWIDTH)
    cell_sizes = token_boxes[:, :1, 2:] - token_boxes[:, :1, :2]
    variances = (nearby[..., None] * squared_offsets).sum(dim=2) + cell_sizes.square() / 6
    half_sizes = BOX_STANDARD_DEVIATIONS * variances.sqrt()
    half_sizes = half_sizes * (MAX_BOX_AREA / (4 * half_sizes[..., :1] * half_sizes[..., 1:])).clamp(max=1).sqrt()
    return torch.cat([centers - half_sizes, centers + half_sizes], dim=2).clamp(0, 1)


def _get_centers(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2
