"""Options of the subcommands that run a model and write its results."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from partnet.errors import PartnetError
from partnet.files import check_reachable

if TYPE_CHECKING:
    from partnet.inference import decisions

Images = Annotated[
    list[Path],
    Argument(metavar="PHOTOS...", help="Images, directories, manifests, or MegaDetector or SpeciesNet output."),
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Also replace output files that were edited, or that partnet did not write.")
]
MinConfidence = Annotated[
    str | None,
    Option(metavar="X|auto", help="Set needs_review below this confidence, from 0 to 1. auto aims at 95% precision."),
]
Classes = Annotated[Path | None, Option(metavar="FILE", help="Predict only the classes in this list.")]
Taxonomy = Annotated[
    Path | None, Option(metavar="FILE", help="A CSV of each class and its ever coarser ranks. By default, the model's.")
]


def parse_min_confidence(text: str | None) -> decisions.MinConfidence:
    if text is None:
        return None
    if text.strip().casefold() == "auto":
        return "auto"
    try:
        number = float(text.strip().removesuffix("%").replace(",", "."))
    except ValueError as error:
        raise PartnetError(f"--min-confidence is '{text}'. Give a number from 0 to 1, or 'auto'.") from error
    return number / 100 if "%" in text else number


def check_images_exist(paths: list[Path]) -> None:
    """Reject a mistyped directory or manifest. A missing image instead gets an error row."""
    from partnet.data.formats import IMAGE_SUFFIXES

    for path in paths:
        if path.suffix.lower() not in IMAGE_SUFFIXES and not path.exists():
            check_reachable(path)
            raise PartnetError(f"{path}: there is no such directory or file.")
