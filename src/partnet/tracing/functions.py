"""Running a torch function in ONNX Runtime, one image at a time."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from partnet.inference.onnx_session import create_session
from partnet.models.tensor_ops import flatten_tensors, map_tensors
from partnet.tracing.graph import TracingError
from partnet.tracing.tracer import Tracer
from partnet.tracing.values import bind_tensor, to_numpy_dtype, to_value

logger = logging.getLogger(__name__)


class OnnxFunction[Result]:
    """Takes and returns what `function` does: nested tuples or dicts of CPU tensors with one row for each image.

    It is traced on the first call with each input signature. A call uses one core, and calls may be concurrent.
    If `function` cannot be traced, it runs in torch.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self.function, self._lock = function, threading.Lock()
        self._sessions: dict[str, tuple[Any, Result] | None] = {}

    def __call__(self, *inputs: Any) -> Result:
        signature = repr(map_tensors(lambda tensor: (tensor.dtype, tensor.shape[1:]), inputs))
        with self._lock:
            if signature not in self._sessions:
                self._sessions[signature] = self._create_session(inputs)
        if (entry := self._sessions[signature]) is None:
            return self.function(*inputs)
        session, example_result = entry
        arrays = [_to_array(tensor) for tensor in flatten_tensors(inputs)]
        rows = [
            session.run(None, {f"input{index}": array[row : row + 1] for index, array in enumerate(arrays)})
            for row in range(len(arrays[0]))
        ]
        columns = zip(*rows, strict=True)
        return map_tensors(lambda _: torch.from_numpy(np.concatenate(next(columns))), example_result)

    def _create_session(self, inputs: tuple[Any, ...]) -> tuple[Any, Result] | None:
        try:
            content, example_result = trace_function(self.function, inputs)
        except TracingError as error:
            logger.warning(f"The network runs in float32, which is slower, because ONNX cannot express it: {error}.")
            return None
        return create_session(content), example_result


def trace_function[Result](function: Callable[..., Result], inputs: tuple[Any, ...]) -> tuple[bytes, Result]:
    """Return the serialized ONNX model for one row of `inputs`, and a result that has the structure of its outputs."""
    tracer = Tracer()
    graph = tracer.graph
    with torch.inference_mode(False):
        examples = map_tensors(lambda tensor: tensor[:1].detach().clone(), inputs)
    for index, tensor in enumerate(flatten_tensors(examples)):
        name = graph.add_input(f"input{index}", to_numpy_dtype(tensor.dtype), _to_array(tensor).shape)
        if _is_image(tensor):
            image = graph.add("Squeeze", name, [0])
            tracer.bind_pixels(tensor, image, image)
        else:
            bind_tensor(tensor, name)
    with tracer.record():
        result = function(*examples)
    outputs = {f"output{index}": to_value(graph, tensor) for index, tensor in enumerate(flatten_tensors(result))}
    return graph.build_model(outputs).SerializeToString(), result


def _is_image(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.dtype == torch.uint8


def _to_array(tensor: Tensor) -> np.ndarray:
    """Images go in channels last, as they lie in memory."""
    return (tensor.permute(0, 2, 3, 1) if _is_image(tensor) else tensor).detach().contiguous().numpy()
