"""Terminal output: notes and progress bars go to stderr, results to stdout, and control characters are escaped."""

import errno
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, such as the escape that starts a terminal command."""
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def discard_output(stream: TextIO) -> None:
    """Send a stream nowhere from now on. Otherwise Python's last flush would fail too, and change the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def even_if_closed() -> Iterator[None]:
    """Ignore a failed write to stderr, so that a closed terminal or pipe does not end a run."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EIO, errno.EPIPE):
            discard_output(sys.stderr)


def note(message: str, every_process: bool = False) -> None:
    """Print a message to stderr. Of several processes, only rank 0 prints."""
    if every_process or os.environ.get("RANK", "0") == "0":
        with even_if_closed():
            print(printable(message), file=sys.stderr, flush=True)


note_once = functools.cache(note)


def show(text: str, end: str = "\n") -> None:
    """Print a result to stdout. Control characters are escaped on a terminal, and left as they are in a pipe."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], shown: int = 1) -> str:
    """The first few of a list, and how many more it has."""
    first = ", ".join(names[:shown])
    return f"{first} and {len(names) - shown:,} more" if len(names) > shown else first


def count(number: float, units: Sequence[str] = ("", "k", "M", "B", "T")) -> str:
    """Format a number to three digits, as in 1.25M."""
    power = min(4, sum(number >= 999.5 * 1000**each for each in range(5)))
    return f"{number / 1000**power:.3g}{units[power]}"


def size(byte_count: float) -> str:
    return count(byte_count, (" bytes", " kB", " MB", " GB", " TB"))


@contextmanager
def working(description: str, total: float | None) -> Iterator[Callable[..., None]]:
    """Show a progress bar on a terminal, and yield the function that moves it (rich's `update`)."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    bar = Progress(
        *(BarColumn(bar_width=16), TaskProgressColumn(), TextColumn("{task.description}", markup=False)),
        console=Console(stderr=True, soft_wrap=True, force_jupyter=False),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0",
    )
    task = bar.add_task(description, total=total)
    bar.start()
    try:
        yield functools.partial(bar.update, task)
    finally:
        with even_if_closed():
            bar.stop()
