from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from partnet.cli import options

if TYPE_CHECKING:
    from partnet.inference.model import Model

RECIPE_NAMES = sorted(path.stem for path in Path(__file__).parents[1].glob("config/recipes/*.toml"))


def train(
    data: options.DataSources,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL", help="The model directory to write.")],
    recipe: Annotated[str, Option(metavar="NAME|FILE", help=f"{', '.join(RECIPE_NAMES)} or a TOML file.")] = "default",
    backbone: Annotated[
        str | None, Option(metavar="NAME", help="A timm name, hf-hub:REPOSITORY or local-dir:DIRECTORY.")
    ] = None,
    image_size: Annotated[int | None, Option(metavar="N", help="The backbone's input size, in pixels.")] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Epochs of a gradient-trained recipe.")] = None,
    learning_rate: Annotated[
        float | None, Option(metavar="X", help="The learning rate of a gradient-trained recipe.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Images per optimizer step of a gradient-trained recipe.")
    ] = None,
    settings: options.Settings = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an existing model, or a suspects file that was edited.")
    ] = False,
    group: options.Group = None,
    skip_unreadable: options.SkipUnreadable = False,
    taxonomy: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Each class, then its ever coarser ranks. The model stores it.")
    ] = None,
    suspects: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Rank all images by how likely their label is wrong.")
    ] = None,
    keep_examples: Annotated[
        bool, Option("--keep-examples", help="Store crops of training images in the model, for explanations.")
    ] = False,
    path_column: options.PathColumn = "path",
    label_column: options.LabelColumn = "label",
    split_column: options.SplitColumn = None,
    root: options.Root = None,
    boxes: options.Boxes = None,
    device: options.Device = None,
) -> None:
    """Train a model on labelled images."""
    import os

    import partnet
    from partnet.config.loading import parse_settings

    overrides = parse_settings(settings or [])
    model = partnet.train(
        data[0] if len(data) == 1 else data,
        output,
        recipe=recipe,
        settings=overrides,
        backbone=backbone,
        image_size=image_size,
        epochs=epochs,
        learning_rate=learning_rate,
        batch_size=batch_size,
        overwrite=overwrite,
        reading=partnet.Reading(path_column, label_column, root, boxes, split_column),
        group=group,
        skip_unreadable=skip_unreadable,
        taxonomy=taxonomy,
        suspects=suspects,
        keep_examples=keep_examples,
        device=device,
    )
    if os.environ.get("RANK", "0") == "0":  # Under torchrun, only the first process prints.
        print_trained(model)


def print_trained(model: Model) -> None:
    from partnet.progress import print_text
    from partnet.training.summary import summarize_training

    print_text("\n".join([f"Saved {model.path}.", *summarize_training(model.metadata, model.held_out)]))
