from typing import Annotated

from typer import Option


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete the cache. No saved model depends on it.")] = False,
) -> None:
    """Show the cache's location and size, or clear it."""
    from rich.filesize import decimal

    from partnet.cache import clear_cache, get_cache_directory, get_cache_size

    size = decimal(get_cache_size())
    if clear:
        clear_cache()
    print(f"{get_cache_directory()}: {'cleared ' * clear}{size}")
