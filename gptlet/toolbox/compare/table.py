"""What `gptlet runs` prints and draws. No line is wider than the terminal."""

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from gptlet.run.plot import drawing, read_curve
from gptlet.settings import BUDGET, EXECUTION, WATCHING
from gptlet.terminal import duration, printable
from gptlet.toolbox.compare.summaries import RunSummary

FIGURES = ("val_loss", "val_bits_per_byte")


def as_table(summaries: list[RunSummary], width: int) -> str:
    # Runs of different budgets differ in a dozen chosen settings, which would bury the one that was typed.
    typed = {"text", "form", *BUDGET, *EXECUTION, *(name for each in summaries for name in each.given)}
    typed.remove("micro_batch_size")
    chosen = list(dict.fromkeys(name for each in summaries for name in each.settings if name not in typed))
    left_out = chosen if len(chosen) > 3 else []

    header = ["Run", "Code", "Steps", "Time", "Val loss", "Bits/byte", "Settings"]
    parts = [_fitted(header, [_cells(each, [*left_out, *WATCHING]) for each in summaries], width)]
    if firsts := [each for each in summaries if each.seeds and each.seeds["runs"][0] == each.run]:
        header = ["Like", "Code", "Seeds", "Val loss", "Bits/byte", "Settings"]
        rows = [_seed_cells(each, [*left_out, *WATCHING, "seed"]) for each in firsts]
        parts.append(textwrap.fill("The mean and standard deviation of runs that differ only in their seed:", width))
        parts[-1] += "\n" + _fitted(header, rows, width)

    edits = {each.code: each.edited for each in summaries if each.edited}
    notes = [f"Code {code} differs from A in {', '.join(files)}." for code, files in edits.items()]
    if left_out:
        notes.append(f"These differ too, as gptlet chose them (--json has their values): {', '.join(left_out)}.")
    if any(not (each.code or each.error) for each in summaries):
        notes.append("Code ? is not known: that run has no copy of it.")
    if notes:
        parts.append("\n".join(textwrap.fill(printable(line), width) for line in notes))
    return "\n\n".join(parts)


def _fitted(header: list[str], rows: list[list[str]], width: int) -> str:
    """If the last column does not fit, it goes under each row. If the first does not, it loses its beginning."""
    whole = table(header, rows)
    if max(map(len, whole.splitlines())) <= width:
        return whole
    middle = table(header[1:-1], [row[1:-1] for row in rows])
    room = max(12, width - 2 - max(map(len, middle.splitlines())))
    names = [row[0] if len(row[0]) <= room else "..." + row[0][3 - room :] for row in rows]
    first, *others = table(header[:-1], [[name, *row[1:-1]] for name, row in zip(names, rows, strict=True)]).split("\n")
    lines = [first]
    for line, row in zip(others, rows, strict=True):
        lines.append(line)
        lines += [
            "    " + part for part in textwrap.wrap(printable(row[-1]), max(1, width - 4), break_on_hyphens=False)
        ]
    return "\n".join(lines)


def _cells(run: RunSummary, left_out: list[str]) -> list[str]:
    if run.error:
        return [run.run, "", "", "", "", "", f"cannot be read: {run.error}"]
    steps = f"{run.steps:,}" if run.status == "finished" else f"{run.steps:,} ({run.status})"
    figures = ["-" if getattr(run, key) is None else f"{getattr(run, key):.3f}" for key in FIGURES]
    return [run.run, run.code or "?", steps, duration(run.seconds or 0), *figures, _settings(run, left_out)]


def _seed_cells(run: RunSummary, left_out: list[str]) -> list[str]:
    assert run.seeds and run.code
    figures = ["{mean:.3f} ± {std:.3f}".format(**run.seeds[key]) for key in FIGURES]
    return [run.run, run.code, str(len(run.seeds["runs"])), *figures, _settings(run, left_out)]


def _settings(run: RunSummary, left_out: list[str]) -> str:
    unused_budgets = [name for name in BUDGET if run.settings.get(name) is None]
    words = [_setting(name, value) for name, value in run.settings.items() if name not in left_out + unused_budgets]
    if run.extended_at:
        words.append(f"(extended at step {run.extended_at:,})")
    return " ".join(words)


def _setting(name: str, value: Any) -> str:
    if name in ("text", "val"):
        value = [Path(each).name for each in value[:3]]
    if isinstance(value, tuple | list):
        value = ",".join(map(str, value)) or None
    if name in ("init", "tokenizer") and value:
        value = Path(value).name
    return f"{name}={'unset' if value is None else value}"


def plot_runs(folders: Sequence[Path], path: Path) -> None:
    """Validation figures are in bits per byte, which compares across tokenizers and losses."""
    with drawing(path, 11, 4) as figure:
        left, right = figure.subplots(1, 2)
        for index, folder in enumerate(folders):
            style = {"color": f"C{index}", "linestyle": ("-", "--", ":")[index // 10 % 3]}
            left.plot(*read_curve(folder, "train_loss"), linewidth=1, **style)
            name = f" {printable(str(folder))}"  # matplotlib would hide a name that begins with _
            right.plot(*read_curve(folder, "val_bits_per_byte"), marker="o", markersize=4, label=name, **style)
        for axes, label in ((left, "training loss"), (right, "validation bits per byte")):
            axes.set(xlabel="step", ylabel=label)
            axes.grid(alpha=0.25)
        for text in right.legend(frameon=False, fontsize=8).get_texts():
            text.set_parse_math(False)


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
