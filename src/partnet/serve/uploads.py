"""Receiving uploads within limits on time, disk space and memory.

An upload is spooled to a temporary file while it arrives, so a slow client holds neither memory nor a slot in the
prediction queue.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

MAX_UPLOAD_BYTES = 100 * 10**6
MAX_SPOOLED_BYTES = 4 * 10**9  # All uploads together, in temporary files.
MAX_LOADED_BYTES = 300 * 10**6  # All uploads together, in memory.
MAX_OPEN_UPLOADS = 1024
UPLOAD_TIMEOUT_SECONDS = 30
MIN_UPLOAD_BYTES_PER_SECOND = 50_000


def create_busy_error() -> HTTPException:
    return HTTPException(503, "The server is busy. Retry in a moment.", {"Retry-After": "1"})


class UploadReceiver:
    """Tracks the resources of all uploads of one event loop."""

    def __init__(self) -> None:
        self._open_count = self._spooled_bytes = self._loaded_bytes = 0
        self._load_lock = asyncio.Lock()
        self._memory_released = asyncio.Event()

    @asynccontextmanager
    async def receive_file(self, request: Request) -> AsyncIterator[UploadFile]:
        """Yield the multipart field `file` once it has arrived completely, and delete it afterwards."""
        _check_upload_size(int(request.headers.get("content-length", 0)))
        if self._open_count >= MAX_OPEN_UPLOADS:
            raise create_busy_error()
        loop = asyncio.get_running_loop()
        start_time, received_bytes = loop.time(), 0

        async def receive_chunk() -> Message:
            nonlocal received_bytes
            # The first term bounds a stall. The second bounds the whole upload, however steadily it trickles.
            progress_time = min(loop.time(), start_time + received_bytes / MIN_UPLOAD_BYTES_PER_SECOND)
            async with asyncio.timeout_at(progress_time + UPLOAD_TIMEOUT_SECONDS):
                message = await request.receive()
            chunk_bytes = len(message.get("body", b""))
            received_bytes += chunk_bytes
            self._spooled_bytes += chunk_bytes
            _check_upload_size(received_bytes)  # A chunked upload has no Content-Length.
            if self._spooled_bytes > MAX_SPOOLED_BYTES:
                raise create_busy_error()
            return message

        upload_request = Request(request.scope, receive_chunk)
        self._open_count += 1
        try:
            yield await _parse_file_field(upload_request)
        finally:
            self._open_count -= 1
            self._spooled_bytes -= received_bytes
            await upload_request.close()

    @asynccontextmanager
    async def load_content(self, file: UploadFile) -> AsyncIterator[bytes]:
        """Yield the bytes of `file`, waiting in arrival order until they fit in `MAX_LOADED_BYTES`."""
        size = file.size or 0
        async with self._load_lock:
            while self._loaded_bytes + size > MAX_LOADED_BYTES:
                self._memory_released.clear()
                await self._memory_released.wait()
            self._loaded_bytes += size
        try:
            yield await file.read()
        finally:
            self._loaded_bytes -= size
            self._memory_released.set()


def _check_upload_size(byte_count: int) -> None:
    if byte_count > MAX_UPLOAD_BYTES:
        raise HTTPException(413, f"The upload exceeds the limit of {MAX_UPLOAD_BYTES // 10**6} MB.")


async def _parse_file_field(request: Request) -> UploadFile:
    try:
        form = await request.form(max_files=1, max_fields=10, max_part_size=10_000)
    except (TimeoutError, ClientDisconnect) as error:
        raise HTTPException(408, "The upload stalled or was too slow.", {"Connection": "close"}) from error
    if not isinstance(file := form.get("file"), UploadFile):
        raise HTTPException(422, "Send one image as the multipart file field 'file'.")
    return file
