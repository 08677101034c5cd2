"""The settings of training, preparing and sampling. A field is a flag, and the comment beside it is its help."""

import math
import re
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

from gptlet.errors import Error, require
from gptlet.model.config import GPTConfig

Precision = Literal["auto", "float32", "bfloat16", "float16"]

# When a run resumes, its BUDGET may grow and its EXECUTION may change. All the rest must stay the same.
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
    """A field with limits. With no default it is None until gptlet chooses a value."""
    return field(default=default, metadata={"low": low, "high": high})


@dataclass(frozen=True)
class ReadSettings:
    text: tuple[str, ...] = ()  # A text file, which may be compressed, or a prepared folder.
    encoding: str = option()  # The text's encoding, such as latin-1. Unset: UTF-8, or else a guess that is named.
    max_tokens: int = option(1)  # Stop reading after this many tokens.


@dataclass(frozen=True)
class TextSettings(ReadSettings):
    val: tuple[str, ...] = ()  # Validation text. Unset: blocks from all over TEXT are held out.
    val_fraction: float = option(0, 0.5)  # The share of TEXT to hold out, up to 10 MB. Unset: 0.05.
    allow_overlap: bool = False  # Do not look for lines that the training text and the validation text share.
    tokenizer: str = "auto"  # auto (learned from the text), bytes, gpt2, or any model whose tokenizer to use.
    vocab_size: int = option(257, 2**18)  # How many tokens the auto tokenizer learns. Unset: sized to the text.

    def __post_init__(self) -> None:
        if self.vocab_size and self.tokenizer != "auto":
            raise Error(f"the tokenizer of {self.tokenizer} has its own size. Leave --vocab-size out.")


@dataclass(frozen=True)
class Settings(TextSettings, GPTConfig):
    """Train a GPT-2 on TEXT, or with no TEXT on Python's language reference.

    What you leave unset is chosen for the text and the budget. The same command resumes a run.
    """

    out: str = option()  # The run folder. Unset: the runs/NAME that this same command started, or else a new one.
    config: str = option()  # A preset (gpu-small, gpt2-124m, ...) or a TOML file of settings. Flags beat it.
    init: str = option()  # Fine-tune this model: gpt2, distilgpt2, a hub id or a folder.
    minutes: float = option(0.001, 10**7)  # Train for this long in all. Unset: 2, or 10 with --init.
    steps: int = option(1, 10**12)  # Or for this many steps. This is exactly repeatable, as are the next two.
    epochs: float = option(1e-9, 10**6)  # Or for this many passes over the training text.
    tokens: int = option(1, 10**15)  # Or on this many tokens, such as 1e9.
    max_epochs: int = option(1)  # With --minutes, stop after this many passes. Unset: 40, or fewer in a fine-tune.

    n_layer: int = option(1, 1000)  # Transformer blocks.
    n_head: int = option(1, 1000)  # Attention heads in each block.
    n_embd: int = option(2, 10**5)  # The width of the model: a multiple of --n-head.
    context: int = option(2, 2**20)  # How many tokens the model sees at once.
    dropout: float = option(0, 0.9)  # Dropout on the embeddings and on what each block adds to them.
    initial_weights: Literal["quick", "classic"] = "quick"  # quick fits the embeddings to the text. classic is GPT-2's.

    batch_size: int = option(1, 2**20)  # Sequences in each optimizer step, over all processes.
    micro_batch_size: int = option(1)  # Sequences in each forward pass. Unset: as many as fit.
    optimizer: Literal["muon", "adamw"] = option()  # Unset: muon, or adamw to fine-tune a large model.
    lora: int = option(0, 4096)  # With --init: train only a change of this rank to each matrix (LoRA). 0 is off.
    lr: float = option(0, 10**6)  # AdamW's peak learning rate. From scratch, unset rates move along with it.
    position_lr: float = option(0, 10**6)  # The position embeddings' own. Unset: a fifth of --lr after a quick start.
    freeze_embeddings: bool = option()  # Do not train the token embeddings. Unset: with LoRA, or in a short fine-tune.
    match_frequencies: bool = option()  # With --init: first fit the head to how common each token is in the text.
    muon_lr: float = option(0, 10**6)  # Muon's peak learning rate, for the blocks' matrices.
    muon_momentum: float = option(0, 0.999)  # Muon's Nesterov momentum.
    beta1: float = option(0, 0.999)  # The decay of AdamW's mean gradient.
    beta2: float = option(0, 0.99999)  # The decay of AdamW's mean squared gradient.
    weight_decay: float = option(0, 100)  # Decoupled weight decay, on matrices only.
    embedding_decay: float = option(0, 100)  # The token embeddings' own. Unset: more for a text that repeats.
    schedule: Literal["wsd", "cosine", "constant"] = "wsd"  # wsd holds the rate, and lowers it over the last 70%.
    min_lr: float = option(0, default=0.0)  # Where --lr's decay ends. Every other rate decays by the same factor.
    warmup: float = option(0, default=0.02)  # The warm-up: a share of the budget if below 1, else a number of steps.
    grad_clip: float = option(0, default=1.0)  # The largest norm of the gradient; 0 turns clipping off.
    seed: int = option(0, 2**63 - 1, default=0)  # Decides the initial weights, the order of the text and dropout.

    keep: Literal["best", "last"] = option()  # The model to keep. Unset: the best, or with little held out the last.
    eval_tokens: int = option(1)  # Score at most this many validation tokens. Unset: all that the budget can afford.
    eval_every: int = option(1)  # Steps between evaluations. Unset: up to 10 in a run, more in a long one.
    save_every: int = option(1)  # Steps between checkpoints. One is also saved about once a minute.
    keep_every: int = option(1)  # Also keep the model of every Nth step, in RUN/checkpoints/step-N.
    prompt: tuple[str, ...] = ()  # Show how the model continues this text as it trains.
    sample_every: int = option(1)  # Steps between those samples. Unset: a few times in a run.
    wandb: str = option()  # Log to this Weights & Biases project: PROJECT or ENTITY/PROJECT.

    device: str = "auto"  # auto, cpu, cuda, cuda:N or mps.
    precision: Precision = "auto"  # auto is bfloat16 where native, float16 on older GPUs, and else float32.
    cpu_matmul: Literal["blas", "onednn", "bfloat16"] = option()  # How a CPU multiplies matrices. Unset: the fastest.
    compile: bool = option()  # Use torch.compile. Unset: on CUDA, for a run of about 5 minutes or more.
    activation_checkpointing: bool = False  # Recompute activations in the backward pass: slower, in far less memory.
    dry_run: bool = False  # Print the plan and stop.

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
    """Tokenize TEXT once, into a folder that is then a TEXT itself."""

    out: str = option()  # Where to write. Unset: data/NAME.


