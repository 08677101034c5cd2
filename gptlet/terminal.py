"""What people see: notes and progress on stderr, and text that cannot drive their terminal."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, such as the escape that starts a terminal command."""
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def note(message: str, every_process: bool = False) -> None:
    """Tell the user something, once: of several processes only rank 0 speaks."""
    if every_process or os.environ.get("RANK", "0") == "0":
        with suppress(OSError):  # a closed terminal or pipe must not cost a run
            print(printable(message), file=sys.stderr, flush=True)


def show(text: str, end: str = "\n") -> None:
    """Print a result. A pipe or a file gets it exactly."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def command(*words: object) -> str:
    """A gptlet command to paste, in the style that this process was started in."""
    started = Path(sys.argv[0])
    name, *rest = map(str, words)
    if started.name == "__main__.py":
        start = ["python", "-m", "gptlet", name]
    elif script := _script_for(name, started):
        start = ["python", str(script)]
    else:
        start = ["gptlet", name]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([*start, *rest])


def _script_for(name: str, started: Path) -> Path | None:
    # A copy of train.py under another name is that run's code, so it is the one to name.
    if name == "train" and all(hasattr(sys.modules["__main__"], each) for each in ("train_step", "fit", "Run")):
        return started
    beside = started.with_name(f"{name}.py") if started.name in ("train.py", "sample.py") else None
    return beside if beside and beside.exists() else None


def table(header: Sequence[str], rows: Iterable[Sequence[str]], justify: Literal["left", "right"] = "left") -> str:
    """Columns as wide as their cells, which stay text and are never cut or wrapped."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    def cell(text: str) -> Text:
        return Text(printable(text).replace("\n", "\\n"))

    grid = Table(*(Column(cell(title), justify=justify) for title in header), box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*map(cell, row))
    console = Console(width=10**6, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(grid)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def count(number: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.0f}"


def size(byte_count: float) -> str:
    for unit, suffix in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if byte_count >= unit * 0.9995:
            return f"{byte_count / unit:.3g} {suffix}"
    return plural(int(byte_count), "byte")


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], shown: int = 1) -> str:
    """The first few of a list, and how many more it has."""
    first = ", ".join(names[:shown])
    return f"{first} and {len(names) - shown:,} more" if len(names) > shown else first


def progress_bar(*columns: "ProgressColumn") -> "Progress":
    """A bar that vanishes when done, and that log files never see."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    return Progress(
        BarColumn(bar_width=16),
        TaskProgressColumn(),
        TextColumn("{task.description}", markup=False),
        *columns,
        console=Console(stderr=True, soft_wrap=True, force_jupyter=False),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0",
    )


def notebook_line() -> Callable[[str], None] | None:
    """In a Jupyter kernel: a function that writes one line of the cell's output, over what it wrote before."""
    ipython = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        return None
    handle = ipython.display.DisplayHandle()
    draw = handle.display

    def write(line: str) -> None:
        nonlocal draw
        draw({"text/plain": line}, raw=True)
        draw = handle.update

    return write


@contextmanager
def working(description: str, total: float | None) -> Iterator[Callable[..., None]]:
    """Show a bar while a job runs, and yield the function that moves it (rich's `update`)."""
    from rich.progress import TimeRemainingColumn

    with progress_bar(TimeRemainingColumn()) as bar:
        task = bar.add_task(description, total=total)
        yield lambda **changes: bar.update(task, **changes)
