"""gptlet runs: how well each run did and what differs among them, as JSON, a table and a picture."""

import math
import re
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gptlet.edits import Code, edited_files, read_copy
from gptlet.errors import Error, brief, require
from gptlet.files import RUNS, is_empty
from gptlet.hashing import hashed
from gptlet.hub import WEIGHTS
from gptlet.run.folder import DIVERGED, is_run, model_metadata, open_tensors, read_rows
from gptlet.run.plot import drawing, read_curve
from gptlet.settings import BUDGET, EXECUTION, WATCHING
from gptlet.terminal import count, duration, printable, some
from gptlet.toolbox.settings import TRAIN_DEFAULTS
from gptlet.toolbox.sources.remote import without_secrets
from gptlet.toolbox.upgrade.formats import read_any_run, read_any_state

FIGURES = ("val_loss", "val_bits_per_byte")
HASH_OF = {"text": "text_hash", "val": "val_hash"}  # a text is the same wherever it lies, if its hash is


@dataclass
class Summary:
    """Its fields are the keys of `gptlet runs --json`."""

    run: str
    error: str | None = None  # why it could not be read
    status: str | None = None  # finished, unfinished or diverged
    steps: int | None = None
    seconds: float | None = None
    parameter_count: int | None = None
    token_count: int | None = None  # that it has trained on
    extended_at: int | None = None  # the step at which it was last given a larger budget
    best_step: int | None = None
    val_loss: float | None = None
    val_bits_per_byte: float | None = None
    val_text: str | None = None  # a hash. Only runs with the same one have losses that compare
    code: str | None = None  # runs with the same letter have the same code
    edited: list[str] = field(default_factory=list)  # the files in which it differs from code A
    settings: dict[str, Any] = field(default_factory=dict)  # those that differ among the runs
    given: list[str] = field(default_factory=list)  # the settings that its command named
    seeds: dict[str, Any] | None = None  # the mean and spread of the runs that differ from it only in their seed


def runs_in(folder: Path) -> list[Path]:
    """The folder itself, unless it only holds runs. Of those, book-2 comes before book-10."""
    if is_run(folder) or not (folder == RUNS or any(folder.glob("*/run.toml"))):
        return [folder]
    children = [child for child in folder.glob("[!.]*") if child.is_dir() and not is_empty(child)]
    return sorted(children, key=lambda child: re.sub(r"\d+", lambda digits: digits[0].zfill(20), child.name))


def compare(folders: list[Path]) -> list[Summary]:
    runs = []
    codes: list[Code] = []
    for folder in folders:
        try:
            runs.append(_summarize(folder, codes))
        except (Error, OSError, ValueError, TypeError, KeyError) as error:
            runs.append(Summary(str(folder), error=brief(error)))
    _add_seeds([run for run in runs if run.status == "finished" and run.code])
    _keep_what_differs([run for run in runs if not run.error])
    return runs


def _summarize(folder: Path, codes: list[Code]) -> Summary:
    """With all of its settings, and the hashes of its texts among them. New code is added to `codes`."""
    require(is_run(folder), "this is not a run, since it has no run.toml. To score a model, use gptlet eval")
    stored, metadata = read_any_run(folder)
    settings = TRAIN_DEFAULTS | stored
    settings["form"] = "text" if settings["form"] == "auto" else settings["form"]
    settings["field"] = ",".join(settings["field"]) or None
    for name, hash_name in HASH_OF.items():
        settings[name] = list(map(without_secrets, settings[name]))
        settings[hash_name] = metadata.get(hash_name)
    run = Summary(str(folder), status="unfinished", steps=0, seconds=0.0, settings=settings)
    run.given = list(map(str, metadata.get("given", ())))

    _add_progress(run, folder)
    kept = model_metadata(folder)
    if all(math.isfinite(float(kept.get(key, "nan"))) for key in FIGURES):
        run.best_step = int(kept["step"])
        run.val_loss, run.val_bits_per_byte = (float(kept[key]) for key in FIGURES)
        held_out_by = [settings[name] for name in ("text_hash", "val_fraction", "max_tokens", "form", "field")]
        run.val_text = metadata.get("val_text_hash") or settings["val_hash"] or f"{hashed(held_out_by):016x}"

    if code := read_copy(folder):
        index = next((i for i, other in enumerate(codes) if not _edited(other, code)), len(codes))
        if index == len(codes):
            codes.append(code)
        run.code = chr(ord("A") + index % 26) * (index // 26 + 1)
        run.edited = _edited(codes[0], code)
    return run


def _add_progress(run: Summary, folder: Path) -> None:
    """Its status, how far it has trained, and the size of its model."""
    if state := read_any_state(folder):
        run.steps, run.seconds, run.extended_at = int(state.step), float(state.seconds), state.start_step or None
    if state and state.finished:
        run.status = "finished"
    for row in deque(read_rows(folder), maxlen=1):
        run.token_count = int(row.get("token_count", 0))
        if run.status != "finished":  # it has come further than its last save
            run.steps, run.seconds = row["step"], float(row.get("seconds", 0))
    if (folder / WEIGHTS).exists():
        with open_tensors(folder / WEIGHTS, framework="numpy") as file:
            run.parameter_count = sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())
    if (folder / DIVERGED).exists():
        run.status = "diverged"


def _edited(before: Code, after: Code) -> list[str]:
    """Only a run that used the toolbox has a copy of it. Lacking one is no edit."""
    edited = edited_files(before, after)
    return [name for name in edited if not name.startswith("gptlet/toolbox/") or (name in before and name in after)]


