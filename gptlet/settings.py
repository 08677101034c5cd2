"""The settings of training, preparing and sampling.

Each field is a command-line flag, and the comment beside it is its --help text. A comment that ends in a colon is a
heading in --help.
"""

import math
import re
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

from gptlet.errors import Error, require
from gptlet.model.config import GPTConfig

Precision = Literal["auto", "float32", "bfloat16", "float16"]

# When a run resumes, its BUDGET may grow and its EXECUTION settings may change. All others must stay the same.
BUDGET = ("minutes", "steps", "epochs", "tokens")
WATCHING = ("prompt", "sample_every", "save_every", "keep_every", "wandb")  # these change no result
EXECUTION = (
    *("device", "precision", "compile", "micro_batch_size", "activation_checkpointing"),
    *("cpu_matmul", "eval_every", *WATCHING),
)
NOT_STORED = ("out", "config", "dry_run")
# Every other field of GPTConfig is a model option, which Settings inherits with its default.
SHAPE = ("vocab_size", "context", "n_layer", "n_head", "n_embd", "dropout")
MODEL_OPTIONS = tuple(each.name for each in fields(GPTConfig) if each.init and each.name not in SHAPE)


def option(low: float | None = None, high: float | None = None, default: Any = None) -> Any:
    """A dataclass field with a lowest and a highest value. With no default it is None until gptlet chooses one."""
    return field(default=default, metadata={"low": low, "high": high})


@dataclass(frozen=True)
class ReadSettings:
    text: tuple[str, ...] = ()  # A text file, which may be compressed, or a prepared folder.

    # Reading the text:
    encoding: str = option()  # The text's encoding, such as latin-1. Unset: UTF-8, or else a guess, which is printed.
    max_tokens: int = option(1)  # Stop reading after this many tokens.


@dataclass(frozen=True)
class TextSettings(ReadSettings):
    # Validation text:
    val: tuple[str, ...] = ()  # Validate on this text. Unset: blocks from all over TEXT are held out.
    val_fraction: float = option(0, 0.5)  # The share of TEXT to hold out, up to 10 MB. Unset: 0.05.
    allow_overlap: bool = False  # Do not look for lines that the training text and the validation text share.

    # Tokenizer:
    tokenizer: str = "auto"  # auto (BPE, learned from the text), bytes, gpt2, or a model or prepared folder.
    vocab_size: int = option(257, 2**18)  # The auto tokenizer's size, 257 to 262,144. Unset: sized to the text.

    def __post_init__(self) -> None:
        if self.vocab_size and self.tokenizer != "auto":
            raise Error(f"the tokenizer of {self.tokenizer} has its own size. Leave --vocab-size out.")


