"""Cache entries: named tensors in one checksummed file, written atomically so that concurrent runs can share them."""

import hashlib
import zlib
from collections.abc import Callable, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from partnet.cache import check_free_space, get_cache_directory
from partnet.data.resizing import prefetch_map
from partnet.errors import PartnetError
from partnet.files import atomic_write
from partnet.inference.workers import Workers, map_in_workers
from partnet.progress import track_progress
from partnet.training import distributed

type Tensors = dict[str, Tensor]

CHECKSUM_BYTES = 4
PREFETCH_BATCHES = 4


def serialize_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})


def hash_weights(module: nn.Module) -> str:
    return hashlib.sha256(serialize_tensors(module.state_dict())).hexdigest()


def write_entry(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write the tensors in the safetensors format, followed by their CRC-32."""
    content = serialize_tensors(tensors)
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines([content, _compute_checksum(content)])


def read_entry(path: Path) -> Tensors | None:
    """Return the entry, or None if it is missing, unreadable or corrupt, so that the caller computes it again."""
    try:
        with path.open("rb") as file:
            content, checksum = file.read(max(0, path.stat().st_size - CHECKSUM_BYTES)), file.read()
        return safetensors.torch.load(content) if checksum == _compute_checksum(content) else None
    except OSError, SafetensorError:
        return None


def get_stage_path(key: str) -> Path:
    return get_cache_directory() / "stages" / key


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(CHECKSUM_BYTES)


class FeatureCache:
    """One stage's result for each image of a list, keyed by the image's digest.

    Args:
        key: the hash of everything but the image that the result depends on.
        prepare: loads the input for a batch of image indices. It runs ahead of `compute`, in a thread.
        compute: from the result of `prepare`, tensors with one row for each image.
    """

    def __init__(
        self,
        key: str,
        digests: Sequence[str],
        prepare: Callable[[Sequence[int]], Any],
        compute: Callable[[Any], Tensors],
    ) -> None:
        self.key, self.digests, self.prepare, self.compute = key, digests, prepare, compute
        self.directory = get_cache_directory() / "images" / key

    def populate(
        self, task: str, batch_size: int, workers: Workers | None = None, indices: Sequence[int] | None = None
    ) -> None:
        """Compute the missing entries of `indices`, or of all images. Distributed processes each take a shard."""
        indices = range(len(self.digests)) if indices is None else indices
        world_size = distributed.get_world_size()
        self._compute_missing(task, batch_size, workers, indices[distributed.get_rank() :: world_size])
        if world_size > 1:
            distributed.all_gather_object(None)  # A barrier
            # A machine that does not share the cache still lacks the other shards.
            self._compute_missing(task, batch_size, workers, indices)

    def load(self, indices: Sequence[int]) -> Tensors:
        """Return the stacked entries, in float32. A missing or corrupt entry is computed again."""
        rows = [read_entry(self._get_path(index)) or self._recompute(index) for index in indices]
        stacked = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
        return {name: value.float() if value.is_floating_point() else value for name, value in stacked.items()}

    def _get_path(self, index: int) -> Path:
        return self.directory / self.digests[index][:2] / self.digests[index]

    def _compute_missing(self, task: str, batch_size: int, workers: Workers | None, indices: Sequence[int]) -> None:
        missing = list({self.digests[index]: index for index in indices if not self._get_path(index).exists()}.values())
        batches = list(batched(missing, batch_size))
        with track_progress(task, len(missing)) as advance:
            inputs = prefetch_map(self.prepare, batches, PREFETCH_BATCHES)
            # The thread count affects the last bits of a result, so it must not depend on how many are missing.
            results = (
                map_in_workers(self._compute_finite, inputs, workers, always=True)
                if workers
                else map(self._compute_finite, inputs)
            )
            for batch_indices, result in zip(batches, results, strict=True):
                if batch_indices is batches[0]:
                    check_free_space(sum(value[0].nbytes for value in result.values()) * len(missing))
                self._save(batch_indices, result)
                advance(len(batch_indices))

    def _recompute(self, index: int) -> Tensors:
        result = self._compute_finite(self.prepare([index]))
        self._save([index], result)
        return {name: value[0] for name, value in result.items()}

    def _compute_finite(self, inputs: Any) -> Tensors:
        with torch.no_grad():
            result = {name: value.cpu() for name, value in self.compute(inputs).items()}
        if not all(value.isfinite().all() for value in result.values()):
            raise PartnetError(
                "The backbone's features are not finite. Its weights may be corrupt: download them again, "
                "or choose another backbone."
            )
        return result

    def _save(self, indices: Sequence[int], result: Tensors) -> None:
        for row, index in enumerate(indices):
            write_entry(self._get_path(index), {name: value[row] for name, value in result.items()})