def _experiment(run: Summary) -> str:
    """All that its command said but the seed. What gptlet chose for a budget in minutes varies with the machine."""
    names = sorted({*run.given, *BUDGET, *EXECUTION} - {"seed", "text", "val", "micro_batch_size", *WATCHING})
    said = {name: run.settings.get(name) for name in names if run.settings.get(name) != TRAIN_DEFAULTS.get(name)}
    return repr((run.code, run.extended_at, run.settings["text_hash"], run.settings["val_hash"], said))


def _add_seeds(runs: list[Summary]) -> None:
    experiments: dict[str, dict[int, Summary]] = {}
    for run in runs:
        if run.val_loss is not None:
            experiments.setdefault(_experiment(run), {}).setdefault(run.settings["seed"], run)
    for alike in (by_seed.values() for by_seed in experiments.values() if len(by_seed) > 1):
        seeds: dict[str, Any] = {"runs": [run.run for run in alike]}
        for key in FIGURES:
            values = [getattr(run, key) for run in alike]
            seeds[key] = {"mean": statistics.mean(values), "std": statistics.stdev(values)}
        for run in alike:
            run.seeds = seeds


def _keep_what_differs(runs: list[Summary]) -> None:
    differing = []
    for name in dict.fromkeys(name for run in runs for name in run.settings if name not in HASH_OF.values()):
        compared = HASH_OF.get(name, name)
        if len({repr(run.settings.get(compared)) for run in runs}) > 1:
            differing.append(name)
    for run in runs:
        run.settings = {name: run.settings.get(name) for name in differing}


def as_table(runs: list[Summary]) -> str:
    differing = {name for run in runs for name in run.settings} - {*WATCHING, "micro_batch_size"}
    are_few = len(differing) <= 4  # A dozen settings that gptlet chose would bury the one that was typed.
    rows = [["Run", "Code", "Parameters", "Steps", "Tokens", "Time", "Val loss", "Bits/byte", "Settings"]]
    means = [["Like", "Code", "Seeds", "Val loss", "Bits/byte", "Settings"]]
    for run in (run for run in runs if not run.error):
        shown = differing if are_few else differing & _typed(run)
        steps = f"{run.steps:,}" if run.status == "finished" else f"{run.steps:,} ({run.status})"
        figures = ["-" if run.val_loss is None else f"{getattr(run, key):.3f}" for key in FIGURES]
        parameters, tokens = (count(number) if number else "-" for number in (run.parameter_count, run.token_count))
        size = [parameters, steps, tokens, duration(run.seconds or 0)]
        rows.append([run.run, run.code or "?", *size, *figures, _settings(run, shown)])
        if run.seeds and run.code and run.seeds["runs"][0] == run.run:
            figures = ["{mean:.3f} ± {std:.3f}".format(**run.seeds[key]) for key in FIGURES]
            means.append([run.run, run.code, str(len(run.seeds["runs"])), *figures, _settings(run, shown - {"seed"})])

    notes = sorted({f"Code {run.code} differs from A in {', '.join(run.edited)}." for run in runs if run.edited})
    notes += [f"{run.run} cannot be read: {run.error}." for run in runs if run.error]
    notes += _what_does_not_compare(runs)
    if not are_few:
        notes.append("Of the settings that differ, each line has those that its command gave. --json has all.")
    parts = [_aligned(rows), _aligned(means) if len(means) > 1 else "", "\n".join(notes)]
    return printable("\n\n".join(filter(None, parts)))


def _what_does_not_compare(runs: list[Summary]) -> list[str]:
    groups = defaultdict(list)
    for run in runs:
        if run.val_text:
            groups[run.val_text].append(run.run)
    cause = "The validation texts differ, so losses cannot be compared between these groups:"
    return [cause, *(f"  {some(names, 5)}" for names in groups.values())] if len(groups) > 1 else []


def _typed(run: Summary) -> set[str]:
    """`given` lacks the flags that may differ when a run resumes."""
    changed = [name for name in EXECUTION if run.settings.get(name) != TRAIN_DEFAULTS[name]]
    return {"text", *BUDGET, *run.given, *changed}


def _settings(run: Summary, shown: set[str]) -> str:
    settings = {name: value for name, value in run.settings.items() if name in shown and value not in (None, [], ())}
    for name in settings.keys() & {"text", "val"}:
        settings[name] = ",".join(Path(path).name for path in settings[name][:3])
    words = " ".join(f"{name}={value}" for name, value in settings.items())
    return f"{words} (extended at step {run.extended_at:,})" if run.extended_at else words


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def plot_runs(runs: list[Summary], path: Path, metric: str | None) -> None:
    """Unless a `metric` is named, validation is in bits per byte, which compares across tokenizers and losses."""
    labels = {metric: metric} if metric else {"train_loss": "training loss", FIGURES[1]: "validation bits per byte"}
    if metric:
        keys = dict.fromkeys(key for run in runs for row in read_rows(Path(run.run)) for key in row)
        require(metric in keys, f"no run has the metric {metric!r}. They have: {some(list(keys), 40)}.")
    with drawing(path, 7 if metric else 11, 4) as figure:
        for axes, key in zip(figure.subplots(1, len(labels), squeeze=False)[0], labels, strict=True):
            for run in runs:
                curve = read_curve(Path(run.run), key)  # (2, points)
                name = f" {printable(run.run)} (code {run.code or '?'})"  # matplotlib hides a name that begins with _
                axes.plot(*curve, "o-" if curve.shape[1] < 30 else "-", linewidth=1, markersize=4, label=name)
            axes.set_xlabel("step")
            axes.set_ylabel(printable(labels[key]), parse_math=False)
        for text in axes.legend(frameon=False, fontsize=8).get_texts():
            text.set_parse_math(False)
