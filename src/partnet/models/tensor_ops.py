"""Operations on nested tuples of batched tensors, and the network's one data-dependent branch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function


def map_tensors[Tree](function: Callable[..., Any], tree: Tree, *other_trees: Any) -> Tree:
    """Apply `function` to each tensor in nested tuples, named tuples, lists and dicts. Other values are kept."""
    result: Any = tree
    if isinstance(tree, Tensor):
        result = function(tree, *other_trees)
    elif isinstance(tree, dict):
        result = {key: map_tensors(function, tree[key], *(other[key] for other in other_trees)) for key in tree}
    elif isinstance(tree, tuple | list):
        items = [map_tensors(function, *values) for values in zip(tree, *other_trees, strict=True)]
        result = getattr(tree, "_make", type(tree))(items)
    return result  # type: ignore[no-any-return]


def flatten_tensors(tree: Any) -> list[Tensor]:
    """List the tensors of `tree` in the order that `map_tensors` visits them."""
    tensors: list[Tensor] = []
    map_tensors(tensors.append, tree)
    return tensors


def allow_override[Function: Callable[..., Any]](function: Function) -> Function:
    """Let a `TorchFunctionMode`, such as a graph tracer, handle a call to `function` as one operation."""
    return wrap_torch_function(lambda *args, **_: flatten_tensors(args))(function)  # type: ignore[return-value]


@allow_override
def run_on_subset[Output](
    function: Callable[..., Output], mask: Tensor, inputs: tuple[Any, ...], default: Output
) -> Output:
    """Compute `function(*inputs)` only for the images that the (B,) boolean `mask` selects.

    Every data-dependent branch of the network goes through here, so that it can be traced.

    Args:
        inputs: tensors, or nested tuples of them, each with B rows.
        default: the result for the other images, with the structure and shapes of `function`'s result for B images.
    """
    if not mask.any():
        return default
    result = function(*map_tensors(lambda tensor: tensor[mask], inputs))
    return map_tensors(lambda rows, new_rows: rows.index_put((mask,), new_rows.to(rows.dtype)), default, result)


def compute_top2_margin(scores: Tensor) -> Tensor:
    """(B,): the highest of (B, C) scores minus the second highest."""
    first, second = scores.topk(2, dim=1).values.unbind(1)
    return first - second


def find_top2_classes(probabilities: Tensor, class_mask: Tensor | None) -> Tensor:
    """(B, 2): the label and the runner-up among the classes in (B, C) `class_mask`. Ties go to the lowest index."""
    scores = probabilities if class_mask is None else probabilities.where(class_mask, -1)
    label = scores.argmax(dim=1, keepdim=True)
    return torch.cat([label, scores.scatter(1, label, -1.0).argmax(dim=1, keepdim=True)], dim=1)
