"""Dynamic int8 quantization of linear layers and convolutions: the project's only quantized arithmetic.

Activations are scaled at run time, for each token or each image. So nothing is calibrated, and no result depends on
the rest of a batch.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from partnet.tracing.graph import RUNTIME_DOMAIN, Graph
from partnet.tracing.operators import reshape
from partnet.tracing.values import to_value

MAX_WEIGHT = 127
MIN_SCALE = 1e-20
GELU_MINIMUM = -0.17
GELU_ZERO_POINT = 32  # GELU's output is barely negative, so most of the 256 levels go to positive values.
SYMMETRIC_ZERO_POINT = 128


class Int8Weight(nn.Parameter):
    """Marks a float32 weight that the tracer quantizes. In an eager call it is an ordinary parameter."""

    per_token = True  # Whether a linear layer's input has one scale for each token, rather than one for the image.


class QuantizedMatrix(NamedTuple):
    """Names of constants."""

    integers: str  # (K, N) int8
    scales: str  # (N,) float32


def quantize_weights(rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Quantize (N, K) weights to (K, N) int8, with one scale for each of the N outputs.

    A CPU without VNNI adds the products of inputs 2k and 2k + 1 in 16 bits, with saturation. The usual remedy keeps
    only 7 bits of each weight. Bounding the sum of each such pair instead gives 1.5 to 2 times the resolution.
    """
    rows = rows.detach()
    pair_sums = rows[:, : rows.shape[1] - 1 : 2] + rows[:, 1::2]
    limits = torch.cat([rows, pair_sums], dim=1).abs_().amax(dim=1)
    scales = limits.clamp(min=MIN_SCALE) / MAX_WEIGHT  # Rounding adds at most 1 to a sum, and 128 x 255 < 2**15.
    return (rows / scales[:, None]).round_().to(torch.int8).numpy().T, scales.numpy()


def add_quantized_matrix(graph: Graph, weight: Tensor) -> QuantizedMatrix:
    """A convolution's inputs are ordered by kernel row, kernel column and channel."""
    rows = weight.permute(0, 2, 3, 1).flatten(1) if weight.ndim == 4 else weight
    return QuantizedMatrix(*map(graph.add_constant, quantize_weights(rows)))


def add_int8_linear(graph: Graph, x: Tensor, matrix: QuantizedMatrix, bias: Tensor | None, per_token: bool) -> str:
    """Return the product as a (rows, N) matrix."""
    name, row_count = to_value(graph, x), x.shape[:-1].numel()
    bias_name = None if bias is None else to_value(graph, bias)
    rows = reshape(graph, name, [row_count, -1])
    if not per_token:
        return graph.add("DynamicQuantizeMatMul", rows, *matrix, None, bias_name, domain=RUNTIME_DOMAIN)
    if (producer := graph.producers.get(name)) and producer.op_type == "Gelu":
        rows = _add_fast_gelu(graph, producer.inputs[0], row_count)
        zero_point, magnitudes, min_scale = GELU_ZERO_POINT, rows, -GELU_MINIMUM / GELU_ZERO_POINT
    else:
        zero_point, magnitudes, min_scale = SYMMETRIC_ZERO_POINT, graph.add("Abs", rows), MIN_SCALE
    scales = graph.add("Mul", graph.add("ReduceMax", magnitudes, [1]), np.float32(1 / (255 - zero_point)))
    scales = graph.add("Max", scales, np.float32(min_scale))
    zero_points = np.full(row_count, zero_point, np.uint8)
    levels = graph.add("QuantizeLinear", rows, reshape(graph, scales, [-1]), zero_points, axis=0)
    inputs = levels, matrix.integers, scales, matrix.scales, np.uint8(zero_point)
    # With one scale for each row, this operator would scale its own bias input too.
    product = graph.add("MatMulIntegerToFloat", *inputs, domain=RUNTIME_DOMAIN)
    return graph.add("Add", product, bias_name) if bias_name else product


def _add_fast_gelu(graph: Graph, name: str, row_count: int) -> str:
    """The tanh approximation is 40% faster, with an error far below one quantization step. It can also add a bias."""
    reshaping = graph.producers.get(name)
    addition = graph.producers.get(reshaping.inputs[0]) if reshaping and reshaping.op_type == "Reshape" else None
    product = graph.producers.get(addition.inputs[0]) if addition and addition.op_type == "Add" else None
    if addition and product and product.op_type == "MatMulIntegerToFloat":  # The end of `add_int8_linear`.
        return reshape(graph, graph.add("FastGelu", *addition.inputs, domain=RUNTIME_DOMAIN), [row_count, -1])
    return graph.add("FastGelu", reshape(graph, name, [row_count, -1]), domain=RUNTIME_DOMAIN)


def add_int8_convolution(
    graph: Graph, x: Tensor, matrix: QuantizedMatrix, kernel_size: torch.Size, bias: Tensor | None, *geometry: list[int]
) -> str:
    """A matrix product over gathered windows (im2col), which is several times faster than `ConvInteger`."""
    strides, pads, dilations = geometry
    height, width = (size + 2 * pad for size, pad in zip(x.shape[2:], pads, strict=True))
    indices = torch.arange(height * width, dtype=torch.int32).view(height, width)
    for axis, (size, dilation, stride) in enumerate(zip(kernel_size, dilations, strides, strict=True)):
        indices = indices.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    channels_last = graph.add("Transpose", to_value(graph, x), perm=[0, 2, 3, 1])
    levels, scale, zero_point = graph.add_multiple("DynamicQuantizeLinear", 3, channels_last)
    padded = reshape(graph, graph.add("Pad", levels, [0, *pads, 0] * 2, zero_point), [height * width, -1])
    windows = reshape(graph, graph.add("Gather", padded, indices.numpy()), [1, *indices.shape[:2], -1])
    inputs = windows, matrix.integers, scale, matrix.scales, zero_point, None
    product = graph.add(
        "MatMulIntegerToFloat", *inputs, None if bias is None else to_value(graph, bias), domain=RUNTIME_DOMAIN
    )
    return graph.add("Transpose", product, perm=[0, 3, 1, 2])
