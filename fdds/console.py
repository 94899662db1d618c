"""Messages and progress: a live bar on a terminal, plain lines anywhere else."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 15.0

# Markup is off because messages carry users' file and class names.
_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


class Advance(Protocol):
    def __call__(self, amount: int = 1, note: str | None = None) -> None: ...


def say(message: RenderableType) -> None:
    _console.print(message)


def warn(message: str) -> None:
    _console.print(f"WARNING: {message}", style="bold yellow")


@contextmanager
def progress(description: str, total: int, done: int = 0) -> Iterator[Advance]:
    """Show how far `total` units of work have come. Yields `advance(amount, note)`."""
    if not _console.is_terminal:
        yield _plain_lines(description, total, done)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(*columns, console=_console, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(description, total=total, completed=done, note="")

        def advance(amount: int = 1, note: str | None = None) -> None:
            bar.advance(task, amount)
            if note is not None:
                bar.update(task, note=note)

        yield advance


def track[T](items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """`items`, with a progress display that counts each as one unit."""
    with progress(description, total) as advance:
        for item in items:
            yield item
            advance()


def _plain_lines(description: str, total: int, done: int) -> Advance:
    first, last_time, last_done, last_note = done, time.monotonic(), done, ""

    def advance(amount: int = 1, note: str | None = None) -> None:
        nonlocal done, last_time, last_done, last_note
        done += amount
        last_note = last_note if note is None else note
        if last_done == first:  # The first unit may include compiling, so the pace is taken after it.
            last_time, last_done = time.monotonic(), done
        elapsed = time.monotonic() - last_time
        if elapsed < SECONDS_BETWEEN_LINES or done == last_done:
            return
        left = timedelta(seconds=round(elapsed / (done - last_done) * (total - done)))
        say(f"{description}: {done}/{total}, {left} left  {last_note}".rstrip())
        last_time, last_done = time.monotonic(), done

    return advance
