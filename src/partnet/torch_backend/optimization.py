"""Optimized variants of a float32 module, for inference. Each is a copy that shares the tensors it does not replace."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from timm.layers import LayerScale
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from timm.models.vision_transformer import Block
from torch import nn

from partnet.models.adapters import BackboneAdapter, TransformerAdapter
from partnet.models.cnn_encoder import CNNBackbone
from partnet.models.streams import Streams
from partnet.models.tensor_ops import map_tensors
from partnet.models.vit import ViTBackbone
from partnet.torch_backend.cudnn import FusedBlock, can_fuse
from partnet.torch_backend.device import DeviceConfig, has_cudnn, has_onednn
from partnet.torch_backend.float_linear import FloatLinear
from partnet.torch_backend.subsampling import RegionSubsampling, find_subsampled_convolutions, remove_dilation

# Quantizing the pixels themselves saves a fortieth of the time, and moves a fifth more boxes.
MIN_QUANTIZED_CHANNELS = 16
BACKBONE_TYPES = (BackboneAdapter, ViTBackbone, CNNBackbone)
BACKBONE_METHODS = ("forward", "extract_region_features")

type Replacements = dict[Any, Any]  # From modules or parameters to those that take their place.


def compile_function[Result](
    function: Callable[..., Result], module: nn.Module, device_config: DeviceConfig
) -> Callable[..., Result]:
    """Return `function(module, *inputs)` as a function of `inputs`, for inference in the device's precision.

    Inputs and results are tensors with one row for each image, or nested tuples or dicts of them. In int8 `function`
    is traced, so it must branch on tensor values only through `run_on_subset`, and `module` must not change afterwards.
    """
    return bind_optimized_module(function, optimize_module(module, device_config), device_config)


def bind_optimized_module[Result](
    function: Callable[..., Result], module: nn.Module, device_config: DeviceConfig
) -> Callable[..., Result]:
    if not device_config.int8:
        return partial(function, module)
    from partnet.tracing.functions import OnnxFunction

    return OnnxFunction(partial(function, module))


def optimize_module[Module: nn.Module](module: Module, config: DeviceConfig, subsample_regions: bool = False) -> Module:
    """The int8 variant is quantized only when it is traced. Called directly, it computes in float32."""
    if config.int8:
        return mark_int8_weights(module, subsample_regions)
    dtype = torch.bfloat16 if config.bfloat16 else torch.float32
    replacements: Replacements = {}
    if config.bfloat16 or has_onednn(config.device):
        replacements |= {layer: FloatLinear(layer, dtype) for layer in _find_large_linear_layers(module)}
    if not config.bfloat16:
        return _copy_module(module, replacements)
    if has_cudnn(config.device):
        replacements |= fuse_convolutions(module)
    optimized = _copy_module(module, replacements)
    _enable_autocast(optimized, config)
    return optimized


def mark_int8_weights[Module: nn.Module](module: Module, subsample_regions: bool = False) -> Module:
    from partnet.tracing.quantization import Int8Weight

    def mark(layer: Any, per_token: bool = False) -> Any:
        weight = Int8Weight(layer.weight.detach(), requires_grad=False)
        weight.per_token = per_token
        return _copy_module(layer, {layer.weight: weight})

    replacements = _fold_batch_norms(module, lambda layer: mark(layer) if _can_quantize(layer) else layer)
    for transformer in _find_modules(module, ViTBackbone, TransformerAdapter):
        # The first projection stays in float32. With DINOv2, quantizing it adds more error than any other layer.
        _, *layers = _find_modules(transformer.blocks, nn.Linear)
        folded = _fold_layer_scales(transformer.blocks)
        # Attention's output has no outlier tokens, so one scale for the image is as accurate, and faster.
        projections = {block.attn.proj for block in transformer.blocks}
        replacements |= folded | {layer: mark(folded.get(layer, layer), layer not in projections) for layer in layers}
    for streams in _find_modules(module, Streams):
        replacements |= {layer: mark(layer) for layer in _find_hidden_layers(streams)}
        if subsample_regions and (layer := streams.classification[0]) in replacements:
            replacements[layer] = RegionSubsampling(replacements[layer])
    return _copy_module(module, replacements)


def fuse_convolutions(module: nn.Module) -> Replacements:
    """In bfloat16, for an NVIDIA GPU."""
    replacements = _fold_batch_norms(module, lambda layer: copy.deepcopy(layer).bfloat16())
    blocks = [
        block for backbone in _find_modules(module, CNNBackbone) for block in backbone.modules() if can_fuse(block)
    ]
    return replacements | {block: FusedBlock(_copy_module(block, replacements)) for block in blocks}


def _enable_autocast(module: nn.Module, config: DeviceConfig) -> None:
    """Only backbones and hidden layers run in bfloat16. Heads are too small to gain, and too sensitive to rounding."""

    def run_with_autocast(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with config.autocast():
            return map_tensors(lambda x: x.float() if x.is_floating_point() else x, method(*args, **kwargs))

    streams = (layers for streams in _find_modules(module, Streams) for layers in streams.children() if len(layers) > 2)
    for child in (*_find_modules(module, *BACKBONE_TYPES), *streams):
        for name in filter(partial(hasattr, child), BACKBONE_METHODS):
            setattr(child, name, partial(run_with_autocast, getattr(child, name)))


def _fold_batch_norms(module: nn.Module, convert: Callable[[nn.Conv2d], nn.Module]) -> Replacements:
    """Fold each batch norm into its convolution, subsample that where possible, and `convert` the result."""
    replacements: Replacements = {}
    strides = dict(find_subsampled_convolutions(module))
    for backbone in _find_modules(module, CNNBackbone):
        norms = dict(_find_normalized_convolutions(backbone))
        replacements |= {norm: nn.Identity() for norm in norms.values()}
        for layer in (child for child in backbone.modules() if type(child) is nn.Conv2d):
            folded = nn.utils.fuse_conv_bn_eval(layer, norms[layer]) if layer in norms else layer
            replacements[layer] = convert(remove_dilation(folded, strides[layer]) if layer in strides else folded)
    return replacements


def _fold_layer_scales(blocks: nn.Module) -> Replacements:
    replacements: Replacements = {}
    for block in _find_modules(blocks, Block):
        for layer, scale in ((block.attn.proj, block.ls1), (getattr(block.mlp, "fc2", None), block.ls2)):
            if type(layer) is nn.Linear and type(scale) is LayerScale:
                folded, gamma = _copy_module(layer, {}), scale.gamma.detach()
                folded.weight = nn.Parameter(layer.weight.detach() * gamma[:, None])
                if layer.bias is not None:
                    folded.bias = nn.Parameter(layer.bias.detach() * gamma)
                replacements |= {layer: folded, scale: nn.Identity()}
    return replacements


def _copy_module[Module: nn.Module](module: Module, replacements: Replacements) -> Module:
    shared: dict[int, Any] = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    return copy.deepcopy(module, shared | {id(old): new for old, new in replacements.items()})


def _find_modules(module: nn.Module, *types: type) -> list[Any]:
    return [child for child in module.modules() if isinstance(child, types)]


def _find_large_linear_layers(module: nn.Module) -> Iterator[nn.Linear]:
    for transformer in _find_modules(module, ViTBackbone, TransformerAdapter):
        yield from _find_modules(transformer.blocks, nn.Linear)
    for streams in _find_modules(module, Streams):
        yield from _find_hidden_layers(streams)


def _find_hidden_layers(streams: Streams) -> list[nn.Linear]:
    return [layer for stream in streams.children() for layer in _find_modules(stream, nn.Linear)[:-1]]


def _find_normalized_convolutions(backbone: nn.Module) -> Iterator[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """Only in modules that are known to run their layers in the order in which they list them."""
    for module in backbone.modules():
        if type(module) in (nn.Sequential, ResNet, BasicBlock, Bottleneck):
            for first, second in pairwise(module.children()):
                if type(first) is nn.Conv2d and type(second) is nn.BatchNorm2d:
                    yield first, second


def _can_quantize(layer: nn.Conv2d) -> bool:
    """Pointwise and depthwise convolutions stay in float32: one input scale is too coarse for their channels."""
    if isinstance(layer.padding, str) or layer.padding_mode != "zeros":
        return False
    return layer.groups == 1 and layer.in_channels >= MIN_QUANTIZED_CHANNELS and layer.kernel_size != (1, 1)
