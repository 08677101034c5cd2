"""What to use in place of nanoGPT's flags."""

from collections.abc import Iterator
from contextlib import contextmanager

from gptlet.errors import Error
from gptlet.flags import UnknownSettings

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
def with_hints() -> Iterator[None]:
    """Around the reading of flags or of a config."""
    try:
        yield
    except UnknownSettings as error:
        names = [spelt.lstrip("-").replace("-", "_") for spelt in error.names]
        answers = [f"For --{name} use {INSTEAD[name]}." for name in names if name in INSTEAD]
        raise Error(f"{error}\n{' '.join(answers) or '--help lists them.'}") from None
