"""`export_onnx`: traces the network, verifies the result and writes it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from partnet.data.sources import PathArgument
from partnet.errors import PartnetError
from partnet.export.verification import LabelAgreement, check_float32_export, measure_label_agreement
from partnet.inference.model import Model
from partnet.inference.onnx_session import import_onnx_runtime
from partnet.output_files import check_output, write_output
from partnet.serialization.exported_file import create_properties
from partnet.serialization.metadata import WEIGHTS_FILE

if TYPE_CHECKING:
    from partnet.torch_backend.backend import TorchBackend

DECLARED_OUTPUT_COUNT = 3
MIN_LABEL_AGREEMENT = 0.5  # Only a broken graph falls below this: a synthetic image often lies between two classes.


def export_onnx(
    model: Model, path: PathArgument, *, overwrite: bool = False, check_images: Sequence[PathArgument] = ()
) -> LabelAgreement:
    """Write one file that needs only ONNX Runtime: in int8 if the model predicts in int8, and otherwise in float32.

    Args:
        check_images: image files or directories on which to compare the file with the model, in place of synthetic
            images.

    Returns:
        How often the file and the model gave the same label.
    """
    path = check_output(path, overwrite=overwrite, suffixes=[".onnx"])
    if WEIGHTS_FILE not in model.stored.files:
        raise PartnetError(f"{model.path}: this is already an exported file. Export its model directory instead.")
    import_onnx_runtime()
    from partnet.torch_backend.checkpoint import load_torch_backend

    backend = load_torch_backend(model.stored, "cpu", "int8" if model.precision == "int8" else "float32")
    backend.check_is_self_contained()
    # Only the float32 graph can be held to the model's boxes and probabilities. The int8 graph differs in its layers.
    reference = Model(model.stored, backend.to_float32())
    content = _serialize(reference, backend.to_float32(), path)
    check_float32_export(reference, content)
    if backend.precision == "int8":
        content, reference = _serialize(model, backend, path), model
    agreement = measure_label_agreement(reference, content, check_images)
    if agreement.match_count < MIN_LABEL_AGREEMENT * agreement.image_count:
        raise PartnetError(f"{path} was not saved. {agreement} Export with --float32.")
    with write_output(path, overwrite=overwrite) as temporary_path:
        temporary_path.write_bytes(content)
    return agreement


def _serialize(model: Model, backend: TorchBackend, path: Path) -> bytes:
    """The file declares one input and three outputs. `partnet.load` declares the others when it opens the file."""
    from onnx import ModelProto
    from onnx.helper import set_model_props

    from partnet.tracing.graph import TracingError

    try:
        proto = backend.trace_network(model.metadata)
    except TracingError as error:
        raise PartnetError(f"{path}: this model cannot be exported: {error}.") from error
    extension, inputs, outputs = ModelProto(), proto.graph.input, proto.graph.output
    extension.graph.input.extend(inputs[1:])
    extension.graph.output.extend(outputs[DECLARED_OUTPUT_COUNT:])
    del inputs[1:], outputs[DECLARED_OUTPUT_COUNT:]
    graph = proto.graph.SerializeToString()
    properties = create_properties(model.stored, backend.precision, graph, extension.SerializeToString())
    set_model_props(proto, properties)
    content: bytes = proto.SerializeToString()
    return content
