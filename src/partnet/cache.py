"""The cache directory: its location, its keys and its disk usage."""

import hashlib
import json
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path
from rich.filesize import decimal

from partnet.errors import PartnetError
from partnet.files import make_write_error

logger = logging.getLogger(__name__)

# Increment this whenever a stage computes or stores something different for the same settings.
CACHE_VERSION = 5
MIN_FREE_BYTES = 200 * 10**6
MIN_LOGGED_BYTES = 20 * 10**6


def get_cache_directory() -> Path:
    """Return a subdirectory of the configured location, so that clearing the cache cannot delete other files."""
    return Path(os.environ.get("PARTNET_CACHE") or user_cache_path("partnet")).expanduser() / "partnet-store"


def compute_cache_key(*dependencies: object) -> str:
    """Hash the JSON-serializable values that a cached result depends on."""
    return hashlib.sha256(json.dumps([CACHE_VERSION, *dependencies], sort_keys=True).encode()).hexdigest()[:24]


def check_free_space(required_bytes: int) -> None:
    """Log that the cache will grow by `required_bytes`, or raise if its disk cannot hold them."""
    directory = get_cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise make_write_error(directory, error) from error
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes + MIN_FREE_BYTES > free_bytes:
        raise PartnetError(
            f"{directory}: this run needs {decimal(required_bytes + MIN_FREE_BYTES)} for its cache, and the disk has "
            f"{decimal(free_bytes)} free. Run 'partnet cache --clear', or set PARTNET_CACHE to a directory on a "
            "larger disk."
        )
    if required_bytes >= MIN_LOGGED_BYTES:
        logger.info(f"The cache in {directory} will grow by about {decimal(required_bytes)}.")


def get_cache_size() -> int:
    """Return the total size of the cached files, in bytes."""
    total_bytes = 0
    for directory, _, names in get_cache_directory().walk():
        for name in names:
            with suppress(FileNotFoundError):  # A concurrent run renamed its temporary file.
                total_bytes += (directory / name).stat().st_size
    return total_bytes


def clear_cache() -> None:
    if get_cache_directory().exists():
        shutil.rmtree(get_cache_directory())
