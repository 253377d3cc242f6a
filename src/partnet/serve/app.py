"""The routes of `partnet serve`. They fetch no URL and open no path that a request names."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from partnet.data.samples import Sample
from partnet.inference.prediction import Failure, Prediction
from partnet.inference.writers import format_cell, to_csv_row
from partnet.reports.explanation import Explainer
from partnet.reports.pages import encode_data_url
from partnet.serve.batcher import Batcher
from partnet.serve.responses import create_web_app
from partnet.serve.thumbnails import THUMBNAIL_THREAD_COUNT, create_thumbnail
from partnet.serve.uploads import UploadReceiver, create_busy_error

MIN_QUEUE_SIZE = 64
TRUE_VALUES = ("1", "true", "t", "yes", "y", "on")


def create_app(explainer: Explainer) -> Starlette:
    service = PredictionService(explainer)
    routes = [Route("/predict", service.predict_upload, methods=["POST"]), Route("/health", service.get_health)]
    return create_web_app("predict.html", routes)


class PredictionService:
    def __init__(self, explainer: Explainer) -> None:
        self._explainer, self._model = explainer, explainer.model
        self._model_id = self._model.id
        self._batcher, self._uploads = Batcher(self._model), UploadReceiver()
        self._thumbnail_pool, self._explanation_pool = ThreadPoolExecutor(THUMBNAIL_THREAD_COUNT), ThreadPoolExecutor(1)
        # Room for the running batches and for twice as many waiting.
        self._max_queued_count = max(MIN_QUEUE_SIZE, 3 * self._batcher.capacity)
        self._queued_count = 0

    async def get_health(self, _: Request) -> Response:
        return JSONResponse({"status": "ready", "model": self._model_id, "categories": self._model.categories})

    async def predict_upload(self, request: Request) -> Response:
        explain, thumbnail = (
            request.query_params.get(key, "").lower() in TRUE_VALUES for key in ("explain", "thumbnail")
        )
        async with self._uploads.receive_file(request) as file:
            if self._queued_count >= self._max_queued_count:
                raise create_busy_error()
            self._queued_count += 1
            try:
                async with self._uploads.load_content(file) as content:
                    return JSONResponse(
                        await self._create_record(file.filename or "photo", content, explain, thumbnail)
                    )
            finally:
                self._queued_count -= 1

    async def _create_record(self, name: str, content: bytes, explain: bool, thumbnail: bool) -> dict[str, Any]:
        loop, sample = asyncio.get_running_loop(), Sample(content)
        prediction = await self._batcher.predict(sample)
        if isinstance(prediction, Failure):
            raise HTTPException(415, prediction.error.replace(sample.name, name, 1))
        record = prediction.as_json() | {"path": name, "model": self._model_id}
        if explain or thumbnail:
            record["row"] = {column: format_cell(value) for column, value in to_csv_row(record).items()}
        if thumbnail:
            jpeg = await loop.run_in_executor(self._thumbnail_pool, create_thumbnail, sample)
            record["thumbnail"] = encode_data_url(jpeg)
        if explain:
            record["html"] = await loop.run_in_executor(self._explanation_pool, self._render_explanation, prediction)
        return record

    def _render_explanation(self, prediction: Prediction) -> str:
        return self._explainer.explain(prediction).render_fragment()
