"""A model scored in each precision, as when it moves to another machine.

A CPU without bfloat16 multiplies in float32 and rounds the result, as the hardware would.
"""

import argparse
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import partnet
from benchmarks.common import create_dataset, print_result, read_splits, sample_evenly
from partnet.evaluation.metrics import compute_percentage
from partnet.models.tensor_ops import map_tensors
from partnet.torch_backend.device import select_device_config

PRECISIONS = ["float32", "int8", "bfloat16"]
PRODUCT_OPERATORS = {"linear", "addmm", "mm", "bmm", "matmul", "conv2d", "convolution", "scaled_dot_product_attention"}
PRODUCT_OPERATORS |= {"_scaled_dot_product_flash_attention_for_cpu"}


class Bfloat16Emulation(TorchDispatchMode):
    def __enter__(self):
        self.thread_count = torch.get_num_threads()
        torch.set_num_threads(1)  # So that there are no worker threads, which this mode would not reach.
        return super().__enter__()

    def __exit__(self, *arguments):
        torch.set_num_threads(self.thread_count)
        return super().__exit__(*arguments)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ not in PRODUCT_OPERATORS or args[0].dtype != torch.bfloat16:
            return func(*args, **(kwargs or {}))
        args, kwargs = map_tensors(lambda x: x.float() if x.is_floating_point() else x, (args, kwargs or {}))
        return map_tensors(torch.Tensor.bfloat16, func(*args, **kwargs))


def emulate_precision(precision: str) -> AbstractContextManager:
    return (
        Bfloat16Emulation() if precision == "bfloat16" and not select_device_config("cpu").bfloat16 else nullcontext()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS[:2], choices=PRECISIONS)
    parser.add_argument("--images", type=int, default=10**6, help="at most this many test images")
    options = parser.parse_args()
    dataset, first_labels = create_dataset([], sample_evenly(read_splits(options.data)[1], options.images)), None
    for precision in options.precisions:
        model = partnet.load(options.model, device="cpu", precision=precision)
        with emulate_precision(precision):
            evaluation = model.evaluate(dataset)
        labels = np.array([record["label"] for record in evaluation.records])
        first_labels = labels if first_labels is None else first_labels
        print_result(
            precision,
            top1=evaluation.top1,
            calibration_error=evaluation.calibration_error,
            unfamiliar=evaluation.unfamiliar,
            **{f"same_labels_as_{options.precisions[0]}": compute_percentage(labels == first_labels)},
        )


if __name__ == "__main__":
    main()
