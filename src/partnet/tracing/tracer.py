"""Records the torch calls of one eager run as an ONNX graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from partnet.models.box_ops import ImageBatch, compute_sample_points, crop_and_resize, get_supersampling_factor
from partnet.models.tensor_ops import flatten_tensors, map_tensors, run_on_subset
from partnet.tracing.graph import RUNTIME_DOMAIN, Graph, TracingError
from partnet.tracing.operators import CONSTANT_OPERATORS, CONVERTERS, reshape
from partnet.tracing.quantization import (
    Int8Weight,
    QuantizedMatrix,
    add_int8_convolution,
    add_int8_linear,
    add_quantized_matrix,
)
from partnet.tracing.values import bind_tensor, get_traced_name, to_value


class OperatorRecorder(TorchDispatchMode):
    """Adds nodes for each ATen operator that reads a traced tensor. Other operators just run, which folds constants."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.is_paused = graph, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if self.is_paused or name in CONSTANT_OPERATORS or not is_traced((args, kwargs)):
            return func(*args, **kwargs)
        is_in_place, converter = name.endswith("_"), CONVERTERS.get(name.removesuffix("_"))
        if is_in_place and args[0]._is_view():
            raise TracingError(f"it modifies part of a tensor in place, with aten.{name}")
        if converter is None:
            if func not in get_decompositions():
                raise TracingError(f"it uses the operator aten.{name}")
            with self:
                return get_decompositions()[func](*args, **kwargs)
        inputs = args
        if is_in_place:  # The converter needs the value, shape and name that it had before.
            inputs = args[0].clone(), *args[1:]
            vars(inputs[0]).update(vars(args[0]))
        result = func(*args, **kwargs)
        tensors = flatten_tensors(result)
        if any(tensor.numel() for tensor in tensors):
            names = converter(self.graph, result, *inputs, **kwargs)
            for tensor, value in zip(tensors, [names] if isinstance(names, str) else names, strict=False):
                bind_tensor(tensor, value)
        return result


