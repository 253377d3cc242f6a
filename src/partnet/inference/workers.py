"""Running batches concurrently, in order."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import Protocol

PREFETCH_BATCHES = 4  # For each worker, so that the others have work while one runs a slow batch.


class Workers(Protocol):
    @property
    def worker_count(self) -> int: ...

    def create_worker_pool(self) -> ThreadPoolExecutor: ...


def map_in_workers[Batch, Result](
    function: Callable[[Batch], Result],
    batches: Iterable[Batch],
    workers: Workers,
    *,
    always: bool = False,
    prefetch_batches: int = PREFETCH_BATCHES,
) -> Iterator[Result]:
    """Map in order. Unless `always`, fewer than two batches for each worker run in the calling thread instead."""
    batches, worker_count = iter(batches), workers.worker_count
    first_batches = list(islice(batches, 1 if always else 2 * worker_count))
    if worker_count > 1 and first_batches and (always or len(first_batches) == 2 * worker_count):
        with workers.create_worker_pool() as pool:
            yield from pool.map(function, chain(first_batches, batches), buffersize=prefetch_batches * worker_count)
    else:
        yield from map(function, chain(first_batches, batches))
