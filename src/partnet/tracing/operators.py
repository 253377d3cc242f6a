"""ATen operators as ONNX nodes. Shapes are static, and come from the eager call.

A converter takes the graph, the operator's eager result and its arguments, and returns the names of the results.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partnet.tracing.graph import Graph, TracingError
from partnet.tracing.values import to_value

type Converter = Callable[..., str | list[str]]
type Operand = Tensor | float
type Dims = int | Sequence[int] | None


def convert_elementwise(op_type: str, graph: Graph, result: Tensor, *operands: Operand, **attributes: Any) -> str:
    if result.dtype == torch.bool:
        op_type = {"Mul": "And", "Min": "And", "Add": "Or", "Max": "Or"}.get(op_type, op_type)
    return graph.add(op_type, *(to_value(graph, operand, result.dtype) for operand in operands), **attributes)


def convert_comparison(op_type: str, graph: Graph, _: Tensor, left: Tensor, right: Operand) -> str:
    dtype = torch.result_type(left, right)
    return graph.add(op_type, to_value(graph, left, dtype), to_value(graph, right, dtype))


def convert_sum(op_type: str, graph: Graph, result: Tensor, left: Operand, right: Operand, alpha: float = 1) -> str:
    if alpha == 1:
        return convert_elementwise(op_type, graph, result, left, right)
    scaled = convert_elementwise("Mul", graph, result, right, alpha)
    return graph.add(op_type, to_value(graph, left, result.dtype), scaled)


def convert_division(graph: Graph, result: Tensor, left: Tensor, right: Operand, rounding_mode: Any = None) -> str:
    dividend, divisor = (to_value(graph, operand, result.dtype) for operand in (left, right))
    if not result.is_floating_point():  # ONNX truncates an integer quotient.
        exact = graph.add("Sub", dividend, graph.add("Mod", dividend, divisor))
        return graph.add("Div", exact if rounding_mode == "floor" else dividend, divisor)
    if rounding_mode == "trunc":
        raise TracingError("it uses truncating division of floats")
    quotient = graph.add("Div", dividend, divisor)
    return graph.add("Floor", quotient) if rounding_mode else quotient


def convert_power(graph: Graph, result: Tensor, base: Operand, exponent: Operand) -> str:
    if not isinstance(exponent, Tensor) and exponent == 2:
        return convert_elementwise("Mul", graph, result, base, base)
    return convert_elementwise("Pow", graph, result, base, exponent)


def convert_clamp(graph: Graph, result: Tensor, x: Tensor, min: Any = None, max: Any = None) -> str:
    name = to_value(graph, x, result.dtype)
    for op_type, limit in (("Max", min), ("Min", max)):
        if limit is not None:
            name = graph.add(op_type, name, to_value(graph, limit, result.dtype))
    return name


def convert_where(graph: Graph, result: Tensor, condition: Tensor, if_true: Operand, if_false: Operand) -> str:
    dtype = torch.uint8 if result.dtype == torch.bool else result.dtype  # ONNX Runtime has no boolean `Where`.
    name = graph.add("Where", to_value(graph, condition), *(to_value(graph, x, dtype) for x in (if_true, if_false)))
    return name if dtype == result.dtype else graph.add_cast(name, bool)


def convert_copy(graph: Graph, result: Tensor, x: Tensor, *_: Any, **__: Any) -> str:
    return to_value(graph, x, result.dtype)


def convert_reshape(graph: Graph, result: Tensor, x: Tensor, *_: Any) -> str:
    return reshape(graph, to_value(graph, x, x.dtype), result.shape) if result.shape != x.shape else to_value(graph, x)


def reshape(graph: Graph, name: str, shape: Sequence[int]) -> str:
    producer = graph.producers.get(name)
    return graph.add("Reshape", producer.inputs[0] if producer and producer.op_type == "Reshape" else name, shape)


def convert_as_strided(graph: Graph, result: Tensor, x: Tensor, *_: Any) -> str:
    """Only where it changes the memory format of dimensions of size 1, as global pooling does."""
    if result.shape != x.shape or result.squeeze().stride() != x.squeeze().stride():
        raise TracingError("it reinterprets a tensor's memory, with aten.as_strided")
    return to_value(graph, x)


def convert_expand(graph: Graph, result: Tensor, x: Tensor, *_: Any, **__: Any) -> str:
    return graph.add("Expand", to_value(graph, x), result.shape) if result.shape != x.shape else to_value(graph, x)


def convert_repeat(graph: Graph, _: Tensor, x: Tensor, repeats: Sequence[int]) -> str:
    return graph.add("Tile", reshape(graph, to_value(graph, x), [*[1] * (len(repeats) - x.ndim), *x.shape]), repeats)


def convert_permute(graph: Graph, _: Tensor, x: Tensor, dims: Sequence[int]) -> str:
    return graph.add("Transpose", to_value(graph, x), perm=[dim % x.ndim for dim in dims])


def convert_transpose(graph: Graph, result: Tensor, x: Tensor, first: int = 0, second: int = -1) -> str:
    dims = list(range(x.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return convert_permute(graph, result, x, dims)


def convert_slice(
    graph: Graph, result: Tensor, x: Tensor, dim: int = 0, start: int | None = 0, end: int | None = None, step: int = 1
) -> str:
    if result.shape == x.shape:
        return to_value(graph, x)
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return graph.add("Slice", to_value(graph, x), [start], [end], [dim], [step])


def convert_split(graph: Graph, results: Sequence[Tensor], x: Tensor, _: Any, dim: int = 0) -> list[str]:
    return graph.add_multiple(
        "Split", len(results), to_value(graph, x), [part.shape[dim] for part in results], axis=dim
    )


def convert_select(graph: Graph, _: Tensor, x: Tensor, dim: int, index: int) -> str:
    return graph.add("Gather", to_value(graph, x), np.int64(index), axis=dim)


def convert_unbind(graph: Graph, results: Sequence[Tensor], x: Tensor, dim: int = 0) -> list[str]:
    return [convert_select(graph, result, x, dim, index) for index, result in enumerate(results)]


def convert_cat(graph: Graph, result: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> str:
    return graph.add("Concat", *(to_value(graph, x, result.dtype) for x in tensors if x.numel()), axis=dim)


def convert_stack(graph: Graph, result: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> str:
    return graph.add(
        "Concat", *(graph.add("Unsqueeze", to_value(graph, x, result.dtype), [dim]) for x in tensors), axis=dim
    )


def convert_flip(graph: Graph, _: Tensor, x: Tensor, dims: Sequence[int]) -> str:
    return graph.add("Slice", to_value(graph, x), [-1] * len(dims), [-(2**62)] * len(dims), dims, [-1] * len(dims))


def convert_roll(graph: Graph, _: Tensor, x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> str:
    name = to_value(graph, x)
    for shift, dim in zip(shifts, dims, strict=True):
        name = graph.add("Gather", name, np.roll(np.arange(x.shape[dim]), shift), axis=dim)
    return name


def convert_pad(graph: Graph, _: Tensor, x: Tensor, pads: Sequence[int], value: float = 0) -> str:
    axes = [-1 - index for index in range(len(pads) // 2)]
    return graph.add("Pad", to_value(graph, x), [*pads[::2], *pads[1::2]], to_value(graph, value, x.dtype), axes)


def convert_gather(graph: Graph, result: Tensor, x: Tensor, dim: int, index: Tensor, **_: Any) -> str:
    name = to_value(graph, index)
    producer, dim = graph.producers.get(name), dim % x.ndim
    other_dims = [other for other in range(x.ndim) if other != dim]
    selects_rows = all(index.shape[d] == x.shape[d] and (x.shape[d] == 1 or not index.stride(d)) for d in other_dims)
    if selects_rows and producer and producer.op_type == "Expand" and index.stride(dim):
        # The same indices in every column: copying whole rows is many times faster.
        return graph.add("Gather", to_value(graph, x), reshape(graph, producer.inputs[0], [-1]), axis=dim)
    return graph.add("GatherElements", to_value(graph, x), name, axis=dim)


def convert_index(graph: Graph, result: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> str:
    """Integer indices on adjacent dimensions, as one `Gather` over those dimensions flattened."""
    used = {dim: index for dim, index in enumerate(indices) if index is not None}
    first, last = min(used), max(used)
    if last - first >= len(used) or any(index.dtype == torch.bool for index in used.values()):
        raise TracingError("it indexes with a boolean mask, or on dimensions that are not adjacent")
    offsets = [
        graph.add(
            "Mul",
            graph.add("Mod", to_value(graph, index, torch.int64), np.int64(x.shape[dim])),
            np.int64(math.prod(x.shape[dim + 1 : last + 1])),
        )
        for dim, index in used.items()
    ]
    flattened = reshape(graph, to_value(graph, x), [*x.shape[:first], -1, *x.shape[last + 1 :]])
    return graph.add("Gather", flattened, reduce(partial(graph.add, "Add"), offsets), axis=first)


def convert_scatter(reduction: str, graph: Graph, _: Tensor, x: Tensor, dim: int, index: Tensor, source: Any) -> str:
    updates = to_value(graph, source, x.dtype)
    if isinstance(source, Tensor):
        updates = graph.add("Slice", updates, [0] * index.ndim, index.shape)
    else:
        updates = graph.add("Expand", updates, index.shape)
    return graph.add(
        "ScatterElements", to_value(graph, x), to_value(graph, index), updates, axis=dim, reduction=reduction
    )


def convert_reduction(
    op_type: str, graph: Graph, result: Tensor, x: Tensor, dims: Dims = None, keepdim: bool = False, **_: Any
) -> str:
    axes = [dims] if isinstance(dims, int) else dims or None
    if result.dtype != torch.bool:
        return graph.add(op_type, to_value(graph, x, result.dtype), axes, keepdims=int(keepdim))
    flags = graph.add_cast(to_value(graph, x, torch.bool), np.int32)
    return graph.add_cast(graph.add(op_type, flags, axes, keepdims=int(keepdim)), bool)


def convert_norm(graph: Graph, result: Tensor, x: Tensor, order: float = 2, *args: Any, **_: Any) -> str:
    if order not in (1, 2):
        raise TracingError(f"it uses a vector norm of order {order}")
    return convert_reduction(f"ReduceL{int(order)}", graph, result, x, *args)


def convert_variance(
    graph: Graph, _: Tensor, x: Tensor, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> str:
    offsets = graph.add("Sub", to_value(graph, x), convert_reduction("ReduceMean", graph, x, x, dims, True))
    axes = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    divisor = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    squares = graph.add("ReduceSumSquare", offsets, axes, keepdims=int(keepdim))
    return graph.add("Div", squares, to_value(graph, divisor, x.dtype))


def convert_argmax(
    op_type: str, graph: Graph, result: Tensor, x: Tensor, dim: Any = None, keepdim: bool = False
) -> str:
    name = to_value(graph, x, x.dtype if x.is_floating_point() else torch.float64)
    if dim is None:
        return reshape(graph, graph.add(op_type, reshape(graph, name, [-1])), result.shape)
    return graph.add(op_type, name, axis=dim, keepdims=int(keepdim))


def convert_max(kind: str, graph: Graph, results: Any, x: Tensor, *args: Any) -> str | list[str]:
    if args and isinstance(args[0], Tensor):
        return convert_elementwise(kind, graph, results, x, *args)
    if not args:
        return convert_reduction(f"Reduce{kind}", graph, results, x)
    values = convert_reduction(f"Reduce{kind}", graph, results[0], x, *args)
    return [values, convert_argmax(f"Arg{kind}", graph, results[1], x, *args)]


def convert_topk(graph: Graph, _: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, *__: Any) -> list[str]:
    return graph.add_multiple("TopK", 2, to_value(graph, x), [k], axis=dim, largest=int(largest))


def convert_sort(graph: Graph, results: Any, x: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> list[str]:
    return convert_topk(graph, results, x, x.shape[dim], dim, descending)  # `TopK` is stable.


def convert_softmax(op_type: str, graph: Graph, _: Tensor, x: Tensor, dim: int, *__: Any) -> str:
    return graph.add(op_type, to_value(graph, x), axis=dim)


def convert_layer_norm(
    graph: Graph, _: Any, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> list[str]:
    scale = np.ones(shape, np.float32) if weight is None else to_value(graph, weight)
    inputs = to_value(graph, x), scale, *([] if bias is None else [to_value(graph, bias)])
    return [graph.add("LayerNormalization", *inputs, axis=-len(shape), epsilon=epsilon)]


def convert_group_norm(graph: Graph, _: Any, x: Tensor, weight: Any, bias: Any, *args: Any) -> list[str]:
    batch_size, channel_count, _, group_count, epsilon = args
    groups = reshape(graph, to_value(graph, x), [batch_size, group_count, -1])
    ones, zeros = np.ones(group_count, np.float32), np.zeros(group_count, np.float32)
    name = reshape(graph, graph.add("InstanceNormalization", groups, ones, zeros, epsilon=epsilon), x.shape)
    for op_type, values in (("Mul", weight), ("Add", bias)):
        if values is not None:
            name = graph.add(op_type, name, to_value(graph, values.view(channel_count, *[1] * (x.ndim - 2))))
    return [name]


def convert_batch_norm(graph: Graph, _: Any, x: Tensor, weight: Any, bias: Any, *args: Any) -> list[str]:
    mean, variance, is_training, _, epsilon = args
    if is_training:
        raise TracingError("it normalizes with the statistics of the batch")
    inputs = x, mean * 0 + 1 if weight is None else weight, mean * 0 if bias is None else bias, mean, variance
    return [graph.add("BatchNormalization", *(to_value(graph, value) for value in inputs), epsilon=epsilon)]


def convert_convolution(graph: Graph, _: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> str:
    strides, pads, dilations, is_transposed, _, groups = args
    if is_transposed:
        raise TracingError("it uses a transposed convolution")
    strides, pads, dilations = (_broadcast(values, x.ndim - 2) for values in (strides, pads, dilations))
    inputs = (to_value(graph, value) for value in (x, weight, bias) if value is not None)
    return graph.add("Conv", *inputs, strides=strides, pads=pads * 2, dilations=dilations, group=groups)


def convert_max_pool(
    graph: Graph, _: Any, x: Tensor, size: Any, stride: Any = (), pad: Any = 0, dilation: Any = 1, ceil: bool = False
) -> list[str]:
    geometry = _get_pool_geometry(size, stride, pad, ceil)
    return [graph.add("MaxPool", to_value(graph, x), dilations=_broadcast(dilation), **geometry)]


def convert_average_pool(
    graph: Graph,
    _: Any,
    x: Tensor,
    size: Any,
    stride: Any = (),
    pad: Any = 0,
    ceil: bool = False,
    count_pad: bool = True,
) -> str:
    geometry = _get_pool_geometry(size, stride, pad, ceil)
    return graph.add("AveragePool", to_value(graph, x), count_include_pad=int(count_pad), **geometry)


def convert_upsample(graph: Graph, result: Tensor, x: Tensor, _: Any, align_corners: bool, *__: Any) -> str:
    mode = "align_corners" if align_corners else "half_pixel"
    inputs = to_value(graph, x), None, None, result.shape
    return graph.add("Resize", *inputs, mode="linear", coordinate_transformation_mode=mode)


def convert_grid_sample(graph: Graph, _: Tensor, x: Tensor, grid: Tensor, mode: int, pad: int, align: bool) -> str:
    modes = {"mode": ("linear", "nearest", "cubic")[mode], "padding_mode": ("zeros", "border", "reflection")[pad]}
    return graph.add("GridSample", to_value(graph, x), to_value(graph, grid), align_corners=int(align), **modes)


def _get_pool_geometry(size: Any, stride: Any, pad: Any, ceil: bool) -> dict[str, Any]:
    sizes = {"kernel_shape": _broadcast(size), "strides": _broadcast(stride or size), "pads": _broadcast(pad) * 2}
    return sizes | {"ceil_mode": int(ceil)}


def _broadcast(values: int | Sequence[int], length: int = 2) -> list[int]:
    return [int(value) for value in np.broadcast_to(values, length)]


ELEMENTWISE_OP_TYPES = {
    **{name: name.capitalize() for name in "abs ceil cos erf exp floor log mul neg reciprocal relu round".split()},
    **{name: name.capitalize() for name in "sigmoid sign sin sqrt tanh".split()},
    **{f"{kind}_{name}": name.capitalize() for kind in ("bitwise", "logical") for name in ("and", "or", "xor", "not")},
    **{"maximum": "Max", "minimum": "Min", "clamp_min": "Max", "clamp_max": "Min", "remainder": "Mod"},
    **{"mm": "MatMul", "bmm": "MatMul", "mv": "MatMul", "dot": "MatMul", "hardswish": "HardSwish"},
}
COMPARISON_OP_TYPES = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
REDUCTIONS = {"sum": "Sum", "mean": "Mean", "prod": "Prod", "amax": "Max", "amin": "Min", "any": "Max", "all": "Min"}
# Their results depend on the shape of an argument, never on its values.
CONSTANT_OPERATORS = {
    *("empty_like", "full_like", "ones_like", "zeros_like"),
    *("new_empty", "new_full", "new_ones", "new_zeros"),
}

CONVERTERS: dict[str, Converter] = {
    **{name: partial(convert_elementwise, op_type) for name, op_type in ELEMENTWISE_OP_TYPES.items()},
    **{name: partial(convert_comparison, op_type) for name, op_type in COMPARISON_OP_TYPES.items()},
    **{name: partial(convert_reduction, f"Reduce{kind}") for name, kind in REDUCTIONS.items()},
    **dict.fromkeys(["_to_copy", "alias", "clone", "detach"], convert_copy),
    **dict.fromkeys(["view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"], convert_reshape),
    **dict.fromkeys(["split", "split_with_sizes"], convert_split),
    **dict.fromkeys(["t", "transpose"], convert_transpose),
    **dict.fromkeys(["clamp", "hardtanh"], convert_clamp),
    "add": partial(convert_sum, "Add"),
    "sub": partial(convert_sum, "Sub"),
    "rsub": lambda graph, result, x, other, alpha=1: convert_sum("Sub", graph, result, other, x, alpha),
    "div": convert_division,
    "floor_divide": partial(convert_division, rounding_mode="floor"),
    "pow": convert_power,
    "rsqrt": lambda graph, *args: graph.add("Reciprocal", convert_elementwise("Sqrt", graph, *args)),
    "log1p": lambda graph, result, x: graph.add("Log", convert_elementwise("Add", graph, result, x, 1)),
    "ne": lambda graph, *args: graph.add("Not", convert_comparison("Equal", graph, *args)),
    "where": convert_where,
    "masked_fill": lambda graph, result, x, mask, value: convert_where(graph, result, mask, value, x),
    "gelu": lambda graph, _, x, approximate="none": graph.add("Gelu", to_value(graph, x), approximate=approximate),
    "silu": lambda graph, _, x: graph.add("Mul", to_value(graph, x), graph.add("Sigmoid", to_value(graph, x))),
    "hardsigmoid": partial(convert_elementwise, "HardSigmoid", alpha=1 / 6),
    "leaky_relu": lambda graph, _, x, slope=0.01: graph.add("LeakyRelu", to_value(graph, x), alpha=slope),
    "as_strided": convert_as_strided,
    "expand": convert_expand,
    "repeat": convert_repeat,
    "permute": convert_permute,
    "slice": convert_slice,
    "select": convert_select,
    "unbind": convert_unbind,
    "cat": convert_cat,
    "stack": convert_stack,
    "flip": convert_flip,
    "roll": convert_roll,
    "constant_pad_nd": convert_pad,
    "gather": convert_gather,
    "index": convert_index,
    "index_select": lambda graph, _, x, dim, index: graph.add(
        "Gather", to_value(graph, x), to_value(graph, index), axis=dim
    ),
    "scatter": partial(convert_scatter, "none"),
    "scatter_add": partial(convert_scatter, "add"),
    "cumsum": lambda graph, result, x, dim, **_: graph.add("CumSum", to_value(graph, x, result.dtype), np.int64(dim)),
    "logsumexp": partial(convert_reduction, "ReduceLogSumExp"),
    "linalg_vector_norm": convert_norm,
    "var": convert_variance,
    "std": lambda graph, *args, **kwargs: graph.add("Sqrt", convert_variance(graph, *args, **kwargs)),
    "argmax": partial(convert_argmax, "ArgMax"),
    "argmin": partial(convert_argmax, "ArgMin"),
    "max": partial(convert_max, "Max"),
    "min": partial(convert_max, "Min"),
    "topk": convert_topk,
    "sort": convert_sort,
    "_softmax": partial(convert_softmax, "Softmax"),
    "_log_softmax": partial(convert_softmax, "LogSoftmax"),
    "native_layer_norm": convert_layer_norm,
    "native_group_norm": convert_group_norm,
    "native_batch_norm": convert_batch_norm,
    "convolution": convert_convolution,
    "max_pool2d_with_indices": convert_max_pool,
    "avg_pool2d": convert_average_pool,
    "upsample_bilinear2d": convert_upsample,
    "grid_sampler_2d": convert_grid_sample,
}