class Tracer(TorchFunctionMode):
    """Handles the functions that need more than their operators: branches, cropping, attention and int8 layers."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self._recorder = OperatorRecorder(self.graph)
        self._matrices: dict[Tensor, QuantizedMatrix] = {}
        self._pixel_sources: dict[str | None, str] = {}
        self._handlers: dict[Any, Callable[..., Any]] = {
            run_on_subset: self._trace_branch,
            crop_and_resize: self._trace_crop,
            functional.linear: self._trace_linear,
            functional.conv2d: self._trace_convolution,
            functional.scaled_dot_product_attention: self._trace_attention,
        }

    @contextmanager
    def record(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), self._recorder, self:
            yield

    def bind_pixels(self, pixels: Tensor, canvas: str, image: str) -> None:
        """Bind (1, 3, S, S) `pixels` to the (S, S, 3) value `canvas`. Crops read `image`, which need not be padded."""
        name = self.graph.add("Unsqueeze", self.graph.add("Transpose", canvas, perm=[2, 0, 1]), [0])
        bind_tensor(pixels, name)
        self._pixel_sources[name] = image

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.tolist, Tensor.numpy, Tensor.item, Tensor.__bool__) and is_traced(args):
            raise TracingError("it reads the values of a tensor in Python")
        handler = self._handlers.get(func)
        return (handler if handler and is_traced((args, kwargs)) else func)(*args, **kwargs)

    @contextmanager
    def _pause(self) -> Iterator[None]:
        self._recorder.is_paused = True
        try:
            yield
        finally:
            self._recorder.is_paused = False

    def _trace_branch(self, function: Callable[..., Any], mask: Tensor, inputs: tuple[Any, ...], default: Any) -> Any:
        """The graph has one image, so the subset is all or nothing."""
        graph, defaults = self.graph, flatten_tensors(default)
        with graph.open_branch() as then_branch:
            with self:
                results = flatten_tensors(map_tensors(lambda _, tensor: tensor, default, function(*inputs)))
            with self._pause():
                then_branch.outputs = [
                    to_value(graph, new, old.dtype) for new, old in zip(results, defaults, strict=True)
                ]
        with self._pause():
            with graph.open_branch() as else_branch:
                else_branch.outputs = [to_value(graph, tensor) for tensor in defaults]
            branches = {"then_branch": then_branch, "else_branch": else_branch}
            output = map_tensors(Tensor.clone, default)
            names = graph.add_multiple("If", len(defaults), to_value(graph, mask), **branches)
        for tensor, name in zip(flatten_tensors(output), names, strict=True):
            bind_tensor(tensor, name)
        return output

    def _trace_crop(self, images: ImageBatch, crop_boxes: Tensor, output_size: int) -> Tensor:
        """Interpolate between whole rows, then whole columns. `GridSample` would convert the whole image to float."""
        graph, name = self.graph, self._pixel_sources.get(get_traced_name(images.pixels))
        if name is None:
            return crop_and_resize(images, crop_boxes, output_size)
        factor = get_supersampling_factor(images.pixels.shape[-1], output_size)
        points = compute_sample_points(crop_boxes, images.image_sizes, output_size * factor)[0] - 0.5
        first = points.floor()
        second = (first + 1).minimum(images.image_sizes[0, :, None] - 1)
        axes = [(first[axis].long(), second[axis].long(), (points - first)[axis, :, None, None]) for axis in (1, 0)]
        with self._pause():
            for (*indices, weights), permutation in zip(axes, ([1, 2, 0], [1, 2, 0]), strict=True):
                rows = (graph.add("Gather", name, to_value(graph, index)) for index in indices)
                lower, upper = (graph.add_cast(row, np.float32) for row in rows)
                name = graph.add(
                    "Add", lower, graph.add("Mul", graph.add("Sub", upper, lower), to_value(graph, weights))
                )
                name = graph.add("Transpose", name, perm=permutation)  # (y, x, 3), then (x, 3, y), then (3, y, x).
            crops = torch.zeros(1, 3, output_size * factor, output_size * factor)
            bind_tensor(crops, graph.add("Unsqueeze", name, [0]))
        return functional.avg_pool2d(crops, factor) if factor > 1 else crops

    def _trace_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        graph = self.graph
        with self._pause():
            # Only the shape matters, since no recorded operation depends on a value.
            result = input.new_zeros(*input.shape[:-1], weight.shape[0])
            if isinstance(weight, Int8Weight):
                name = add_int8_linear(graph, input, self._get_matrix(weight), bias, weight.per_token)
            else:
                rows = reshape(graph, to_value(graph, input), [-1, input.shape[-1]])
                operands = (to_value(graph, value) for value in (weight, bias) if value is not None)
                name = graph.add("Gemm", rows, *operands, transB=1)
            bind_tensor(result, reshape(graph, name, result.shape))
        return result

    def _trace_convolution(self, x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(weight, Int8Weight):
            return functional.conv2d(x, weight, *args, **kwargs)
        bias, *geometry, _ = args
        with self._pause():
            result = functional.conv2d(x, weight, *args)
            matrix = self._get_matrix(weight)
            bind_tensor(
                result, add_int8_convolution(self.graph, x, matrix, weight.shape[2:], bias, *map(list, geometry))
            )
        return result

    def _trace_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        scale: float | None = None,
    ) -> Tensor:
        if is_causal:
            raise TracingError("it uses causal attention")
        graph = self.graph
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
        transposed_key, scale = key.mT, scale or query.shape[-1] ** -0.5
        with self._pause():
            if self._matrices:  # An int8 graph already needs ONNX Runtime's own operators.
                operands = to_value(graph, query), to_value(graph, key)
                logits = graph.add("FusedMatMul", *operands, alpha=float(scale), transB=1, domain=RUNTIME_DOMAIN)
            else:
                logits = graph.add("MatMul", to_value(graph, query), to_value(graph, transposed_key))
                logits = graph.add("Mul", logits, np.float32(scale))
            if attn_mask is not None:
                logits = graph.add("Add", logits, to_value(graph, attn_mask))
            result = query.new_zeros(*query.shape[:-1], value.shape[-1])
            bind_tensor(result, graph.add("MatMul", graph.add("Softmax", logits, axis=-1), to_value(graph, value)))
        return result

    def _get_matrix(self, weight: Tensor) -> QuantizedMatrix:
        if weight not in self._matrices:
            self._matrices[weight] = add_quantized_matrix(self.graph, weight)
        return self._matrices[weight]


def is_traced(tree: Any) -> bool:
    return any(map(get_traced_name, flatten_tensors(tree)))


@cache
def get_decompositions() -> dict[Any, Callable[..., Any]]:
    """Torch's definitions of its less common operators in terms of the core ones."""
    return dict(torch.export.default_decompositions().items())
