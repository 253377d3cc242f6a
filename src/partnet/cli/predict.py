import logging
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from partnet.cli import options, prediction_options
from partnet.errors import format_list

logger = logging.getLogger(__name__)


def predict(
    model: options.ModelPath,
    images: prediction_options.Images,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="OUT.csv|.jsonl|.json",
            help=".json is MegaDetector's format. By default, CSV on standard output.",
        ),
    ] = None,
    overwrite: prediction_options.Overwrite = False,
    min_confidence: prediction_options.MinConfidence = None,
    classes: prediction_options.Classes = None,
    taxonomy: prediction_options.Taxonomy = None,
    per: Annotated[
        str | None, Option(metavar="COLUMN", help="Write one prediction for each value of this manifest column.")
    ] = None,
    draw: Annotated[Path | None, Option(metavar="DIR", help="Write each image with its part boxes.")] = None,
    heatmap: Annotated[bool, Option("--heatmap", help="With --draw, overlay the evidence for the label.")] = False,
    explain: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write a page for each image that compares its label with the runner-up."),
    ] = None,
    examples: options.ExampleData = None,
    sort: Annotated[
        Path | None, Option(metavar="DIR", help="Copy the images into a directory per class, doubtful ones apart.")
    ] = None,
    link: Annotated[bool, Option("--link", help="With --sort, create symbolic links instead of copies.")] = False,
    counts: Annotated[
        Path | None, Option(metavar="OUT.csv", help="Count the images and independent events of each class.")
    ] = None,
    by: Annotated[
        list[str] | None,
        Option(metavar="COLUMN,...", help="With --counts, group by directory, date, month, year, hour or a column."),
    ] = None,
    event_gap: Annotated[
        float | None,
        Option(
            metavar="MINUTES", min=0, max=1e6, help="With --counts, the longest pause within an event. Default: 30."
        ),
    ] = None,
    xmp: Annotated[bool, Option("--xmp", help="Write each class as a keyword in an XMP sidecar.")] = False,
    path_column: options.PathColumn = "path",
    label_column: options.LabelColumn = "label",
    root: options.Root = None,
    boxes: options.Boxes = None,
    device: options.Device = None,
    float32: options.Float32 = False,
) -> None:
    """Classify images, and show the parts behind each prediction."""
    import partnet
    from partnet.cli.prediction_run import Destinations, run_prediction
    from partnet.inference.decisions import build_decision_rule

    def expand_user(path: Path | None) -> Path | None:
        return path and path.expanduser()

    images = [path.expanduser() for path in images]
    destinations = Destinations(
        output=expand_user(output),
        per=per,
        draw=expand_user(draw),
        heatmap=heatmap,
        explain=expand_user(explain),
        examples=examples,
        sort=expand_user(sort),
        link=link,
        counts=expand_user(counts),
        by=",".join(by or []),
        event_gap=event_gap,
        xmp=xmp,
        overwrite=overwrite,
    )
    destinations.check(images, other_inputs=[model, boxes, classes, taxonomy])
    threshold = prediction_options.parse_min_confidence(min_confidence)
    loaded_model = partnet.load(model, device=device, precision="float32" if float32 else "auto")
    prediction_options.check_images_exist(images)
    rule = build_decision_rule(
        loaded_model.categories,
        loaded_model.held_out,
        min_confidence=threshold,
        classes=classes,
        taxonomy=taxonomy or loaded_model.taxonomy,
        needs_threshold=bool(sort or counts or xmp),
    )
    reading = partnet.Reading(path_column, label_column, root, boxes)
    sample_count, errors = run_prediction(loaded_model, images, reading, rule, destinations)
    if errors:
        logger.error(f"Error: {len(errors):,} of {sample_count:,} images got no prediction.\n{format_list(errors)}")
        raise Exit(1)
