import logging
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option, launch

from partnet.cli import options, prediction_options
from partnet.cli.serve import Port, check_serve_extra
from partnet.errors import PartnetError

logger = logging.getLogger(__name__)


def review(
    images: prediction_options.Images,
    output: Annotated[
        Path, Option("--output", "-o", metavar="LABELS.csv", help="The labels file. An existing one is continued.")
    ],
    model: Annotated[Path | None, Option("--model", metavar="MODEL", help="Review this model's predictions.")] = None,
    port: Port = 8001,
    browser: Annotated[bool, Option(help="Open the page in the default browser, if run from a terminal.")] = True,
    backbone: Annotated[
        str | None, Option(metavar="NAME", help="Without a model: the backbone, by default the default recipe's.")
    ] = None,
    examples: options.ExampleData = None,
    path_column: options.PathColumn = "path",
    label_column: options.LabelColumn = "label",
    root: options.Root = None,
    boxes: options.Boxes = None,
    device: options.Device = None,
    float32: options.Float32 = False,
) -> None:
    """Label images, or correct a model's predictions, in a local page."""
    if model and backbone:
        raise PartnetError("--backbone has no effect with --model, whose own features are used. Remove one.")
    if examples and not model:
        raise PartnetError("--examples needs --model, which finds the parts.")
    check_serve_extra()
    import partnet
    from partnet.config.loading import load_recipe
    from partnet.data.sources import read_inputs
    from partnet.serve.review import features
    from partnet.serve.review.app import create_review_app
    from partnet.serve.review.inputs import collect_items
    from partnet.serve.review.labels_file import LabelsFile
    from partnet.serve.review.session import ReviewSession
    from partnet.serve.server import create_listener, get_url, run_server

    reading, labels_file = partnet.Reading(path_column, label_column, root, boxes), LabelsFile(output.expanduser())
    with create_listener("127.0.0.1", port) as listener:  # Bound first, so that a port in use fails before the work.
        if model:
            loaded_model = partnet.load(model, device=device, precision="float32" if float32 else "auto")
            explainer = partnet.Explainer(
                loaded_model, examples, reading=partnet.Reading(path_column, label_column, root)
            )
            items = collect_items(read_inputs(images, reading), reading, loaded_model.categories)
            items, rows = features.load_rows(items, features.create_model_extractor(loaded_model))
            session = ReviewSession(labels_file, items, *features.split_model_rows(loaded_model, rows))
        else:
            backbone = backbone or load_recipe("default").network.backbone
            extractor = features.create_backbone_extractor(backbone, device, "float32" if float32 else "auto")
            items, rows = features.load_rows(collect_items(read_inputs(images, reading), reading, ()), extractor)
            session, explainer = ReviewSession(labels_file, items, rows, None), None
        del rows  # The session keeps a normalized copy.
        if browser and sys.stderr.isatty():
            launch(get_url(listener))
        with suppress(KeyboardInterrupt):
            run_server(create_review_app(session, explainer), listener)
    labelled_count = session.close()
    logger.info(f"{labelled_count:,} of {len(items):,} images are labelled in {output}, which 'partnet train' reads.")