@dataclass(frozen=True)
class Settings(TextSettings, GPTConfig):
    """Train a GPT-2 on TEXT, or with no TEXT on Python's language reference.

    What you leave unset is chosen for the text and the budget. The same command resumes a run.
    """

    MOST_USED = ("minutes", "steps", "init", "out", "n_layer", "n_embd", "context", "batch_size", "lr", "wandb")

    # The run:
    out: str = option()  # The run folder. Unset: the runs/NAME that this same command started, or else a new one.
    config: str = option()  # A preset (gpu-small, gpt2-124m, ...) or a TOML file of settings. Flags override it.
    seed: int = option(0, 2**63 - 1, default=0)  # Decides the initial weights, the order of the text and dropout.
    keep: Literal["best", "last"] = option()  # The model to keep. Unset: best, or last if little text is held out.
    eval_tokens: int = option(1)  # Score at most this many validation tokens. Unset: what fits in 5% of the budget.
    dry_run: bool = False  # Print the plan and stop.

    # Budget, in place of --minutes or --steps:
    minutes: float = option(0.001, 10**7)  # Train this long, not counting start-up. Unset: 2, or 10 with --init.
    steps: int = option(1, 10**12)  # Train for this many steps instead. Such a run is exactly repeatable.
    epochs: float = option(1e-9, 10**6)  # Train for this many passes over the training text. Exactly repeatable.
    tokens: int = option(1, 10**15)  # Train on this many tokens, such as 1e9. Exactly repeatable.
    max_epochs: int = option(1)  # With --minutes, stop after this many passes. Unset: 40, or fewer in a fine-tune.

    # Model:
    n_layer: int = option(1, 1000)  # The number of transformer blocks.
    n_head: int = option(1, 1000)  # The number of attention heads in each block. Unset: it follows the width.
    n_embd: int = option(2, 10**5)  # The width of the model: a multiple of --n-head.
    context: int = option(2, 2**20)  # How many tokens the model sees at once.
    dropout: float = option(0, 0.9)  # Dropout on the embeddings and each block's two outputs, not on attention weights.
    initial_weights: Literal["quick", "classic"] = "quick"  # quick fits the embeddings to the text. classic is GPT-2's.

    # Optimizer:
    batch_size: int = option(1, 2**20)  # Sequences in each optimizer step, over all processes.
    optimizer: Literal["muon", "adamw"] = option()  # Unset: muon, or adamw to fine-tune a large model.
    lr: float = option(0, 10**6)  # AdamW's peak learning rate. From scratch, it also scales each rate left unset.
    muon_lr: float = option(0, 10**6)  # Muon's peak learning rate, for the blocks' matrices.
    position_lr: float = option(0, 10**6)  # The position embeddings' peak learning rate. Unset: often --lr / 5.
    muon_momentum: float = option(0, 0.999)  # Muon's Nesterov momentum.
    beta1: float = option(0, 0.999)  # The decay of AdamW's mean gradient.
    beta2: float = option(0, 0.99999)  # The decay of AdamW's mean squared gradient.
    weight_decay: float = option(0, 100)  # Decoupled weight decay, on matrices only. Unset: it grows with the epochs.
    embedding_decay: float = option(0, 100)  # The token embeddings' weight decay. Unset: it grows with the epochs.
    grad_clip: float = option(0, default=1.0)  # The largest norm of the gradient; 0 turns clipping off.

    # Learning rate schedule:
    schedule: Literal["wsd", "cosine", "constant"] = "wsd"  # wsd holds the rate, then lowers it over the last 70%.
    warmup: float = option(0, default=0.02)  # The warm-up: a share of the budget if below 1, else a number of steps.
    min_lr: float = option(0, default=0.0)  # Where --lr's decay ends. Every other rate decays by the same factor.

    # Fine-tuning, with --init:
    init: str = option()  # Fine-tune this model: gpt2, distilgpt2, a hub id or a folder.
    lora: int = option(0, 4096)  # Freeze the matrices, and train LoRA adapters of this rank. 0 turns LoRA off.
    freeze_embeddings: bool = option()  # Do not train the token embeddings. Unset: with LoRA, or in a short fine-tune.
    match_frequencies: bool = option()  # Before training, fit the head to how common each token is in the text.

    # Logging and saving (these may change when a run resumes):
    eval_every: int = option(1)  # Steps between evaluations. Unset: up to 10 in a run, more in a long one.
    save_every: int = option(1)  # Steps between checkpoints. One is also saved about once a minute.
    keep_every: int = option(1)  # Also keep the model of every Nth step, in RUN/checkpoints/step-N.
    prompt: tuple[str, ...] = ()  # The prompt for the samples shown during training. Each adds up to 60 tokens.
    sample_every: int = option(1)  # Steps between those samples. Unset: one after each fifth of the budget.
    wandb: str = option()  # Log to this Weights & Biases project: PROJECT or ENTITY/PROJECT.

    # Hardware and memory (these may change when a run resumes):
    device: str = "auto"  # auto, cpu, cuda, cuda:N or mps.
    precision: Precision = "auto"  # auto is bfloat16 where native, float16 on older GPUs, and else float32.
    micro_batch_size: int = option(1)  # Sequences in each forward pass. Unset: as many as fit in memory.
    activation_checkpointing: bool = False  # Recompute activations in the backward pass: slower, in far less memory.
    compile: bool = option()  # Use torch.compile. Unset: on CUDA, for a run of about 5 minutes or more.
    cpu_matmul: Literal["blas", "onednn", "bfloat16"] = option()  # How a CPU multiplies matrices. Unset: the fastest.

    def __post_init__(self) -> None:
        super().__post_init__()
        budgets = [flag(name) for name in BUDGET if getattr(self, name)]
        require(len(budgets) < 2, f"give one budget: {' or '.join(budgets[:2])}, not both.")
        if self.lr is not None and self.min_lr > self.lr:
            raise Error(f"--min-lr ({self.min_lr}) is above the peak learning rate, --lr ({self.lr}). Lower it.")
        if self.wandb and not re.fullmatch(r"([^/]+/)?[^/\\#?%:]{1,128}", self.wandb):
            raise Error("--wandb takes PROJECT or ENTITY/PROJECT, and wandb allows none of \\ # ? % : in a project.")
        if self.n_embd and self.n_head and self.n_embd % self.n_head:
            raise Error(f"--n-embd ({self.n_embd}) must be divisible by --n-head ({self.n_head}). Change one.")

    @property
    def budget(self) -> dict[str, float]:
        given = {name: getattr(self, name) for name in BUDGET if getattr(self, name)}
        return given or {"minutes": 10.0 if self.init else 2.0}

    def pass_size(self, world_size: int) -> int:
        """The most sequences in one forward pass."""
        return min(self.micro_batch_size, math.ceil(self.batch_size / world_size))

    def model_config(self, vocab_size: int) -> GPTConfig:
        return replace(GPTConfig(**values_of(GPTConfig, self)), vocab_size=vocab_size)


