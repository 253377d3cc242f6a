"""Boxes, and cropping images to them.

A box is (left, top, right, bottom) in canvas pixels: those of the padded square that holds a resized image.
A crop box whose left exceeds its right flips the crop horizontally.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from partnet.models.tensor_ops import allow_override

CPU_CHUNK_SIZE = 2  # Images converted to float at once. Allocating a whole batch takes longer than resampling it.


class ImageBatch(NamedTuple):
    """The network's input."""

    pixels: Tensor  # (B, 3, S, S) uint8 RGB, with each image in the top left corner
    image_sizes: Tensor  # (B, 2) float32 width and height of each image, without padding


def get_full_box(image_sizes: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(image_sizes), image_sizes], dim=1)


def get_square_box(image_sizes: Tensor, position: Tensor | float = 0.5) -> Tensor:
    """The largest square, at a `position` from 0 (left or top) to 1 (right or bottom) along the longer side."""
    side = image_sizes.amin(dim=1, keepdim=True)
    corner = (image_sizes - side) * position
    return torch.cat([corner, corner + side], dim=1)


def flip_boxes(boxes: Tensor) -> Tensor:
    left, top, right, bottom = boxes.unbind(-1)
    return torch.stack([right, top, left, bottom], dim=-1)


def denormalize_boxes(boxes: Tensor, reference_boxes: Tensor) -> Tensor:
    """Convert (..., 4) `boxes` from fractions of `reference_boxes` to the coordinates that those are given in."""
    corner, size = reference_boxes[..., :2], reference_boxes[..., 2:] - reference_boxes[..., :2]
    return torch.cat([corner + boxes[..., :2] * size, corner + boxes[..., 2:] * size], dim=-1)


def compute_sample_points(crop_boxes: Tensor, image_sizes: Tensor, output_size: int) -> Tensor:
    """(B, 2, output_size): the x of each output column and the y of each output row, clamped to the image."""
    steps = (torch.arange(output_size, device=crop_boxes.device) + 0.5) / output_size
    points = crop_boxes[:, :2, None] + steps * (crop_boxes[:, 2:] - crop_boxes[:, :2])[..., None]
    return points.clamp(min=0.5).minimum(image_sizes[..., None] - 0.5)


def sample_bilinear(maps: Tensor, crop_boxes: Tensor, valid_sizes: Tensor, output_size: int) -> Tensor:
    """Resample each crop box to output_size x output_size, repeating the edge beyond `valid_sizes`.

    Args:
        maps: (B, N, S, S).
        crop_boxes: (B, 4), in the pixels of `maps`.
        valid_sizes: (B, 2) width and height of each map, without padding.
    """
    points = compute_sample_points(crop_boxes, valid_sizes, output_size) * (2 / maps.shape[-1]) - 1
    grid = torch.stack(torch.broadcast_tensors(points[:, 0, None, :], points[:, 1, :, None]), dim=-1)
    return functional.grid_sample(maps, grid, align_corners=False)


def get_supersampling_factor(canvas_size: int, output_size: int) -> int:
    """A bilinear sample covers two pixels, so shrinking by more without aliasing takes the mean of several."""
    return max(1, round(canvas_size / output_size / 2))


@allow_override
def crop_and_resize(images: ImageBatch, crop_boxes: Tensor, output_size: int) -> Tensor:
    """(B, 3, output_size, output_size) float32 crops, with values from 0 to 255."""
    factor = get_supersampling_factor(images.pixels.shape[-1], output_size)

    def resample_chunk(pixels: Tensor, image_sizes: Tensor, boxes: Tensor) -> Tensor:
        crops = sample_bilinear(pixels.float(), boxes, image_sizes, output_size * factor)
        return functional.avg_pool2d(crops, factor) if factor > 1 else crops

    if not crop_boxes.is_cpu or crop_boxes.shape[0] <= CPU_CHUNK_SIZE:
        return resample_chunk(*images, crop_boxes)
    chunks = (tensor.split(CPU_CHUNK_SIZE) for tensor in (*images, crop_boxes))
    return torch.cat(list(map(resample_chunk, *chunks, strict=True)))


@dataclass(frozen=True)
class FeatureGrid:
    """Converts (B, R, 4) boxes between canvas pixels and the feature map of a crop.

    A grid box is (left, top, right, bottom) in integer cells of the map, both ends included.
    """

    crop_boxes: Tensor  # (B, 4)
    grid_size: int

    def to_canvas(self, grid_boxes: Tensor) -> Tensor:
        edges = torch.cat([grid_boxes[..., :2], grid_boxes[..., 2:] + 1], dim=-1)
        return sort_corners(denormalize_boxes(edges / self.grid_size, self.crop_boxes[:, None]))

    def to_grid(self, boxes: Tensor) -> Tensor:
        corner, size = self.crop_boxes[:, None, :2], (self.crop_boxes[:, 2:] - self.crop_boxes[:, :2])[:, None]
        edges = sort_corners((boxes - corner.tile(2)) / size.tile(2) * self.grid_size).round().long()
        first = edges[..., :2].clamp(0, self.grid_size - 1)
        return torch.cat([first, (edges[..., 2:] - 1).clamp(max=self.grid_size - 1).maximum(first)], dim=-1)


def sort_corners(boxes: Tensor) -> Tensor:
    first, second = boxes[..., :2], boxes[..., 2:]
    return torch.cat([first.minimum(second), first.maximum(second)], dim=-1)


def compute_box_area(boxes: Tensor) -> Tensor:
    sizes = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0)
    return sizes[..., 0] * sizes[..., 1]


def compute_box_ioa(boxes: Tensor, regions: Tensor) -> Tensor:
    """(B, P, R) intersection over area: the fraction of each of (B, R, 4) `regions` in each of (B, P, 4) `boxes`."""
    boxes, regions = boxes[:, :, None], regions[:, None]
    intersection = torch.cat([boxes[..., :2].maximum(regions[..., :2]), boxes[..., 2:].minimum(regions[..., 2:])], -1)
    return compute_box_area(intersection) / compute_box_area(regions).clamp(min=1e-12)
