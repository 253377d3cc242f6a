"""Less arithmetic where the paper's network averages many near-equal values: a subset stands in for all of them.

A dilated stage is four interleaved copies of the strided one, and PartNet-Full's image-level and part-level models
read only their mean. PartNet's score is a nearly uniform mean over regions, of which each anchor has many nested ones.
"""

import copy
from collections.abc import Iterator
from typing import Any

from timm.models.resnet import BasicBlock
from torch import Tensor, nn

from partnet.config.architecture import Architecture

MIN_GRID_SIZE = 28  # The mean feature moves by a tenth of its norm at this size, and by over twice that at 10.
MIN_BOX_COUNT = 28


class RegionSubsampling(nn.Module):
    """Runs `layer` on every second row of a (B, R, F) input. Each other row gets the result of the row before it."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, features: Tensor) -> Tensor:
        output: Tensor = self.layer(features[:, ::2])
        return output[:, :, None].expand(-1, -1, 2, -1).flatten(1, 2)


def can_subsample_regions(architecture: Architecture) -> bool:
    """Whether every second region may take its class scores from the one before it: its anchor's next smaller box."""
    box_count = architecture.boxes or len(architecture.extents)
    is_dense = box_count >= MIN_BOX_COUNT and box_count % 2 == 0
    return architecture.proposer == "dpp" and architecture.sharpness <= 1 and is_dense


def find_subsampled_convolutions(network: Any) -> Iterator[tuple[nn.Conv2d, int]]:
    """Yield the convolutions that may lose their dilation, each with the stride that it then takes."""
    # Only with part-level models does the error average out, to well within the margin of the float32 fallback.
    part_models = getattr(network, "part_models", None)
    for model in (network.image_model, *part_models) if part_models else ():
        if model.encoder is None or model.encoder.grid_size < MIN_GRID_SIZE:
            continue
        stage: Any = getattr(model.encoder.backbone.model, "layer4", None)
        first_block: Any = stage and stage[0]
        if not isinstance(first_block, BasicBlock) or first_block.conv2.dilation != (2, 2):
            continue
        input_layers = first_block.conv1, stage[0].downsample[0]
        if type(input_layers[1]) is nn.Conv2d:  # In ResNet-D it is a pooling layer.
            layers = (layer for layer in stage.modules() if type(layer) is nn.Conv2d)
            yield from ((layer, 2 if layer in input_layers else 1) for layer in layers)


def remove_dilation(layer: nn.Conv2d, stride: int) -> nn.Conv2d:
    """Return a convolution with the same weights, this `stride` and no dilation."""
    result = copy.copy(layer)
    result.stride, result.dilation = (stride, stride), (1, 1)
    result.padding = tuple(size // 2 for size in layer.kernel_size)
    return result
