"""Foreground localization: from one pass's attention to the crop box and the tokens of the next pass."""

import torch
from torch import Tensor
from torch.nn import functional

from partnet.models.box_ops import denormalize_boxes, flip_boxes, sample_bilinear

SIMILARITY_SCALE = 5.0  # The inverse temperature with which attention propagates to similar patches.
CROP_STANDARD_DEVIATIONS = 2.2  # The crop's half-width, in standard deviations of the saliency.


def compute_saliency(tokens: Tensor, attention: Tensor, grid_size: int, token_indices: Tensor | None = None) -> Tensor:
    """(B, G, G), summing to 1. Attention concentrates on an animal's head, so it is propagated to similar patches."""
    tokens = functional.normalize(tokens - tokens.mean(dim=1, keepdim=True), dim=-1)
    affinity = (SIMILARITY_SCALE * tokens @ tokens.transpose(1, 2)).softmax(dim=2)
    saliency = (affinity * attention[:, None]).sum(dim=2)
    saliency = saliency / saliency.sum(dim=1, keepdim=True)
    if token_indices is not None:
        saliency = saliency.new_zeros(saliency.shape[0], grid_size**2).scatter(1, token_indices, saliency)
    return saliency.view(-1, grid_size, grid_size)


def compute_foreground_box(saliency: Tensor) -> Tensor:
    """(B, 4): the box around the salient patches, as fractions of the map."""
    grid_size = saliency.shape[1]
    mass = (saliency - 0.5 / grid_size**2).clamp(min=0)
    marginals = torch.stack([mass.sum(dim=1), mass.sum(dim=2)], dim=1)
    marginals = marginals / marginals.sum(dim=2, keepdim=True)
    positions = (torch.arange(grid_size, device=saliency.device) + 0.5) / grid_size
    center = (marginals * positions).sum(dim=2)
    # A patch is a uniform distribution, whose variance is a twelfth of its squared width.
    variance = (marginals * (positions - center[..., None]) ** 2).sum(dim=2) + 1 / (12 * grid_size**2)
    half_size = CROP_STANDARD_DEVIATIONS * variance.sqrt()
    return torch.cat([center - half_size, center + half_size], dim=1).clamp(0, 1)


def select_crop_and_tokens(
    saliency: Tensor, crop_boxes: Tensor, grid_size: int, token_count: int, flip: bool = False
) -> tuple[Tensor, Tensor]:
    """Select the input of the next pass.

    Args:
        saliency: (B, H, W), over `crop_boxes`.
        grid_size: the side of the next pass's token grid.
        token_count: how many of its tokens to keep, or 0 for all.

    Returns:
        The next (B, 4) crop boxes, and the (B, T) token indices to keep, in ascending order.
    """
    box = flip_boxes(compute_foreground_box(saliency)) if flip else compute_foreground_box(saliency)
    saliency_size = saliency.shape[1]
    valid_sizes = torch.full_like(box[:, :2], saliency_size)
    scores = sample_bilinear(saliency[:, None], box * saliency_size, valid_sizes, grid_size).flatten(1)
    # Tokens along an edge can tie. This gives ties to the lowest index, so that every runtime agrees.
    tie_breaker = 1 - 1e-5 * torch.arange(grid_size**2, device=scores.device)
    token_indices = (scores * tie_breaker).topk(min(token_count or grid_size**2, grid_size**2), dim=1).indices
    return denormalize_boxes(box, crop_boxes), token_indices.sort(dim=1).values
