"""Input normalization."""

import torch
from torch import Tensor, nn


class Normalize(nn.Module):
    """Standardizes (B, 3, H, W) pixel values of 0 to 255 with a backbone's `mean` and `std`, given for 0 to 1."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean)[:, None, None], persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std)[:, None, None], persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std
