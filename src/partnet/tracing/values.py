"""The link between the tensors of an eager call and the values of the graph that records it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from partnet.tracing.graph import Graph

NAME_ATTRIBUTE = "_onnx_name"


def get_traced_name(value: object) -> str | None:
    """Return the graph value of a tensor that depends on the inputs. Every other tensor is a constant."""
    return getattr(value, NAME_ATTRIBUTE, None)


def bind_tensor(tensor: Tensor, name: str) -> None:
    setattr(tensor, NAME_ATTRIBUTE, name)


def to_numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))


def to_value(graph: Graph, value: Tensor | float, dtype: torch.dtype | None = None) -> str:
    """Return the graph value of a tensor or a Python number, converted to `dtype`."""
    if name := get_traced_name(value):
        assert isinstance(value, Tensor)
        return name if dtype in (None, value.dtype) else graph.add_cast(name, to_numpy_dtype(dtype))
    return graph.add_constant(torch.as_tensor(value, dtype=dtype).detach().numpy())
