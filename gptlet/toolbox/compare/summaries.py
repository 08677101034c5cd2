"""How well a run did: for `gptlet runs`, with what differs among them, and for a model card."""

import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gptlet.edits import Code, edited_files, read_copy
from gptlet.errors import Error, as_errors, brief, require
from gptlet.files import read_json, user_path
from gptlet.hub import HUB_ID, SHORT_NAMES
from gptlet.run.folder import DIVERGED, is_run, kept_figures, read_rows, run_of
from gptlet.settings import BUDGET, EXECUTION, WATCHING
from gptlet.terminal import count
from gptlet.toolbox.settings import TRAIN_DEFAULTS
from gptlet.toolbox.sources.remote import without_secrets
from gptlet.toolbox.upgrade.formats import read_any_run, read_any_state

RECIPE = (
    "optimizer",
    "lr",
    "muon_lr",
    "batch_size",
    "context",
    "weight_decay",
    "dropout",
    "schedule",
    "warmup",
    "seed",
)


@dataclass
class RunSummary:
    """Its fields are the keys of `gptlet runs --json`."""

    run: str
    error: str | None = None  # why it could not be read
    status: str | None = None  # finished, unfinished or diverged
    steps: int | None = None
    seconds: float | None = None
    extended_at: int | None = None  # the step at which it was last given a larger budget
    best_step: int | None = None
    val_loss: float | None = None
    val_bits_per_byte: float | None = None
    code: str | None = None  # runs with the same letter have the same code
    edited: list[str] = field(default_factory=list)  # the files in which it differs from code A
    settings: dict[str, Any] = field(default_factory=dict)  # those that differ among the runs
    given: list[str] = field(default_factory=list)  # the settings that its command named
    seeds: dict[str, Any] | None = None  # the mean and spread of the runs that differ from it only in their seed


def _summarize(folder: Path) -> RunSummary:
    """With all of its settings. A text stands as its hash and its paths."""
    require(folder.is_dir(), "there is no such folder.")
    require(is_run(folder), "it is not a gptlet run, since it has no run.toml.")
    stored, metadata = read_any_run(folder)
    settings = TRAIN_DEFAULTS | stored
    settings["form"] = "text" if settings["form"] == "auto" else settings["form"]
    settings["field"] = ",".join(settings["field"]) or None
    for name in ("text", "val"):
        settings[name] = (metadata.get(f"{name}_hash"), tuple(map(without_secrets, settings[name])))
    summary = RunSummary(str(folder), status="no checkpoint", steps=0, seconds=0.0, settings=settings)
    summary.given = [name for name in metadata.get("given", ()) if isinstance(name, str)]

    if state := read_any_state(folder):
        summary.steps, summary.seconds = int(state.step), float(state.seconds)
        summary.extended_at = state.start_step or None
        summary.status = "finished" if state.finished else "unfinished"
    if summary.status != "finished":  # it has come further than its last save
        for row in read_rows(folder):
            summary.steps, summary.seconds = row["step"], float(row.get("seconds", 0))
    if (folder / DIVERGED).exists():
        summary.status = "diverged"
    best = kept_figures(folder)
    if "val_loss" in best:
        summary.best_step = int(best["step"])
        summary.val_loss = _if_finite(best["val_loss"])
        summary.val_bits_per_byte = _if_finite(best.get("val_bits_per_byte", "nan"))
    return summary


def _if_finite(number: str) -> float | None:
    return float(number) if math.isfinite(float(number)) else None


def compare(folders: list[Path]) -> list[RunSummary]:
    summaries = []
    configs = {}  # config.json has the model options even at their defaults
    codes: list[Code] = []
    for folder in folders:
        try:
            with as_errors():
                summary = _summarize(folder)
                configs[summary.run] = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
                _name_code(summary, read_copy(folder), codes)
        except Error as error:
            summary = RunSummary(str(folder), error=str(error).splitlines()[0])
        except (ValueError, TypeError, KeyError) as error:
            summary = RunSummary(str(folder), error=f"it is damaged ({brief(error)}).")
        summaries.append(summary)
    _add_seeds([summary for summary in summaries if summary.status == "finished" and summary.code])
    _keep_what_differs([summary for summary in summaries if not summary.error], configs)
    return summaries


