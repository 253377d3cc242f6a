"""RoI max pooling, for all boxes at once."""

import torch
from torch import Tensor
from torchvision.ops import roi_pool

INDEX_BITS = 24
CPU_CHUNK_CHANNELS = 64  # The table for this many channels fits in a CPU's cache.


def roi_max_pool(features: Tensor, boxes: Tensor, bins: int) -> Tensor:
    """Take each channel's maximum in each bin of each box.

    Four windows whose sides are powers of two cover any bin. So every bin is read from one 2-D sparse
    table of window maxima, in four lookups whatever its size.

    Args:
        features: (B, H, W, N), with H = W.
        boxes: (B, R, 4) grid boxes.
        bins: m, the number of bins along each side.

    Returns:
        (B, R, m, m, N).
    """
    if features.requires_grad and features.is_cuda:  # On a GPU, torchvision's two kernels are faster.
        pooled: Tensor = roi_pool(features.permute(0, 3, 1, 2).float(), list(boxes.float()), bins)
        return pooled.to(features.dtype).permute(0, 2, 3, 1).view(*boxes.shape[:2], bins, bins, -1)
    if features.requires_grad:
        # Differentiate one gather of the argmax indices: backpropagating through the table costs many times more.
        argmax = roi_max_pool(_pack_values_with_indices(features), boxes, bins) & ((1 << INDEX_BITS) - 1)
        return features.flatten(1, 2).gather(1, argmax.flatten(1, 3)).view(argmax.shape)
    batch_size, grid_size, _, channels = features.shape
    levels = min(grid_size, -(-grid_size // bins) + 1).bit_length()
    y_level, *y_starts = _find_covering_windows(boxes[..., 1], boxes[..., 3], bins, levels)
    x_level, *x_starts = _find_covering_windows(boxes[..., 0], boxes[..., 2], bins, levels)
    image_index = torch.arange(batch_size, device=boxes.device)[:, None, None, None]
    plane = (image_index * levels + y_level[..., :, None]) * levels + x_level[..., None, :]
    table_indices = [
        (plane * grid_size + y[..., :, None]) * grid_size + x[..., None, :] for y in y_starts for x in x_starts
    ]

    def pool_chunk(chunk: Tensor) -> Tensor:
        rows = _compute_window_maxima(chunk, levels, dim=1)
        table = torch.stack([entry for row in rows for entry in _compute_window_maxima(row, levels, dim=2)], dim=1)
        a, b, c, d = (table.flatten(0, 3).index_select(0, indices.flatten()) for indices in table_indices)
        return a.maximum(b).maximum(c.maximum(d))

    chunks = features.split(CPU_CHUNK_CHANNELS if features.is_cpu else channels, dim=3)
    return torch.cat([pool_chunk(chunk) for chunk in chunks], dim=1).view(batch_size, -1, bins, bins, channels)


def _pack_values_with_indices(features: Tensor) -> Tensor:
    """Return integers that sort as the (B, H, W, N) features do, with each spatial index in the low bits."""
    _, height, width, _ = features.shape
    magnitudes = features.detach().float().abs().view(torch.int32).long()  # Positive floats sort as their bits do.
    indices = torch.arange(height * width, device=features.device).view(height, width, 1)
    return torch.where(features < 0, -magnitudes, magnitudes) * (1 << INDEX_BITS) + indices


def _compute_window_maxima(features: Tensor, levels: int, dim: int) -> list[Tensor]:
    """Entry k holds the maximum of the 2**k locations from each location on. Wrapped values are never read."""
    maxima = [features]
    for level in range(levels - 1):
        maxima.append(maxima[-1].maximum(maxima[-1].roll(-(2**level), dim)))
    return maxima


def _find_covering_windows(first: Tensor, last: Tensor, bins: int, levels: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each bin along one axis, (B, R, m): the level of the two windows that cover it, and their starts."""
    length, step = (last - first + 1)[..., None], torch.arange(bins, device=first.device)
    start = first[..., None] + step * length // bins
    end = first[..., None] + ((step + 1) * length + bins - 1) // bins
    widths = 2 ** torch.arange(levels, device=first.device)
    level = ((end - start)[..., None] >= widths).sum(dim=-1) - 1
    return level, start, end - widths[level]
