"""Arguments and options that several subcommands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

DATA_HELP = "A directory of class or split directories, a manifest (CSV or Excel) or an official data set."

Data = Annotated[Path, Argument(metavar="DATA", help=DATA_HELP)]
DataSources = Annotated[
    list[Path], Argument(metavar="DATA...", help=f"{DATA_HELP} Of several, a later label for an image wins.")
]
ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A model directory or an exported .onnx file.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1 or mps. By default, the fastest available.")]
Float32 = Annotated[bool, Option("--float32", help="Use float32 even where int8 or bfloat16 is faster.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a recipe key. Repeatable.")]
PathColumn = Annotated[str, Option(metavar="COLUMN", help="The manifest column that holds the image paths.")]
LabelColumn = Annotated[str, Option(metavar="COLUMN", help="The manifest column that holds the labels.")]
SplitColumn = Annotated[
    str | None,
    Option(metavar="COLUMN", help="The manifest column that holds the splits. By default, split or is_valid."),
]
Root = Annotated[
    Path | None, Option(metavar="DIR", help="The base directory of a manifest's paths. By default, its directory.")
]
Boxes = Annotated[
    Path | None, Option(metavar="FILE.json", help="MegaDetector or SpeciesNet output: each animal becomes a sample.")
]
SkipUnreadable = Annotated[
    bool, Option("--skip-unreadable", help="List and skip the images that cannot be decoded, instead of stopping.")
]
Group = Annotated[
    str | None,
    Option(metavar="COLUMN", help="A manifest column, such as a site, whose images are held out together."),
]
ExampleData = Annotated[
    Path | None, Option("--examples", metavar="DATA", help="Labelled images from which to show similar parts.")
]