@dataclass(frozen=True)
class ModelSettings:
    model: str = option()  # A run, gpt2, distilgpt2, or another GPT-2. Unset: the run that was trained last.
    device: str = "auto"  # auto, cpu, cuda, cuda:N or mps.
    precision: Precision = "auto"  # auto is float16 where that is faster. float32 matches other tools exactly.


@dataclass(frozen=True)
class DrawSettings:
    max_new_tokens: int = option(0, default=200)  # The most tokens to add to each prompt.
    min_new_tokens: int = option(0, default=0)  # No sample ends, by end-of-text or --stop, within this many tokens.
    num_samples: int = option(1, 100_000, default=1)  # How many continuations of each prompt.
    seed: int = option(0, 2**63 - 1)  # The same seed gives the same text. Unset: new text every time.
    temperature: float = option(0, 10**6, default=0.8)  # Lower is safer, and 0 always takes the likeliest token.
    top_k: int = option(0, default=0)  # Draw from only this many of the likeliest tokens; 0 is all.
    top_p: float = option(0, 1, default=1.0)  # Draw from the fewest tokens whose probabilities add up to this.
    min_p: float = option(0, 1, default=0.0)  # Leave out tokens under this share of the top token's probability.
    repetition_penalty: float = option(0.001, 10**6, default=1.0)  # Above 1, tokens in the text get less likely.
    stop: tuple[str, ...] = ()  # End a sample just before this string; \n is a newline.
    cache: bool = True  # Keep earlier tokens' keys and values, and do not compute them again for each new token.

    def __post_init__(self) -> None:
        require(all(self.stop), "--stop cannot be empty: every sample would end at once.")
        require(self.min_new_tokens <= self.max_new_tokens, "--min-new-tokens is above --max-new-tokens. Raise that.")


@dataclass(frozen=True)
class SampleSettings(DrawSettings, ModelSettings):
    """Continue each PROMPT."""

    prompt: tuple[str, ...] = ()  # Text to continue. Several run in batches, and - reads one from standard input.
    json: bool = False  # Print a line of JSON for each sample: prompt, text, token_ids and finish.


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def values_of(kind: type, settings: object) -> dict[str, Any]:
    """Those of `settings` that are fields of the dataclass `kind`."""
    return {each.name: getattr(settings, each.name) for each in fields(kind) if each.init}


DEFAULTS = asdict(Settings())
S = TypeVar("S", bound=Settings)  # in a signature: these settings or a subclass, and the same kind throughout


def fill(settings: S, **chosen: object) -> S:
    """Give values to settings that are still None. What is set already stays."""
    unset = {name: value for name, value in chosen.items() if getattr(settings, name) is None}
    return replace(settings, **unset)  # type: ignore[arg-type]


def overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Merge settings, with `above` winning. Its budget, such as --steps, also removes any other, such as --minutes."""
    displaced = BUDGET if above.keys() & BUDGET else ()
    return {name: value for name, value in below.items() if name not in displaced} | above
