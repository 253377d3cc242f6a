"""Discretized part proposals (DPP), and resampling other proposals to the same count."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from partnet.models.box_ops import compute_box_area

REFERENCE_GRID_SIZE = 28  # The feature map size that half-extents refer to.


def select_extents(extents: Sequence[tuple[int, int]], count: int, grid_size: int) -> Tensor:
    """(K, 2): `count` half-extents, evenly spread by area, and scaled to `grid_size`."""
    ranked = torch.tensor(sorted(extents, key=lambda extent: (2 * extent[0] + 1) * (2 * extent[1] + 1)))
    selected = ranked[torch.linspace(0, len(ranked) - 1, count or len(ranked)).round().long()]
    return (selected * grid_size / REFERENCE_GRID_SIZE + 0.5).long().clamp(min=1)


def to_grid_coordinates(token_indices: Tensor, grid_size: int) -> Tensor:
    """(..., 2) x and y of row-major `token_indices`."""
    return torch.stack([token_indices % grid_size, token_indices // grid_size], dim=-1)


class DiscretizedProposals(nn.Module):
    """Boxes around the location where most channels peak, in each cell of the map."""

    extents: Tensor
    cell_indices: Tensor

    def __init__(self, grid_size: int, cells: int, extents: Tensor) -> None:
        super().__init__()
        self.grid_size, self.cells = grid_size, cells
        starts = torch.arange(cells) * grid_size // cells
        axis_cells = torch.bucketize(torch.arange(grid_size), starts, right=True) - 1
        self.register_buffer("cell_indices", (axis_cells[:, None] * cells + axis_cells).flatten(), persistent=False)
        self.register_buffer("extents", extents, persistent=False)

    def forward(self, features: Tensor, token_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Propose regions.

        Args:
            features: (B, T, N), the map's features at `token_indices`.
            token_indices: (B, T) row-major indices, in ascending order. They need not cover the map.

        Returns:
            (B, R, 4) grid boxes, and a (B, R) mask of those whose cell contains a token.
        """
        features = features.detach().float()
        # argmax gives ties to the first location, so that CPU and GPU agree.
        peaks = features.argmax(dim=1)
        counts = torch.zeros_like(features[..., 0]).scatter_add(1, peaks, torch.ones_like(features[:, 0]))
        cells = torch.arange(self.cells**2, device=features.device)
        cell_mask = self.cell_indices[token_indices][:, None] == cells[:, None]
        max_counts, count_argmax = torch.where(cell_mask, counts[:, None], -1).max(dim=2)
        sum_argmax = torch.where(cell_mask, features.sum(dim=2)[:, None], -torch.inf).argmax(dim=2)
        anchors = to_grid_coordinates(
            token_indices.gather(1, torch.where(max_counts > 0, count_argmax, sum_argmax)), self.grid_size
        )
        boxes = torch.cat([anchors[:, :, None] - self.extents, anchors[:, :, None] + self.extents], dim=-1)
        valid_mask = (max_counts >= 0)[..., None].expand(-1, -1, len(self.extents))
        return boxes.clamp(0, self.grid_size - 1).flatten(1, 2), valid_mask.flatten(1)


def sample_by_area(boxes: Tensor, count: int) -> Tensor:
    """Rank (n, 4) boxes by area and take `count` evenly, repeating some if there are too few."""
    indices = torch.linspace(0, len(boxes) - 1, count, device=boxes.device).round().long()
    return boxes[compute_box_area(boxes).argsort(stable=True)[indices]]
