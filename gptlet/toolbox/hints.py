"""What to say of a flag or a setting that gptlet does not have: nanoGPT's, or a slip of the finger."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gptlet.errors import Error
from gptlet.flags import Arguments, UnknownSettings, field_types, read_flags
from gptlet.settings import flag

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
    "wandb_run_name": "the variable WANDB_NAME",
    "decay_lr": "--schedule cosine or --schedule constant",
    "lr_decay_iters": "--steps, since the schedule spans the budget",
    **dict.fromkeys(("log_interval", "always_save_checkpoint", "bias", "backend", "bigram_steps"), "nothing"),
}


@contextmanager
def with_hints(kind: type) -> Iterator[None]:
    """Around the reading of settings of this kind."""
    try:
        yield
    except UnknownSettings as error:
        names = {spelt: spelt.lstrip("-").replace("-", "_") for spelt in error.names}
        answers = [f"For {spelt} use {INSTEAD[name]}." for spelt, name in names.items() if name in INSTEAD]
        known = list(types := field_types(kind))
        if error.names[0].startswith("-"):
            known = [*map(flag, types), *(flag(f"no_{name}") for name in types if types[name] is bool)]
        close = [f"Did you mean {name}?" for name in difflib.get_close_matches(error.names[0], known, n=1)]
        raise Error(f"{error}\n{' '.join(answers or close) or '--help lists them.'}") from None


def read_with_hints(kind: type, arguments: Arguments, command: str, words: str) -> dict[str, Any]:
    with with_hints(kind):
        return read_flags(kind, arguments, command, words)
