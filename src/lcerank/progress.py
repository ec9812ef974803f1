"""Messages and progress bars, on standard error. Set `quiet` to silence them."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from lcerank.text import escape_control_characters

quiet = False

_LOG_INTERVAL_SECONDS = 30


class ProgressCallback(Protocol):
    def __call__(self, amount: int, note: str = "") -> None: ...


def log_message(message: str) -> None:
    if not quiet:
        print(escape_control_characters(message), file=sys.stderr, flush=True)


@contextmanager
def suppress_messages() -> Iterator[None]:
    """Suppress messages inside the block, such as those of a trial run that is repeated later."""
    global quiet
    was_quiet, quiet = quiet, True
    try:
        yield
    finally:
        quiet = was_quiet


def format_duration(seconds: float) -> str:
    """Return `seconds` rounded to seconds, minutes or hours."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def show_progress_bar(title: str, total: int, unit: str) -> Iterator[ProgressCallback]:
    """Yield a callback that advances a progress bar. If stderr is not a terminal, it logs a line periodically."""
    if total <= 1:  # Such as a server's search for one query.
        yield lambda amount, note="": None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    is_interactive = not quiet and sys.stderr.isatty()
    columns = TextColumn(title, markup=False), BarColumn(20), TextColumn("{task.description}", markup=False)
    display = Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not is_interactive, redirect_stdout=False
    )
    task = display.add_task("", total=total)
    completed_count = 0
    start_time = last_log_time = time.monotonic()

    def report_progress(amount: int, note: str = "") -> None:
        nonlocal completed_count, last_log_time
        completed_count += amount
        now = time.monotonic()
        rate = max(completed_count, 1) / max(now - start_time, 1e-9)
        remaining = format_duration((total - completed_count) / rate)
        status = f"{completed_count:,}/{total:,} {unit}, {rate:,.1f}/s, {remaining} left"
        status = f"{status}, {note}" if note else status
        display.update(task, completed=completed_count, description=status)
        if not is_interactive and now - last_log_time >= _LOG_INTERVAL_SECONDS:
            last_log_time = now
            log_message(f"{title}: {status}")

    if is_interactive:
        with display:
            yield report_progress
    else:
        yield report_progress
