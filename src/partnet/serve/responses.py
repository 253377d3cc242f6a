"""The static files and the error responses that the prediction page and the review page share."""

import logging
from collections.abc import Sequence
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from partnet.errors import PartnetError
from partnet.reports.pages import render_template

logger = logging.getLogger(__name__)

STATIC_DIRECTORY = Path(__file__).parent / "static"
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
STATIC_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_web_app(page_name: str, routes: Sequence[Route]) -> Starlette:
    """Create an application with `routes`, the static files, and the static file `page_name` at `/`."""
    contents = {path.name: path.read_bytes() for path in STATIC_DIRECTORY.iterdir() if path.suffix in MEDIA_TYPES}
    contents["style.css"] = render_template("style.css").encode()

    async def get_static_file(request: Request) -> Response:
        name = request.path_params.get("name", page_name)
        if name not in contents:
            raise HTTPException(404)
        return Response(contents[name], headers=STATIC_HEADERS, media_type=MEDIA_TYPES[Path(name).suffix])

    return Starlette(
        routes=[*routes, Route("/", get_static_file), Route("/static/{name}", get_static_file)],
        exception_handlers={HTTPException: _create_error_response, PartnetError: _create_error_response},
    )


async def _create_error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
    logger.error(f"Error: {error}")  # The message may contain server paths, so the client does not receive it.
    return JSONResponse({"detail": "The request failed. The server's log has the cause."}, 500)
