"""Runs side by side: what differs among them, and how well each did."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from gptlet.errors import Error, as_errors, brief, require
from gptlet.files import read_json
from gptlet.formats.tensors import weights_metadata
from gptlet.run.folders import DEFAULTS, DIVERGED, read_run
from gptlet.run.metrics import read_rows
from gptlet.run.source import Source, edited_files, read_copy
from gptlet.run.state import CHECKPOINT, read_state
from gptlet.settings import BUDGET, EXECUTION
from gptlet.terminal import duration, printable


@dataclass
class Summary:
    """Its fields are the keys of `gptlet runs --json`."""

    run: str
    error: str | None = None  # why it could not be read
    status: str | None = None  # finished, unfinished or diverged
    steps: int | None = None
    seconds: float | None = None
    best_step: int | None = None
    val_loss: float | None = None
    val_bits_per_byte: float | None = None
    code: str | None = None  # runs with the same letter have the same code
    edited: list[str] = field(default_factory=list)  # the files in which it differs from code A
    settings: dict[str, Any] = field(default_factory=dict)  # those that differ among the runs
    given: list[str] = field(default_factory=list)  # the settings that its command named


def _summarize(folder: Path) -> tuple[Summary, dict[str, Any], Source]:
    """Also its config.json, where model options stand even at their defaults, and its code."""
    require(folder.is_dir(), "there is no such folder.")
    require((folder / "run.toml").is_file(), "it is not a gptlet run, since it has no run.toml.")
    run, best = read_run(folder), weights_metadata(folder)
    summary = Summary(str(folder), status="unfinished", steps=0, seconds=0.0)
    summary.settings = DEFAULTS | {"form": "text"} | run.settings | run.unknown
    summary.settings["field"] = ",".join(summary.settings["field"]) or None
    summary.settings |= {name: (run.metadata.get(f"{name}_hash"), summary.settings[name]) for name in ("text", "val")}
    summary.given = [name for name in run.metadata.get("given", ()) if isinstance(name, str)]
    if (folder / CHECKPOINT).exists():
        state = read_state(folder)
        summary.steps, summary.seconds = int(state.step), float(state.seconds)
        summary.status = "finished" if state.finished else "unfinished"
    else:
        summary.status = "no checkpoint"
    if summary.status != "finished":  # it has come further than its last save
        for row in read_rows(folder):
            summary.steps, summary.seconds = row["step"], float(row.get("seconds", 0))
    if (folder / DIVERGED).exists():
        summary.status = "diverged"
    if "val_loss" in best:
        loss, bits = (float(best.get(key, "nan")) for key in ("val_loss", "val_bits_per_byte"))
        summary.val_loss, summary.val_bits_per_byte = (x if math.isfinite(x) else None for x in (loss, bits))
        summary.best_step = int(best["step"])
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    return summary, config, read_copy(folder)


def compare(folders: list[Path]) -> list[Summary]:
    summaries, configs, codes = [], {}, list[Source]()
    for folder in folders:
        try:
            with as_errors():
                summary, configs[str(folder)], source = _summarize(folder)
        except (Error, ValueError, TypeError, KeyError) as error:
            why = str(error).splitlines()[0] if isinstance(error, Error) else f"it is damaged ({brief(error)})."
            summaries.append(Summary(str(folder), error=why))
            continue
        if source:
            index = next((i for i, code in enumerate(codes) if not edited_files(code, source)), len(codes))
            if index == len(codes):
                codes.append(source)
            summary.code, summary.edited = chr(65 + index % 26) * (index // 26 + 1), edited_files(codes[0], source)
        summaries.append(summary)

    readable = [summary for summary in summaries if not summary.error]
    for name in dict.fromkeys(name for summary in readable for name in summary.settings):
        values = [summary.settings.pop(name, configs[summary.run].get(name)) for summary in readable]
        is_text = name in ("text", "val")  # which is the same wherever it lies, if its hash is
        if len({repr(value[0] if is_text else value) for value in values}) > 1:
            for summary, value in zip(readable, values, strict=True):
                summary.settings[name] = list(value[1]) if is_text else value
    return summaries


def _setting(name: str, value: Any) -> str:
    if name in ("text", "val"):
        value = ",".join(Path(each).name for each in value[:3]) or None
    if name in ("init", "tokenizer") and value:
        value = Path(value).name
    return f"{name}={'unset' if value is None else value}"


def table(summaries: list[Summary]) -> str:
    # Runs of different budgets differ in a dozen chosen settings, which would bury the one that was typed.
    typed = {"text", "form", *BUDGET, *EXECUTION, *(name for each in summaries for name in each.given)} - {
        "micro_batch_size"
    }
    chosen = [*dict.fromkeys(name for each in summaries for name in each.settings if name not in typed)]
    left_out = chosen if len(chosen) > 3 else []

    def cells(each: Summary) -> list[str]:
        if each.error:
            return [each.run, f"cannot be read: {each.error}"]
        figures = ["-" if value is None else f"{value:.3f}" for value in (each.val_loss, each.val_bits_per_byte)]
        steps = f"{each.steps:,}" + ("" if each.status == "finished" else f" ({each.status})")
        settings = " ".join(_setting(name, value) for name, value in each.settings.items() if name not in left_out)
        return [each.run, each.code or "?", steps, duration(each.seconds or 0), *figures, settings]

    header = ["Run", "Code", "Steps", "Time", "Held-out loss", "Bits/byte", "Settings that differ"]
    rows = [[printable(cell).replace("\n", "\\n") for cell in row] for row in (header, *map(cells, summaries))]
    widths = [max(cell_len(row[column]) for row in rows if column < len(row) - 1) for column in range(len(header) - 1)]
    lines = []
    for *padded, last in rows:
        lines.append("".join(c + " " * (w + 2 - cell_len(c)) for c, w in zip(padded, widths, strict=False)) + last)

    edits = {each.code: each.edited for each in summaries if each.edited}
    notes = [f"Code {code} differs from A in {printable(', '.join(files))}." for code, files in edits.items()]
    if left_out:
        notes.append(
            f"These differ too, as gptlet chose them (--json has their values): {printable(', '.join(left_out))}."
        )
    if any(not (each.code or each.error) for each in summaries):
        notes.append("Code ? is not known: that run has no copy of it.")
    return "\n".join(line.rstrip() for line in [*lines, *([""] if notes else []), *notes])
