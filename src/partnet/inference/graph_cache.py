"""The cached int8 graph of each model directory, with which a later load needs no tracing and no torch."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from partnet.cache import compute_cache_key, get_cache_directory
from partnet.errors import PartnetError
from partnet.files import atomic_write, remove_stale_temporaries
from partnet.serialization.metadata import ModelMetadata, compute_checksum

MAX_CACHED_GRAPHS = 16
GRAPH_SOURCE_PACKAGES = ("models", "torch_backend", "tracing")


def read_cached_graph(metadata: ModelMetadata) -> bytes | None:
    """Return None if the graph is missing, unreadable or corrupt."""
    with suppress(OSError):
        for path in _get_directory().glob(f"{_compute_key(metadata)}.*.onnx"):
            if compute_checksum(content := path.read_bytes()) in path.name:
                return content
    return None


def write_cached_graph(metadata: ModelMetadata, content: bytes) -> None:
    """Store the graph and evict the oldest ones. A read-only or full cache only makes the next load slower."""
    directory = _get_directory()
    with suppress(OSError, PartnetError):
        remove_stale_temporaries(directory)
        with atomic_write(directory / f"{_compute_key(metadata)}.{compute_checksum(content)}.onnx") as temporary_path:
            temporary_path.write_bytes(content)
        for path in sorted(directory.glob("*.onnx"), key=lambda path: path.stat().st_mtime)[:-MAX_CACHED_GRAPHS]:
            path.unlink()


def _get_directory() -> Path:
    return get_cache_directory() / "graphs"


def _compute_key(metadata: ModelMetadata) -> str:
    return compute_cache_key("graph", metadata.compute_content_hash(), _hash_source_code())


@cache
def _hash_source_code() -> str:
    """A graph depends on the code that traced it, which an editable install changes without a new version."""
    root = Path(__file__).parents[1]
    paths = sorted(path for package in GRAPH_SOURCE_PACKAGES for path in (root / package).rglob("*.py"))
    return compute_checksum(b"".join(path.read_bytes() for path in paths))
