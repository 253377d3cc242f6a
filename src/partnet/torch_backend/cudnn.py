"""A ResNet block as two fused cuDNN kernels, for NVIDIA GPUs.

There, the memory traffic of each batch norm, addition and ReLU takes about as long as the convolutions.
"""

from typing import Any

import torch
from timm.models.resnet import BasicBlock
from torch import Tensor, nn


def can_fuse(block: Any) -> bool:
    """Whether `block` is exactly two convolutions and a shortcut."""
    if type(block) is not BasicBlock or block.se is not None or type(block.aa) is not nn.Identity:
        return False
    return type(block.act1) is type(block.act2) is nn.ReLU and type(block.bn1) is type(block.bn2) is nn.BatchNorm2d


class FusedBlock(nn.Module):
    """`block` must have its batch norms folded into its convolutions."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.conv1, self.conv2, self.shortcut = block.conv1, block.conv2, block.downsample or nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        conv1, conv2, inputs = self.conv1, self.conv2, inputs.to(self.conv1.weight.dtype)
        hidden = torch.cudnn_convolution_relu(inputs, conv1.weight, conv1.bias, *_get_geometry(conv1))
        shortcut = self.shortcut(inputs)
        return torch.cudnn_convolution_add_relu(hidden, conv2.weight, shortcut, 1, conv2.bias, *_get_geometry(conv2))


def _get_geometry(layer: Any) -> tuple[list[int], list[int], list[int], int]:
    return layer.stride, layer.padding, layer.dilation, layer.groups