def _name_code(summary: RunSummary, code: Code, codes: list[Code]) -> None:
    """Give it the letter of the first of `codes` that is the same, or else add it to them."""
    if not code:
        return
    index = next((i for i, other in enumerate(codes) if not _edited(other, code)), len(codes))
    if index == len(codes):
        codes.append(code)
    summary.code = chr(ord("A") + index % 26) * (index // 26 + 1)
    summary.edited = _edited(codes[0], code)


def _edited(before: Code, after: Code) -> list[str]:
    """Only a run that used the toolbox has a copy of it. Lacking one is no edit."""
    edited = edited_files(before, after)
    return [name for name in edited if not name.startswith("gptlet/toolbox/") or (name in before and name in after)]


def _experiment(run: RunSummary) -> str:
    """All that its command said but the seed. What gptlet chose for a budget in minutes varies with the machine."""
    names = {*run.given, *BUDGET, *EXECUTION} - {"seed", "text", "val", "micro_batch_size", *WATCHING}
    said = {
        name: run.settings.get(name) for name in sorted(names) if run.settings.get(name) != TRAIN_DEFAULTS.get(name)
    }
    return repr((run.code, run.extended_at, run.settings["text"][0], run.settings["val"][0], said))


def _add_seeds(summaries: list[RunSummary]) -> None:
    experiments: dict[str, dict[int, RunSummary]] = {}
    for run in summaries:
        if run.val_loss is not None and run.val_bits_per_byte is not None:
            experiments.setdefault(_experiment(run), {}).setdefault(run.settings["seed"], run)
    for runs in (list(by_seed.values()) for by_seed in experiments.values() if len(by_seed) > 1):
        seeds: dict[str, Any] = {"runs": [run.run for run in runs]}
        for key in ("val_loss", "val_bits_per_byte"):
            values = [getattr(run, key) for run in runs]
            seeds[key] = {"mean": statistics.mean(values), "std": statistics.stdev(values)}
        for run in runs:
            run.seeds = seeds


def _keep_what_differs(summaries: list[RunSummary], configs: dict[str, dict[str, Any]]) -> None:
    for name in dict.fromkeys(name for summary in summaries for name in summary.settings):
        values = [summary.settings.pop(name, configs[summary.run].get(name)) for summary in summaries]
        compared = values
        if name in ("text", "val"):  # which is the same wherever it lies, if its hash is
            compared = [text_hash for text_hash, _ in values]
            values = [list(paths) for _, paths in values]
        if len(set(map(repr, compared))) > 1:
            for summary, value in zip(summaries, values, strict=True):
                summary.settings[name] = value


def training_facts(model: str) -> dict[str, object]:
    """What a model card says of a MODEL's training. It names no text and no local path."""
    folder = user_path(model)
    run = run_of(folder)
    kept = kept_figures(folder)
    if not (run and "step" in kept):
        return {"base_model": _hub_id(model)}
    settings, _ = read_any_run(run)
    step, base = int(kept["step"]), _hub_id(settings.get("init", ""))
    tokens = next((row.get("token_count", 0) for row in read_rows(run) if row["step"] == step), 0)
    facts: dict[str, object] = {
        "base_model": base,
        "Started from": base or ("another model" if "init" in settings else "random weights"),
        "Trained for": f"{step:,} steps, {count(tokens)} tokens",
    }
    for name in RECIPE:
        if name in settings and (name != "muon_lr" or settings.get("optimizer") == "muon"):
            facts[name.replace("_", " ").capitalize()] = settings[name]
    if "val_loss" in kept:
        facts["Validation loss, in nats a token"] = f"{float(kept['val_loss']):.3f}"
    if "val_bits_per_byte" in kept:
        facts["Validation bits per byte"] = f"{float(kept['val_bits_per_byte']):.3f}"
    return facts


def _hub_id(name: str) -> str | None:
    name = SHORT_NAMES.get(name, name)
    return name if HUB_ID.fullmatch(name) and not Path(name).exists() else None
