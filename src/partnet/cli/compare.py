from pathlib import Path
from typing import Annotated

from typer import Argument

from partnet.cli import options


def compare(
    model_a: Annotated[Path, Argument(metavar="MODEL_A", help="A model directory or an exported .onnx file.")],
    model_b: Annotated[Path, Argument(metavar="MODEL_B", help="Another.")],
    data: options.Data,
    as_json: options.Json = False,
    group: options.Group = None,
    path_column: options.PathColumn = "path",
    label_column: options.LabelColumn = "label",
    split_column: options.SplitColumn = None,
    root: options.Root = None,
    boxes: options.Boxes = None,
    device: options.Device = None,
    float32: options.Float32 = False,
) -> None:
    """Score two models on the same images: the paired difference, and the settings that differ."""
    import json

    import partnet
    from partnet.comparison import compare_models, summarize_comparison
    from partnet.progress import print_text

    first, second = (
        partnet.load(path, device=device, precision="float32" if float32 else "auto") for path in (model_a, model_b)
    )
    reading = partnet.Reading(path_column, label_column, root, boxes, split_column)
    comparison = compare_models(first, second, data, reading=reading, group=group)
    print_text(json.dumps(comparison.as_json()) if as_json else summarize_comparison(comparison))
