"""The ONNX Runtime backend, for exported files and for model directories in int8. It imports no torch."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np

from partnet.data.resizing import ResizedImage
from partnet.data.samples import Sample
from partnet.errors import PartnetError
from partnet.inference.backend import Backend, NetworkOutput
from partnet.inference.onnx_session import (
    CLASS_MASK_NAME,
    INPUT_NAME,
    NETWORK_OUTPUT_PREFIX,
    count_session_workers,
    create_session,
)


class OnnxBackend:
    """Implements `Backend`. The graph takes one image, so a result cannot depend on its batch.

    Args:
        content: the serialized ONNX model, which declares the fields of `NetworkOutput` as outputs.
        load_reference: loads the float32 network in torch. An exported file has none.
    """

    batch_size, is_cpu = 1, True

    def __init__(self, content: bytes, precision: str, load_reference: Callable[[], Backend] | None = None) -> None:
        self.content, self.precision, self.load_reference = content, precision, load_reference
        self.session = create_session(content)
        output_names = (output.name for output in self.session.get_outputs())
        self._output_names = [name for name in output_names if name.startswith(NETWORK_OUTPUT_PREFIX)]
        self._fields = [name.removeprefix(NETWORK_OUTPUT_PREFIX) for name in self._output_names]
        self._reads_class_mask = bool(self.session.get_overridable_initializers())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.content, self.precision, self.load_reference)

    @property
    def worker_count(self) -> int:
        return count_session_workers()

    def create_worker_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.worker_count)

    def run(
        self, images: Sequence[ResizedImage], all_members: bool = False, class_mask: np.ndarray | None = None
    ) -> NetworkOutput[np.ndarray]:
        """The graph's early exits are fixed, so `all_members` has no effect."""
        inputs = {CLASS_MASK_NAME: class_mask[None]} if class_mask is not None and self._reads_class_mask else {}
        rows = [self.session.run(self._output_names, inputs | {INPUT_NAME: np.asarray(one.image)}) for one in images]
        arrays = rows[0] if len(rows) == 1 else map(np.concatenate, zip(*rows, strict=True))
        return NetworkOutput(**dict(zip(self._fields, arrays, strict=True)))

    def decode_on_device(self, samples: Sequence[Sample]) -> list[ResizedImage | None]:
        return [None] * len(samples)

    def to_float32(self) -> Backend:
        return self if self.precision == "float32" else self._reference

    def to_module(self) -> Any:
        return self._reference.to_module()

    @cached_property
    def _reference(self) -> Backend:
        if self.load_reference is None:
            raise PartnetError("An exported file does not hold the float32 torch network. Load its model directory.")
        return self.load_reference()
