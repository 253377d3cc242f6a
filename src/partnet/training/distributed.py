"""Distributed training under `torchrun`. Without a process group, each function acts for a world size of 1."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from partnet.progress import console

# One rank can wait for hours while another extracts its shard of the features.
COLLECTIVE_TIMEOUT = timedelta(hours=12)


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    """Initialize the process group that `torchrun` describes, unless the caller already has."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or _is_initialized():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=COLLECTIVE_TIMEOUT)
    was_quiet, console.quiet = console.quiet, console.quiet or get_rank() > 0
    try:
        yield
    finally:
        console.quiet = was_quiet
        distributed.destroy_process_group()


def get_rank() -> int:
    return distributed.get_rank() if _is_initialized() else 0


def get_world_size() -> int:
    return distributed.get_world_size() if _is_initialized() else 1


def all_gather_object[Value](value: Value) -> list[Value]:
    """Return the `value` of every process, ordered by rank. This is also a barrier."""
    values: list[Any] = [value] * get_world_size()
    if get_world_size() > 1:
        distributed.all_gather_object(values, value)
    return values


def all_reduce_sum(values: Tensor) -> Tensor:
    """Sum `values` over all ranks, in place. On a GPU this does not block the host."""
    if get_world_size() > 1:
        distributed.all_reduce(values)
    return values


def broadcast_object[Value](compute: Callable[[], Value]) -> Value:
    """Call `compute` on rank 0 only, and return its result on every rank."""
    values: list[Any] = [compute() if get_rank() == 0 else None]
    if get_world_size() > 1:
        distributed.broadcast_object_list(values)
    value: Value = values[0]
    return value


def _is_initialized() -> bool:
    return distributed.is_available() and distributed.is_initialized()
