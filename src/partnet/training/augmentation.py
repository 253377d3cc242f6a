"""Batched data augmentation on the device. Each function is driven by uniform noise, so a run can be repeated."""

import math

import torch
from torch import Tensor

from partnet.models.box_ops import ImageBatch, denormalize_boxes, flip_boxes

MAX_ASPECT_RATIO = 4 / 3
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def flip_randomly(boxes: Tensor, noise: Tensor) -> Tensor:
    """Mirror each of (B, 4) crop `boxes` whose (B,) `noise` is below one half."""
    return torch.where(noise[:, None] < 0.5, flip_boxes(boxes), boxes)


def crop_randomly(boxes: Tensor, noise: Tensor, min_area: float) -> Tensor:
    """RandomResizedCrop: return a box inside each of (B, 4) `boxes`, from (B, 4) `noise`."""
    area = min_area + (1 - min_area) * noise[:, 0]
    ratio = (math.log(MAX_ASPECT_RATIO) * (2 * noise[:, 1] - 1)).exp()
    size = torch.stack([area * ratio, area / ratio], dim=1).sqrt().clamp(max=1)
    corner = (1 - size) * noise[:, 2:]
    return denormalize_boxes(torch.cat([corner, corner + size], dim=1), boxes)


def jitter_colors(images: ImageBatch, noise: Tensor, strength: float) -> ImageBatch:
    """Scale brightness, contrast and saturation by up to `strength`, from (B, 3) `noise`. Hue often marks the class."""
    brightness, contrast, saturation = (1 + strength * (2 * noise - 1)).T[..., None, None, None]
    pixels = images.pixels * brightness
    gray = sum(weight * channel for weight, channel in zip(LUMA_WEIGHTS, pixels.split(1, dim=1), strict=True))
    assert isinstance(gray, Tensor)
    mean = gray.sum(dim=(1, 2, 3), keepdim=True) / images.image_sizes.prod(dim=1)[:, None, None, None]
    pixels = torch.lerp(mean, torch.lerp(gray, pixels, saturation), contrast)
    return ImageBatch(pixels.round_().clamp_(0, 255).to(torch.uint8), images.image_sizes)
