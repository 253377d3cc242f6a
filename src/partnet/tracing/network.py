"""The whole prediction as one ONNX model: from the pixels of one image, of any size, to the network's output."""

from collections.abc import Callable

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from partnet.inference.backend import NetworkOutput
from partnet.inference.onnx_session import CLASS_MASK_NAME, INPUT_NAME, NETWORK_OUTPUT_PREFIX
from partnet.models.box_ops import ImageBatch
from partnet.models.encoder import NetworkInput
from partnet.tracing.graph import Graph
from partnet.tracing.tracer import Tracer
from partnet.tracing.values import bind_tensor, to_value

PILLOW_BICUBIC = {"mode": "cubic", "cubic_coeff_a": -0.5, "antialias": 1, "exclude_outside": 1}


def trace_network(
    network: Callable[[NetworkInput], NetworkOutput[Tensor]], canvas_size: int, class_count: int, part_count: int
) -> onnx.ModelProto:
    """The outputs are the three that docs/export.md describes, followed by the fields of `NetworkOutput`."""
    tracer = Tracer()
    graph = tracer.graph
    with torch.inference_mode(False):
        pixels = torch.zeros(1, 3, canvas_size, canvas_size, dtype=torch.uint8)
        image_sizes, original_size = torch.full((1, 2), float(canvas_size)), torch.ones(2)
        class_mask = torch.ones(1, class_count, dtype=torch.bool)
    original = graph.add_input(INPUT_NAME, np.dtype(np.uint8), ["height", "width", 3])
    image = _add_resizing(graph, original, canvas_size)
    pads = graph.add(
        "Concat", [0, 0, 0], graph.add("Sub", [canvas_size, canvas_size, 3], graph.add("Shape", image)), axis=0
    )
    tracer.bind_pixels(pixels, graph.add("Pad", image, pads), image)
    bind_tensor(image_sizes, graph.add("Unsqueeze", _add_size(graph, image), [0]))
    bind_tensor(original_size, _add_size(graph, original))
    bind_tensor(class_mask, graph.add_input(CLASS_MASK_NAME, np.dtype(bool), class_mask.shape))

    with tracer.record():
        output = network(NetworkInput(ImageBatch(pixels, image_sizes), class_mask=class_mask))
        boxes = torch.zeros(0, 4) if output.part_boxes is None else output.part_boxes[0, :part_count]
        results = {
            "probabilities": output.probabilities[0],
            "boxes": boxes * (original_size / image_sizes[0]).tile(2),
            "unfamiliar": torch.tensor(False) if output.ood_scores is None else output.ood_scores[0] > 1,
        }
    fields = {NETWORK_OUTPUT_PREFIX + name: value for name, value in output._asdict().items() if value is not None}
    model = graph.build_model({name: to_value(graph, tensor) for name, tensor in (results | fields).items()})
    for value_info, tensor in zip(model.graph.output, results.values(), strict=False):
        element_type = TensorProto.BOOL if tensor.dtype == torch.bool else TensorProto.FLOAT
        value_info.type.CopyFrom(helper.make_tensor_type_proto(element_type, tensor.shape))
    if graph.is_used(CLASS_MASK_NAME):
        model.graph.initializer.append(numpy_helper.from_array(class_mask.numpy(), CLASS_MASK_NAME))
    else:
        del model.graph.input[1]
    return model


def _add_size(graph: Graph, image: str) -> str:
    """The float32 width and height of an (H, W, 3) image."""
    return graph.add_cast(graph.add("Gather", graph.add("Shape", image), [1, 0]), np.float32)


def _add_resizing(graph: Graph, image: str, canvas_size: int) -> str:
    """Shrink an image that exceeds the canvas as Pillow does: horizontally, then vertically, rounding after each."""
    size = graph.add_cast(graph.add("Shape", image, end=2), np.float64)
    scale = graph.add("Div", np.float64(canvas_size), graph.add("ReduceMax", size))
    with graph.open_branch() as resized:
        target = graph.add_cast(
            graph.add("Max", graph.add("Round", graph.add("Mul", size, scale)), np.float64(1)), np.int64
        )
        first_target = graph.add("Where", np.array([True, False]), graph.add("Shape", image, end=2), target)
        pixels = graph.add("Unsqueeze", graph.add_cast(graph.add("Transpose", image, perm=[2, 0, 1]), np.float32), [0])
        for sizes in (first_target, target):
            pixels = graph.add(
                "Resize", pixels, None, None, graph.add("Concat", [1, 3], sizes, axis=0), **PILLOW_BICUBIC
            )
            pixels = graph.add("Clip", graph.add("Round", pixels), np.float32(0), np.float32(255))
        pixels = graph.add_cast(graph.add("Squeeze", pixels, [0]), np.uint8)
        resized.outputs = [graph.add("Transpose", pixels, perm=[1, 2, 0])]
    with graph.open_branch() as unchanged:
        unchanged.outputs = [image]
    return graph.add("If", graph.add("Less", scale, np.float64(1)), then_branch=resized, else_branch=unchanged)
