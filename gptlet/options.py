"""Check options against their dataclass, whether they came from flags, a file or keywords."""

import difflib
import numbers
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from gptlet.errors import Error

Precision = Literal["auto", "float32", "bfloat16", "float16"]
# What people bring from nanoGPT, and what to use instead. The nearest spelling is often another thing.
INSTEAD = {
    "dataset": "the text itself, as TEXT",
    "block_size": "--context",
    "gradient_accumulation_steps": "--batch-size, which counts a whole step's sequences",
    "max_iters": "--steps",
    "warmup_iters": "--warmup",
    "learning_rate": "--optimizer adamw --lr",
    "eval_interval": "--eval-every",
    "eval_iters": "--eval-tokens, which counts tokens and not batches",
    "eval_only": "gptlet eval",
    "init_from": "--init MODEL to fine-tune, the same command to resume, or --model to sample",
    "resume": "the same command as before",
    "out_dir": "--out to train, or --model to sample",
    "dtype": "--precision",
    "start": "the words themselves, as PROMPT",
    **dict.fromkeys(("wandb_log", "wandb_project"), "--wandb PROJECT"),
    **dict.fromkeys(("min_lr", "decay_lr", "lr_decay_iters", "log_interval", "always_save_checkpoint"), "nothing"),
    **dict.fromkeys(("bias", "backend", "wandb_run_name"), "nothing"),
}


def option(default: Any = None, least: float | None = None, most: float | None = None) -> Any:
    """A field with limits. With no default it is None until gptlet chooses a value."""
    return field(default=default, metadata={"least": least, "most": most})


@dataclass(frozen=True)
class ModelSettings:
    """The options of every command that opens a model."""

    model: str = option()
    """A run, a GPT-2 folder, a hub id, gpt2, distilgpt2, ... Unset: the newest run under runs/."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    precision: Precision = "auto"
    """auto is the fastest that leaves the results alone."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggestion(names: list[str], known: Collection[str], spell: Callable[[str], str] = str) -> str:
    """What the first of `names`, which is unknown, may have meant. nanoGPT's come in crowds, so all are answered."""
    if names[0] in INSTEAD:
        return "\n" + " ".join(f"For {spell(name)} use {INSTEAD[name]}." for name in names if name in INSTEAD)
    close = difflib.get_close_matches(names[0], known, n=1)
    return f" Did you mean {spell(close[0])}?" if close else ""


def checked(kind: type, given: Mapping[str, Any], file: object = None) -> dict[str, Any]:
    """Return `given` with plain values of the right types. None means unset, and is dropped."""
    known = {each.name: each for each in fields(kind)}
    result = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in known:
            hint = suggestion([name], known) or f" There are: {', '.join(known)}."
            raise Error(f"{f'{file}: ' if file else ''}there is no setting {key!r}.{hint}")
        if value is None:
            continue
        label = f"{file}: {key}" if file else flag(name)
        result[name] = _convert(known[name].type, value, label)
        least, most = known[name].metadata.get("least"), known[name].metadata.get("most")
        if least is not None and result[name] < least:
            raise Error(f"{label} must be at least {least:,}, not {value}.")
        if most is not None and result[name] > most:
            raise Error(f"{label} must be at most {most:,}, not {value}.")
    return result


def _convert(kind: Any, value: Any, label: str) -> Any:
    if isinstance(value, str) and kind in (int, float):  # "3", or 1e3 for a whole number
        with suppress(ValueError):
            value = int(value) if value.isdigit() else float(value)
    number = isinstance(value, numbers.Real) and not isinstance(value, bool) and value - value == 0  # finite
    if get_origin(kind) is tuple:
        values = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(str, each, label) for each in values)
    if get_origin(kind) is Literal and str(value).lower() in get_args(kind):
        return value.lower()
    if kind is str and (isinstance(value, str | os.PathLike) or type(value).__name__ == "device"):
        return str(value)
    if kind is bool and isinstance(value, bool):
        return value
    if (kind is float and number) or (kind is int and number and value == int(value)):
        return kind(value)
    names = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}
    wanted = names.get(kind) or "one of " + ", ".join(get_args(kind))
    raise Error(f"{label} must be {wanted}, not {value!r:.60}.")
