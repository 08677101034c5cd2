"""The toolbox's flags, beside the trainer's. run.toml names one of these only if a run uses it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Literal

from gptlet.errors import Error
from gptlet.flags import UnknownSettings
from gptlet.settings import (
    DrawSettings,
    ModelSettings,
    PrepareSettings,
    ReadSettings,
    SampleSettings,
    Settings,
    TextSettings,
    option,
)


@dataclass(frozen=True)
class ReadFlags(ReadSettings):
    text: tuple[str, ...] = ()  # Files, folders, globs, URLs, hf:NAME[:CONFIG], or a prepared folder.

    # Tables, chats and datasets (toolbox):
    # The column or key that holds a record's text, such as messages.content. For pairs, name the answer last.
    field: tuple[str, ...] = ()
    ignore_other_fields: bool = False  # For pairs: skip fields with unusual names, even if they hold sentences.
    # lines: learn each line as a whole item. pairs: learn to answer. auto: pairs for chats and questions, else text.
    form: Literal["auto", "text", "lines", "pairs"] = "auto"
    split: str = option()  # The split of a dataset. Unset: train for training, test for evaluation.


@dataclass(frozen=True)
class TextFlags(ReadFlags, TextSettings):
    # The share of TEXT to hold out, up to 10 MB. Unset: a folder's valid files, or 0.05, or none of a few examples.
    val_fraction: float = option(0, 0.5)
    # Do not look for lines that training and validation text share, and train on a folder's valid and test files.
    allow_overlap: bool = False


@dataclass(frozen=True)
class TrainFlags(TextFlags, Settings):
    """Train a GPT-2 on TEXT, or with no TEXT on Python's language reference.

    What you leave unset is chosen for the text and the budget. The same command resumes a run.
    """

    # Added tokens and uploads (toolbox):
    add_token: tuple[str, ...] = ()  # With --init: make this string one token, which the model learns.
    # With --init: AdamW's peak learning rate for added tokens, whose embeddings are never frozen.
    new_token_lr: float = option(0, 10**6)
    wandb_model: bool = False  # Upload the kept model to wandb when the run is finished, as gptlet export writes it.


@dataclass(frozen=True)
class PrepareFlags(TextFlags, PrepareSettings):
    """Tokenize TEXT once, into a folder that `gptlet train` takes as its TEXT."""


@dataclass(frozen=True)
class ModelFlags(ModelSettings):
    model: str = option()  # A run, a GPT-2 folder, a hub id, gpt2, nanoGPT's ckpt.pt, ... Unset: the run trained last.

    # Model:
    tokenizer: str = option()  # For a model that has no tokenizer files: a model whose tokenizer to use.


@dataclass(frozen=True)
class EvalFlags(ReadFlags):
    # What to score:
    task: Literal["text", "lambada", "hellaswag"] = "text"  # What TEXT holds.
    limit: int = option(1, 10**12)  # Score only this many examples or, of a text, windows of the model's context.


@dataclass(frozen=True)
class DrawFlags(DrawSettings):
    # Questions and chats (toolbox):
    # Continue the prompt as it is, without the model's template for questions or its own sampling settings.
    raw: bool = False
    # For a model of conversations: the system prompt. Unset: the one that all of its examples had.
    system: str = option()


@dataclass(frozen=True)
class SampleFlags(SampleSettings, DrawFlags, ModelFlags):
    """Continue or answer each PROMPT. With none, a terminal is asked for prompts until Ctrl-D."""

    # Say how much of each sample is verbatim from the run's training text, in spans of 50 characters or more.
    copied: bool = False

    # Speed:
    compile: bool = False  # On a GPU, decode with torch.compile and CUDA graphs. It starts slowly.


@dataclass(frozen=True)
class RunsFlags:
    """Put runs side by side: what differs among them, their kept models' figures, and the mean of those over seeds."""

    run: tuple[str, ...] = ()  # Run folders, or a folder that holds some. Unset: all under runs/.
    plot: str = option()  # Draw their loss curves into this picture (.png, .svg or .pdf).
    metric: str = option()  # With --plot: draw this key of metrics.jsonl, such as grad_norm, in place of the losses.
    json: bool = False  # Print a line of JSON for each run.


@dataclass(frozen=True)
class EvalCommandFlags(EvalFlags, ModelFlags):
    """Score a model on all of TEXT: for a fair figure, one that it was not trained on.

    With no TEXT, a run is scored on its own validation text, and LAMBADA and HellaSwag come from the hub.
    """

    json: bool = False  # Print the figures as one JSON object.


@dataclass(frozen=True)
class ScoreFlags(ModelFlags):
    """Print each SENTENCE's log probability, and the surprisal of each of its words in bits."""

    sentence: tuple[str, ...] = ()  # Text to score. - reads one sentence from each line of standard input.
    json: bool = False  # Print a line of JSON for each: text, token_ids, tokens, logprobs, logprob and words.


@dataclass(frozen=True)
class AttentionFlags(ModelFlags):
    """Show how much each token of PROMPT attends to each earlier one."""

    prompt: tuple[str, ...] = ()  # The text to look at; - reads it from standard input.
    layer: int = option(0)  # Only this layer, counted from 0. Unset: all, which the table averages.
    head: int = option(0)  # Only this head, counted from 0. Unset: all, which the table averages.
    out: str = option()  # Draw a map for each layer and head into this picture (.png, .svg or .pdf).
    json: bool = False  # Print tokens and weights[layer][head][query][key] as JSON.


@dataclass(frozen=True)
class ExportFlags:
    """Write a model for others to use: a folder with a model card, or a GGUF file for llama.cpp and ollama."""

    model: tuple[str, ...] = ()  # A run, or any other model. Unset: the run trained last.
    out: str = option()  # A new folder, or a file whose name ends in .gguf.
    # Of the weights. Unset: float16 in a GGUF file, and float32 in a folder.
    precision: Literal["float16", "float32"] = option()
    # Replace what is at --out, even if it is not an earlier export of this model. A run is never touched.
    force: bool = False
    tokenizer: str = option()  # For a model that has no tokenizer files: a model whose tokenizer to use.


@dataclass(frozen=True)
class CacheFlags:
    """Print where tokens and downloaded texts are cached. GPTLET_CACHE moves it."""

    clear: bool = False  # Delete them. Runs and prepared folders are not touched.


SCRIPT_FLAGS = {"train": TrainFlags, "sample": SampleFlags, "prepare": PrepareFlags}
TRAIN_DEFAULTS = asdict(TrainFlags())
# What to use in place of nanoGPT's flags.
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
