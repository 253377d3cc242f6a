from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from partnet.cli import options


def reproduce(
    table: Annotated[str, Argument(metavar="TABLE", help="II to XI, or 6 or 7 for the figures.")],
    data: Annotated[list[Path], Argument(metavar="DATA...", help="Data sets that have a test split.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The directory for the results.")],
    recipe: Annotated[
        str | None, Option(metavar="NAME|FILE", help="Use this recipe instead of the paper's, such as paper-short.")
    ] = None,
    settings: options.Settings = None,
    seeds: Annotated[int, Option(min=1, help="The number of seeds for each arm.")] = 1,
    estimate: Annotated[bool, Option("--estimate", help="Only print the projected duration on this device.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace result files that were edited.")] = False,
    device: options.Device = None,
) -> None:
    """Run one of the paper's studies."""
    import partnet
    from partnet.config.loading import parse_settings
    from partnet.progress import print_text

    markdown = partnet.reproduce(
        table,
        data,
        output,
        recipe=recipe,
        settings=parse_settings(settings or []),
        seeds=seeds,
        estimate=estimate,
        overwrite=overwrite,
        device=device,
    )
    print_text(markdown)
