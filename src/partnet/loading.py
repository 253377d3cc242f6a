"""`partnet.load`: opens a stored model, and gives it the backend that suits the device.

Torch is imported only when it is needed: not for an exported file, nor for a directory whose int8 graph is cached.
"""

import ctypes
import logging
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from partnet.config.architecture import Precision
from partnet.data.sources import PathArgument
from partnet.errors import PartnetError
from partnet.inference.backend import Backend
from partnet.inference.graph_cache import read_cached_graph, write_cached_graph
from partnet.inference.model import Model
from partnet.inference.onnx_backend import OnnxBackend
from partnet.inference.onnx_session import has_onnx_runtime
from partnet.serialization.directory import StoredModel, read_model_directory
from partnet.serialization.exported_file import read_exported_file
from partnet.serialization.metadata import WEIGHTS_FILE

if TYPE_CHECKING:
    from partnet.torch_backend.backend import TorchBackend

logger = logging.getLogger(__name__)

# Building a graph copies its float32 weights several times, so a larger model runs its float32 fallback in torch.
MAX_FALLBACK_GRAPH_BYTES = 250 * 10**6


def load(path: PathArgument, *, device: str | None = None, precision: Precision = "auto") -> Model:
    """Open a model directory or an exported `.onnx` file. This needs no network."""
    if precision not in (choices := get_args(Precision.__value__)):
        raise PartnetError(f"precision is {precision!r}. Give one of: {', '.join(choices)}.")
    path = Path(path).expanduser()
    if _is_exported_file(path):
        return _load_exported_file(path, device, precision)
    stored = read_model_directory(path)
    is_cpu = device == "cpu" or (device in (None, "auto") and (precision == "int8" or not _has_gpu_driver()))
    if (
        is_cpu
        and precision in ("auto", "int8")
        and has_onnx_runtime()
        and (graph := read_cached_graph(stored.metadata))
    ):
        stored.read_file(WEIGHTS_FILE)  # A corrupt directory is reported, whether or not its graph is cached.
        return Model(stored, OnnxBackend(graph, "int8", partial(_load_torch_backend, stored, "cpu", "float32")))
    backend = _load_torch_backend(stored, device, precision)
    if precision == "auto" and backend.device_config.is_cpu and not backend.device_config.int8:
        backend = backend.to_float32()
    return create_model(stored, backend)


def read_stored_model(path: PathArgument) -> StoredModel:
    """Read a model directory or an exported file without creating a backend."""
    path = Path(path).expanduser()
    return read_exported_file(path).stored if _is_exported_file(path) else read_model_directory(path)


def create_model(stored: StoredModel, backend: TorchBackend) -> Model:
    """Return the model of a trained or loaded network. In int8, its graph is traced and cached."""
    weight_bytes = sum(weight.nbytes for weight in backend.modules.parameters())
    has_large_fallback = backend.architecture.steady and weight_bytes > MAX_FALLBACK_GRAPH_BYTES
    if backend.precision != "int8" or backend.uses_selective_search or has_large_fallback:
        return Model(stored, backend)
    from partnet.tracing.graph import TracingError

    try:
        if (graph := read_cached_graph(stored.metadata)) is None:
            write_cached_graph(stored.metadata, graph := backend.trace_network(stored.metadata).SerializeToString())
    except TracingError as error:
        logger.warning(f"The model runs in float32, which is slower, because ONNX cannot express it: {error}.")
        return Model(stored, backend.to_float32())
    return Model(stored, OnnxBackend(graph, "int8", partial(_load_torch_backend, stored, "cpu", "float32")))


def _is_exported_file(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def _load_exported_file(path: Path, device: str | None, precision: Precision) -> Model:
    if device not in (None, "auto", "cpu"):
        raise PartnetError(
            f"{path}: an exported file runs on the CPU. For device '{device}', load the model directory."
        )
    exported = read_exported_file(path)
    if precision not in ("auto", exported.precision):
        raise PartnetError(
            f"{path}: this file was exported in {exported.precision}. For {precision}, load the model directory."
        )
    backend: Backend = OnnxBackend(exported.content, exported.precision)
    return Model(exported.stored, backend)


def _load_torch_backend(stored: StoredModel, device: str | None, precision: Precision) -> TorchBackend:
    try:
        from partnet.torch_backend.checkpoint import load_torch_backend
    except ModuleNotFoundError as error:
        raise PartnetError(
            f"{stored.path}: a model directory needs the full installation ({error}). Use a file from "
            "'partnet export', or run this in the directory that you installed partnet from: pip install ."
        ) from error
    return load_torch_backend(stored, device, precision)


def _has_gpu_driver() -> bool:
    """Whether torch might find a GPU. Asking torch itself takes seconds."""
    if sys.platform == "darwin" or Path("/dev/kfd").exists():  # Metal, or AMD's ROCm.
        return True
    with suppress(OSError):
        return bool(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"))
    return False
