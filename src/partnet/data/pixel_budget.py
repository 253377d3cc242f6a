"""Limits on decoded pixels: per image, and in flight across all threads of the process."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

MAX_PIXELS = 500_000_000
# A pixel takes 4 bytes decoded, and up to 14 while its color and orientation are converted.
MAX_PIXELS_IN_FLIGHT = 128_000_000
MIN_TRIMMED_PIXELS = 16_000_000


class PixelBudget:
    """A weighted semaphore. An image larger than the whole budget is decoded alone."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.reset()

    def reset(self) -> None:
        self._reserved = 0
        self._released = threading.Condition()
        self._queue = threading.Lock()  # Keeps small requests from starving a large one.

    @contextmanager
    def reserve(self, pixel_count: int) -> Iterator[None]:
        """Block until `pixel_count` pixels are free, and hold them. Not reentrant."""
        pixel_count = min(pixel_count, self.capacity)
        with self._queue, self._released:
            self._released.wait_for(lambda: self._reserved + pixel_count <= self.capacity)
            self._reserved += pixel_count
        try:
            yield
        finally:
            if pixel_count >= MIN_TRIMMED_PIXELS:
                _trim_heap()
            with self._released:
                self._reserved -= pixel_count
                self._released.notify()


class PillowLimit:
    """Raises Pillow's pixel limit to `MAX_PIXELS` inside a `with` block, and restores it after the last one.

    Pillow's default refuses a 200-megapixel phone image, and it has no limit per call.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0
        self._saved_limit: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if self._user_count == 0:
                self._saved_limit = Image.MAX_IMAGE_PIXELS
                if self._saved_limit is not None:
                    Image.MAX_IMAGE_PIXELS = max(self._saved_limit, MAX_PIXELS)
            self._user_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._user_count -= 1
            if self._user_count == 0:
                Image.MAX_IMAGE_PIXELS = self._saved_limit

    def reset(self) -> None:
        if self._user_count:
            Image.MAX_IMAGE_PIXELS = self._saved_limit
        self._lock, self._user_count = threading.Lock(), 0


def _trim_heap() -> None:
    """glibc keeps freed memory for the thread that used it, so each decoding thread would retain one image's worth."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


pixel_budget = PixelBudget(MAX_PIXELS_IN_FLIGHT)
raised_pillow_limit = PillowLimit()

if hasattr(os, "register_at_fork"):  # The threads that held reservations do not exist in a forked child.
    os.register_at_fork(after_in_child=pixel_budget.reset)
    os.register_at_fork(after_in_child=raised_pillow_limit.reset)
