"""The `partnet` command."""

import gc
import io
import sys
from typing import Annotated

import typer

from partnet.cli import (
    cache,
    check,
    compare,
    demo,
    embed,
    evaluate,
    export,
    info,
    predict,
    reproduce,
    review,
    serve,
    train,
)
from partnet.errors import PartnetError, make_missing_extra_error

SUBCOMMANDS = (
    demo.demo,
    check.check,
    train.train,
    evaluate.evaluate,
    compare.compare,
    predict.predict,
    review.review,
    serve.serve,
    embed.embed,
    export.export,
    info.info,
    reproduce.reproduce,
    cache.cache,
)

# Importing Rich's help formatter would take longer than the rest of --help.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for subcommand in SUBCOMMANDS:
    app.command()(subcommand)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"partnet {version('partnet')}")
        raise typer.Exit


@app.callback()
def _configure_logging(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Fine-grained image classification that shows the parts behind each prediction."""
    from partnet.progress import log_to_console

    context.with_resource(log_to_console())


def main() -> None:
    # Full garbage collections free nothing while torch and timm are imported, and take a fifth of that time.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # Windows pipes are not UTF-8.
    try:
        app(prog_name="partnet")
    except PartnetError as error:
        _exit_with_error(str(error))
    except ModuleNotFoundError as error:  # An installation without torch serves only exported models.
        _exit_with_error(str(make_missing_extra_error("all", error)))
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")


def _exit_with_error(message: str) -> None:
    from partnet.progress import escape_control_characters

    sys.exit(f"Error: {escape_control_characters(message)}")
