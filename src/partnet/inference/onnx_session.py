"""Creating ONNX Runtime sessions, and the names in a traced network's graph."""

import os
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from partnet.errors import PartnetError

INPUT_NAME = "photo"
CLASS_MASK_NAME = "class_mask"  # An optional input, present if the network reads `NetworkInput.class_mask`.
NETWORK_OUTPUT_PREFIX = "network."  # Followed by a field of `NetworkOutput`.
CONVOLUTIONAL_MARKER = "Convolutional network"  # The `doc_string` of such a model, which lies in its first bytes.
TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"
# Its kernel takes six times as long as the two operators that it replaces.
DISABLED_OPTIMIZERS = ["SkipLayerNormFusion"]
MAX_WORKERS = 32  # More would contend for the GIL.


def has_onnx_runtime() -> bool:
    return find_spec("onnxruntime") is not None


def import_onnx_runtime() -> ModuleType:
    """Import it with telemetry off. It is on by default, and only this variable stops all of it."""
    if not has_onnx_runtime():
        raise PartnetError(
            "This needs ONNX Runtime, which is not installed and may have no build for this version of Python. "
            "Run: pip install onnx onnxruntime"
        )
    os.environ.setdefault(TELEMETRY_VARIABLE, "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime  # type: ignore[no-any-return]


def count_session_workers() -> int:
    """One for each CPU that the process may use, or `OMP_NUM_THREADS`, which limits the torch backend too."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(os.process_cpu_count() or 1, MAX_WORKERS, (int(limit) if limit.isdecimal() else 0) or MAX_WORKERS)


def create_session(model: bytes) -> Any:
    """Create a single-threaded CPU session. One concurrent call for each core is faster than splitting each call."""
    runtime = import_onnx_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if CONVOLUTIONAL_MARKER.encode() not in model[:100]:
        # The optimizers choose faster layouts for convolutions. A traced transformer gains nothing from them, and
        # they almost double the time to load it.
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(model, options, ["CPUExecutionProvider"], disabled_optimizers=DISABLED_OPTIMIZERS)