@dataclass(frozen=True)
class PrepareSettings(TextSettings):
    """Tokenize TEXT once, into a folder that `gptlet train` takes as its TEXT."""

    out: str = option()  # Where to write. Only tokens of the same paths are replaced there. Unset: data/NAME.


@dataclass(frozen=True)
class ModelSettings:
    # Model:
    model: str = option()  # A run, gpt2, distilgpt2, or another GPT-2. Unset: the run that was trained last.
    device: str = "auto"  # auto, cpu, cuda, cuda:N or mps.
    precision: Precision = "auto"  # auto is float16 where that is faster. float32 matches other tools exactly.


@dataclass(frozen=True)
class DrawSettings:
    # Number and length of samples:
    num_samples: int = option(1, 100_000, default=1)  # How many continuations of each prompt, up to 1,000,000 in all.
    max_new_tokens: int = option(0, default=200)  # The most tokens to add to each prompt.
    min_new_tokens: int = option(0, default=0)  # No sample ends, by end-of-text or --stop, within this many tokens.
    stop: tuple[str, ...] = ()  # End a sample just before this string; \n is a newline.

    # Drawing a token (as in transformers, and applied in this order):
    repetition_penalty: float = option(0.001, 10**6, default=1.0)  # Above 1, tokens in the text get less likely.
    temperature: float = option(0, 10**6, default=0.8)  # Divides the logits. 0 always takes the likeliest token.
    top_k: int = option(0, default=0)  # Draw from only this many of the likeliest tokens; 0 is all.
    top_p: float = option(0, 1, default=1.0)  # Draw from the fewest tokens whose probabilities add up to this.
    min_p: float = option(0, 1, default=0.0)  # Leave out tokens under this share of the top token's probability.
    seed: int = option(0, 2**63 - 1)  # The same seed, flags and device give the same text. Unset: new text every time.

    # Speed:
    cache: bool = True  # Use the KV cache, so that earlier tokens are not computed again for each new one.

    def __post_init__(self) -> None:
        require(all(self.stop), "--stop cannot be empty: every sample would end at once.")
        require(self.min_new_tokens <= self.max_new_tokens, "--min-new-tokens is above --max-new-tokens. Raise that.")


@dataclass(frozen=True)
class SampleSettings(DrawSettings, ModelSettings):
    """Continue each PROMPT."""

    prompt: tuple[str, ...] = ()  # Text to continue. Several run in batches, and - reads one from standard input.
    json: bool = False  # Print a line of JSON for each sample: prompt, text, token_ids and finish (why it ended).


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def values_of(kind: type, settings: object) -> dict[str, Any]:
    """The values in `settings` whose names are fields of the dataclass `kind`."""
    return {each.name: getattr(settings, each.name) for each in fields(kind) if each.init}


DEFAULTS = asdict(Settings())
S = TypeVar("S", bound=Settings)  # Settings, or a subclass of it


def fill(settings: S, **chosen: object) -> S:
    """Give values to settings that are still None. What is set already stays."""
    unset = {name: value for name, value in chosen.items() if getattr(settings, name) is None}
    return replace(settings, **unset)  # type: ignore[arg-type]


def overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Merge settings, with `above` winning. A budget in `above`, such as --steps, replaces any budget in `below`."""
    displaced = BUDGET if above.keys() & BUDGET else ()
    return {name: value for name, value in below.items() if name not in displaced} | above
