"""The routes of `partnet review`. A request names an image only by its id, never by a path."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic import BaseModel, Field, ValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from partnet.errors import PartnetError, PhotoError
from partnet.reports.explanation import Explainer
from partnet.serve.responses import create_web_app
from partnet.serve.review.labels_file import Decision
from partnet.serve.review.session import Change, ReviewSession
from partnet.serve.thumbnails import PREVIEW_SIZE, THUMBNAIL_SIZE, THUMBNAIL_THREAD_COUNT, create_thumbnail

# Image URLs contain the run's id, so a cached image never outlives its run.
IMAGE_HEADERS = {"Cache-Control": "private, max-age=86400", "Cross-Origin-Resource-Policy": "same-origin"}


class ChangeRequest(BaseModel):
    id: str
    label: str
    skipped: bool
    previous_label: str = Field(alias="previousLabel")


class DecisionsRequest(BaseModel):
    file_id: str = Field(alias="fileId")
    changes: list[ChangeRequest]


def create_review_app(session: ReviewSession, explainer: Explainer | None) -> ASGIApp:
    service = ReviewService(session, explainer)
    routes = [
        Route("/api/state", service.get_state),
        Route("/api/changes/{revision:int}", service.get_changes),
        Route("/api/next", service.get_next_query),
        Route("/api/decisions", service.save_decisions, methods=["POST"]),
        Route("/api/items/{id}/image", service.get_image),
        Route("/api/items/{id}/similar", service.get_similar_items),
        Route("/api/items/{id}/explanation", service.get_explanation),
    ]
    return SameOriginMiddleware(create_web_app("review.html", routes))


class SameOriginMiddleware:
    """Refuses API requests that a page of another origin makes, including one on another local port."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and scope["path"].startswith("/api/"):
            headers = Headers(scope=scope)
            own_origin = f"http://{headers.get('host')}"
            is_cross_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
            if is_cross_site or headers.get("origin", own_origin) != own_origin:
                app = JSONResponse({"detail": "Requests from other origins are refused."}, 403)
        await app(scope, receive, send)


class ReviewService:
    def __init__(self, session: ReviewSession, explainer: Explainer | None) -> None:
        self._session, self._explainer = session, explainer
        self._session_thread, self._explanation_thread = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._thumbnail_pool = ThreadPoolExecutor(THUMBNAIL_THREAD_COUNT)

    async def get_state(self, _: Request) -> Response:
        return await self._call_session(self._session.get_state)

    async def get_changes(self, request: Request) -> Response:
        return await self._call_session(lambda: self._session.get_changes(request.path_params["revision"]))

    async def get_next_query(self, request: Request) -> Response:
        return await self._call_session(lambda: self._session.get_next_query("group" in request.query_params))

    async def get_similar_items(self, request: Request) -> Response:
        index = self._get_index(request)
        return await self._call_session(lambda: self._session.get_similar_items(index))

    async def save_decisions(self, request: Request) -> Response:
        # A browser sends this content type to another origin only after a preflight request, which is refused.
        if not request.headers.get("content-type", "").startswith("application/json"):
            raise HTTPException(415, "The body must be application/json.")
        try:
            body = DecisionsRequest.model_validate_json(await request.body())
        except ValidationError as error:
            raise HTTPException(422, str(error)) from error
        if body.file_id != self._session.file_id:
            raise HTTPException(409, "This address now serves the review of another labels file.")
        changes = [
            Change(change.id, Decision(change.label, change.skipped), change.previous_label) for change in body.changes
        ]
        return await self._call_session(lambda: self._session.apply_changes(changes))

    async def get_image(self, request: Request) -> Response:
        sample = self._session.items[self._get_index(request)].sample
        size = PREVIEW_SIZE if "large" in request.query_params else THUMBNAIL_SIZE
        try:
            jpeg = await asyncio.wrap_future(self._thumbnail_pool.submit(create_thumbnail, sample, size))
        except PhotoError as error:
            raise HTTPException(404, str(error)) from error
        return Response(jpeg, headers=IMAGE_HEADERS, media_type="image/jpeg")

    async def get_explanation(self, request: Request) -> Response:
        sample, explainer = self._session.items[self._get_index(request)].sample, self._explainer
        if explainer is None:
            raise HTTPException(404, "Explanations need --model.")
        return await _create_json_response(
            self._explanation_thread,
            lambda: {"html": explainer.explain(explainer.model.predict(sample)).render_fragment()},
        )

    def _get_index(self, request: Request) -> int:
        if (index := self._session.indices.get(request.path_params["id"])) is None:
            raise HTTPException(404, "This review has no such image.")
        return index

    async def _call_session(self, function: Callable[[], dict[str, Any]]) -> Response:
        return await _create_json_response(self._session_thread, function)


async def _create_json_response(executor: ThreadPoolExecutor, function: Callable[[], dict[str, Any]]) -> Response:
    try:
        return JSONResponse(await asyncio.wrap_future(executor.submit(function)), headers={"Cache-Control": "no-store"})
    except PartnetError as error:
        raise HTTPException(500, str(error)) from error  # The client is the local user, who must fix the cause.
