"""Dynamic batching: concurrent requests share calls to one model."""

import asyncio
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from partnet.data.samples import Sample
from partnet.inference.model import Model
from partnet.inference.prediction import Failure, Prediction


class QueuedRequest(NamedTuple):
    sample: Sample
    result: Future[Prediction | Failure]


class Batcher:
    """A batch holds the requests that arrived while the workers were busy, so an idle server never delays one."""

    def __init__(self, model: Model) -> None:
        self._model, self._rule = model, model.build_decision_rule()
        self._batch_size, self._worker_count = model.backend.batch_size, model.backend.worker_count
        self._worker_pool = model.backend.create_worker_pool()
        # Outside the pool, torch splits one call across all cores. An int8 call always uses one.
        can_use_all_cores = model.backend.is_cpu and self._worker_count > 1 and model.precision != "int8"
        self._single_request_pool = ThreadPoolExecutor(1) if can_use_all_cores else self._worker_pool
        self._queue, self._queue_lock = list[QueuedRequest](), threading.Lock()
        self._pending_count = 0

    @property
    def capacity(self) -> int:
        """The number of requests that can run at once."""
        return self._batch_size * self._worker_count

    async def predict(self, sample: Sample) -> Prediction | Failure:
        """Decode and predict `sample`. An unreadable image gives a `Failure`."""
        request = QueuedRequest(sample, Future())
        request.result.set_running_or_notify_cancel()  # A worker will set the result, even if the client has left.
        with self._queue_lock:
            self._queue.append(request)
        # One task for each request, so that a worker starts its next batch without waiting for the event loop.
        (self._worker_pool if self._pending_count else self._single_request_pool).submit(self._run_next_batch)
        self._pending_count += 1
        try:
            return await asyncio.wrap_future(request.result)
        finally:
            self._pending_count -= 1

    def _run_next_batch(self) -> None:
        with self._queue_lock:
            requests, self._queue = self._queue[: self._batch_size], self._queue[self._batch_size :]
        if not requests:
            return  # An earlier task's batch included this task's request.
        try:
            results = self._predict_batch([request.sample for request in requests])
        except Exception as error:  # Each request reports it, and the next batch still runs.
            for request in requests:
                request.result.set_exception(error)
        else:
            for request, result in zip(requests, results, strict=True):
                request.result.set_result(result)

    def _predict_batch(self, samples: list[Sample]) -> list[Prediction | Failure]:
        results = self._model.load_images(samples)
        readable_samples = [s for s, result in zip(samples, results, strict=True) if not isinstance(result, Failure)]
        images = [result for result in results if not isinstance(result, Failure)]
        predictions = iter(self._model.predict_resized(readable_samples, images, self._rule) if images else ())
        return [result if isinstance(result, Failure) else next(predictions) for result in results]
