import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from partnet.cli import options, prediction_options
from partnet.errors import PartnetError

logger = logging.getLogger(__name__)


def evaluate(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="A model directory, an exported .onnx file, or any method's .jsonl file.")
    ],
    data: options.Data,
    as_json: options.Json = False,
    report: Annotated[Path | None, Option(metavar="OUT.html", help="Write a report that opens offline.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT.csv|.jsonl", help="Save the prediction for each image.")
    ] = None,
    overwrite: prediction_options.Overwrite = False,
    target_precision: Annotated[
        float,
        Option(min=1, max=100, metavar="PERCENT", help="Find the confidence threshold that gives this precision."),
    ] = 95,
    min_confidence: prediction_options.MinConfidence = None,
    classes: prediction_options.Classes = None,
    taxonomy: prediction_options.Taxonomy = None,
    group: options.Group = None,
    path_column: options.PathColumn = "path",
    label_column: options.LabelColumn = "label",
    split_column: options.SplitColumn = None,
    root: options.Root = None,
    boxes: options.Boxes = None,
    device: options.Device = None,
    float32: options.Float32 = False,
) -> None:
    """Score a model on labelled images: the test split, if there is one."""
    import json

    import partnet
    from partnet.evaluation.summary import summarize_evaluation
    from partnet.inference.writers import TABLE_SUFFIXES, write_records
    from partnet.output_files import check_output
    from partnet.progress import print_text

    inputs = [model, data, boxes, classes, taxonomy]
    output = output and check_output(output, overwrite=overwrite, suffixes=TABLE_SUFFIXES, inputs=inputs)
    report = report and check_output(report, overwrite=overwrite, suffixes=(".html", ".htm"), inputs=inputs)
    threshold = prediction_options.parse_min_confidence(min_confidence)
    reading = partnet.Reading(path_column, label_column, root, boxes, split_column)
    if model.suffix.lower() == ".jsonl":
        if output or report or min_confidence or classes:
            raise PartnetError(
                "--output, --report, --min-confidence and --classes need a model, not saved predictions."
            )
        evaluation = partnet.evaluate_answers(model, data, reading=reading, group=group, taxonomy=taxonomy)
    else:
        evaluation = partnet.load(model, device=device, precision="float32" if float32 else "auto").evaluate(
            data,
            reading=reading,
            group=group,
            target_precision=target_precision,
            min_confidence=threshold,
            classes=classes,
            taxonomy=taxonomy,
        )
    print_text(json.dumps(evaluation.as_json()) if as_json else summarize_evaluation(evaluation))
    if output:
        write_records(output, evaluation.records, overwrite=overwrite)
        logger.info(f"Saved {output}.")
    if report:
        partnet.write_report(evaluation, report, overwrite=overwrite)
        logger.info(f"Saved {report}.")
