"""Progress bars and log output on standard error, and escaping of text for terminals."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 20
# C0 and C1 controls except tab and line feed, the bidirectional overrides, and the surrogates of undecodable names.
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def escape_control_characters(text: str) -> str:
    r"""Write the characters that a terminal would interpret as Python escapes, such as `\x1b`."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def print_text(text: str) -> None:
    """Print to standard output. Use this for any text that can contain a label or a file name."""
    print(escape_control_characters(text))


class _EscapingHandler(logging.Handler):
    """Escapes the package's records before they reach a Python user's handlers, or logging's default one."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = escape_control_characters(record.getMessage()), None
        # Logging uses its default handler only if it finds no other, and this one counts.
        is_only_handler = _package_logger.handlers == [self] and not logging.root.handlers
        if is_only_handler and logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)


_package_logger = logging.getLogger("partnet")
_package_logger.addHandler(_EscapingHandler())


class ConsoleHandler(logging.Handler):
    """Writes log records to standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record))


@contextmanager
def log_to_console() -> Iterator[None]:
    """Show the package's log records from level INFO on standard error."""
    handler, level = ConsoleHandler(), _package_logger.level
    _package_logger.setLevel(logging.INFO)
    _package_logger.addHandler(handler)
    try:
        yield
    finally:
        _package_logger.removeHandler(handler)
        _package_logger.setLevel(level)


@contextmanager
def track_progress(task: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that adds to the count of completed items, of which there are about `total`, if known.

    A terminal shows a progress bar, and a notebook shows occasional lines. Elsewhere, those are logged at level INFO.
    """
    if console.is_terminal:
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        with Progress(
            *columns, TimeRemainingColumn(), "left", console=console, transient=True, redirect_stdout=False
        ) as progress:
            task_id = progress.add_task(escape_control_characters(task), total=total)
            yield lambda count: progress.advance(task_id, count)
        return

    start_time = time.monotonic()
    next_log_time = start_time + LOG_INTERVAL_SECONDS / 4
    completed = 0
    report: Callable[[str], None] = console.print if console.is_jupyter else logger.info

    def advance(count: int) -> None:
        nonlocal completed, next_log_time
        completed += count
        now = time.monotonic()
        if not completed or now < next_log_time:
            return
        next_log_time = now + LOG_INTERVAL_SECONDS
        if total and completed <= total:
            remaining = timedelta(seconds=round((now - start_time) * (total - completed) / completed))
            report(f"{task}: {completed:,} of {total:,}, {remaining} left")
        else:
            report(f"{task}: {completed:,}")

    yield advance
