"""The exceptions that report invalid input or an unusable environment, each as one message."""

import importlib
from collections.abc import Sequence
from types import ModuleType

MAX_LISTED_ITEMS = 10


class PartnetError(Exception):
    """Invalid input or an unusable environment. The message names the cause and the remedy."""


class PhotoError(PartnetError):
    """One image cannot be read. Other images are not affected."""


def format_list(items: Sequence[str], separator: str = "\n") -> str:
    """Join the first `MAX_LISTED_ITEMS` items, followed by the count of the omitted ones."""
    omitted_count = len(items) - MAX_LISTED_ITEMS
    return separator.join([*items[:MAX_LISTED_ITEMS], *([f"and {omitted_count:,} more"] if omitted_count > 0 else [])])


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that only the optional dependency group `extra` installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise make_missing_extra_error(extra, error) from error


def make_missing_extra_error(extra: str, error: ImportError) -> PartnetError:
    return PartnetError(
        f"This needs the '{extra}' extra ({error}). "
        f'In the directory that you installed partnet from, run: pip install ".[{extra}]"'
    )
