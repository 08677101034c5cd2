"""The settings of training and sampling. A field is a flag, and its docstring is that flag's help."""

import math
import re
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

from gptlet.errors import require
from gptlet.model.config import GPTConfig

Precision = Literal["auto", "float32", "bfloat16", "float16"]

# On resume the budget may grow, and execution flags may change. All the rest must stay the same.
BUDGET = ("minutes", "steps", "epochs", "tokens")
WATCHING = ("prompt", "sample_every", "save_every", "keep_every", "wandb", "wandb_model")  # these change no result
EXECUTION = (
    *("device", "precision", "compile", "micro_batch_size", "activation_checkpointing"),
    *("cpu_matmul", "eval_every", *WATCHING),
)
NOT_STORED = ("out", "config", "dry_run")
# Every other field of GPTConfig is a model option, which Settings inherits with its default.
SHAPE = ("vocab_size", "context", "n_layer", "n_head", "n_embd", "dropout")
MODEL_OPTIONS = tuple(each.name for each in fields(GPTConfig) if each.init and each.name not in SHAPE)


def option(default: Any = None, minimum: float | None = None, maximum: float | None = None) -> Any:
    """A field with limits. With no default it is None until gptlet chooses a value."""
    return field(default=default, metadata={"minimum": minimum, "maximum": maximum})


def values_of(kind: type, settings: object) -> dict[str, Any]:
    """Those of `settings` that are fields of the dataclass `kind`."""
    return {each.name: getattr(settings, each.name) for each in fields(kind) if each.init}


@dataclass(frozen=True)
class ReadSettings:
    text: tuple[str, ...] = ()
    """Files, folders, globs, URLs, hf:NAME[:CONFIG], or a prepared folder."""
    encoding: str = option()
    """The files' encoding, such as latin-1. Unset: UTF-8, or else a guess that is named."""
    field: tuple[str, ...] = ()
    """The column or key that holds a record's text, such as messages.content. Of pairs, the last is the answer."""
    ignore_other_fields: bool = False
    """Of pairs, leave out fields of unusual names, even if they hold sentences."""
    form: Literal["auto", "text", "lines", "pairs"] = "auto"
    """lines: each line is an item to write whole. pairs: learn to answer. auto: pairs if they plainly are, or text."""
    split: str = option()
    """The split of a dataset. Unset: train for training, test for evaluation."""
    max_tokens: int = option(minimum=1)
    """Stop reading after this many tokens."""


@dataclass(frozen=True)
class TextSettings(ReadSettings):
    val: tuple[str, ...] = ()
    """Validation text. Unset: blocks from all over TEXT are held out."""
    val_fraction: float = option(minimum=0, maximum=0.5)
    """The share of TEXT to hold out, up to 10 MB. Unset: a folder's valid files, or 0.05, or none of a few examples."""
    allow_overlap: bool = False
    """Train on text that the validation text has too, and on a folder's valid and test files."""
    tokenizer: str = "auto"
    """auto (learned from the text), bytes, gpt2, or any model whose tokenizer to use."""
    vocab_size: int = option(minimum=257, maximum=2**18)
    """How many tokens the auto tokenizer learns. Unset: sized to the text."""

    def __post_init__(self) -> None:
        require(
            self.vocab_size is None or self.tokenizer == "auto",
            f"--vocab-size is for a learned tokenizer, but that of {self.tokenizer} has its own "
            "size. Leave --vocab-size out.",
        )


@dataclass(frozen=True)
class Settings(TextSettings, GPTConfig):
    """Train a GPT-2 on TEXT, or with no TEXT on Python's language reference.

    What you leave unset is chosen for the text and the budget. The same command resumes a run.
    """

    out: str = option()
    """The run folder. Unset: the runs/NAME that this same command started, or else a new one."""
    config: str = option()
    """A preset (gpu-small, gpt2-124m, ...) or a TOML file of settings. Flags beat it."""
    init: str = option()
    """Fine-tune this model: gpt2, distilgpt2, a hub id or a folder."""
    add_token: tuple[str, ...] = ()
    """With --init: make this string one token, which the model learns."""
    minutes: float = option(minimum=0.001, maximum=10**7)
    """Train for this long in all. Unset: 2, or 10 with --init."""
    steps: int = option(minimum=1, maximum=10**12)
    """Train for this many steps in all, instead. This is exactly repeatable, as are the next two."""
    epochs: float = option(minimum=1e-9, maximum=10**6)
    """Or for this many passes over the training text."""
    tokens: int = option(minimum=1, maximum=10**15)
    """Or on this many tokens, such as 1e9."""
    max_epochs: int = option(minimum=1)
    """With --minutes, stop after this many passes over the text. Unset: 40, or in a fine-tune 5, and 15 of pairs."""

    n_layer: int = option(minimum=1, maximum=1000)
    """Transformer blocks."""
    n_head: int = option(minimum=1, maximum=1000)
    """Attention heads in each block."""
    n_embd: int = option(minimum=2, maximum=10**5)
    """The width of the model: a multiple of --n-head."""
    context: int = option(minimum=2, maximum=2**20)
    """How many tokens the model sees at once."""
    dropout: float = option(minimum=0, maximum=0.9)
    """Dropout on the embeddings and on what each block adds to them."""
    initial_weights: Literal["quick", "classic"] = "quick"
    """quick starts the embeddings from the text's own statistics. classic is GPT-2's: normal at 0.02."""

    batch_size: int = option(minimum=1, maximum=2**20)
    """Sequences in each optimizer step, over all processes."""
    micro_batch_size: int = option(minimum=1)
    """Sequences in each forward pass. Unset: as many as fit."""
    optimizer: Literal["muon", "adamw"] = option()
    """Unset: muon (with AdamW for embeddings and vectors), or adamw to fine-tune a large model."""
    lora: int = option(minimum=0, maximum=4096)
    """With --init: train only a change of this rank to each matrix (LoRA). 0 is off. Unset: where it helps."""
    lr: float = option(minimum=0, maximum=10**6)
    """AdamW's peak learning rate."""
    position_lr: float = option(minimum=0, maximum=10**6)
    """AdamW's peak learning rate for the position embeddings. Unset: a fifth of --lr after a quick start."""
    new_token_lr: float = option(minimum=0, maximum=10**6)
    """With --init: AdamW's peak learning rate for added tokens, whose embeddings are never frozen."""
    freeze_embeddings: bool = option()
    """Do not train the token embeddings, which are also the head. Unset: with LoRA, and in a short fine-tune."""
    match_frequencies: bool = option()
    """With --init: first fit the head to how common each token is in the text. Unset: only in a short fine-tune."""
    muon_lr: float = option(minimum=0, maximum=10**6)
    """Muon's peak learning rate."""
    muon_momentum: float = option(minimum=0, maximum=0.999)
    """Muon's Nesterov momentum."""
    beta1: float = option(minimum=0, maximum=0.999)
    """The decay of AdamW's mean gradient."""
    beta2: float = option(minimum=0, maximum=0.99999)
    """The decay of AdamW's mean squared gradient."""
    weight_decay: float = option(minimum=0, maximum=100)
    """Decoupled weight decay, on matrices only."""
    embedding_decay: float = option(minimum=0, maximum=100)
    """The token embeddings' own weight decay. Unset: more for a text that repeats, or --weight-decay if given."""
    schedule: Literal["wsd", "cosine", "constant"] = "wsd"
    """The learning rate after the warm-up. wsd holds it, and lowers it in a line over the last 70% of the budget."""
    min_lr: float = option(0.0, minimum=0)
    """Where --lr's decay ends. Every other learning rate decays by the same factor."""
    warmup: float = option(0.02, minimum=0)
    """The warm-up: a share of the budget if below 1, else a number of steps."""
    grad_clip: float = option(1.0, minimum=0)
    """The largest norm of the gradient; 0 turns clipping off."""
    seed: int = option(0, minimum=0, maximum=2**63 - 1)
    """Decides the initial weights, the order of the text and dropout."""

    keep: Literal["best", "last"] = option()
    """The model to keep. Unset: the best by validation loss, or the last if only a few examples are held out."""
    eval_tokens: int = option(minimum=1)
    """Score at most this many validation tokens. Unset: all, unless that would eat the budget."""
    eval_every: int = option(minimum=1)
    """Steps between evaluations. Unset: up to 10 in a run, more in a long one."""
    save_every: int = option(minimum=1)
    """Steps between checkpoints. One is also saved every 1 to 5 minutes."""
    keep_every: int = option(minimum=1)
    """Also keep the model of every Nth step, in RUN/checkpoints/step-N."""
    prompt: tuple[str, ...] = ()
    """Show how the model continues, or answers, this text as it trains."""
    sample_every: int = option(minimum=1)
    """Steps between those samples. Unset: a few times in a run."""
    wandb: str = option()
    """Log to this Weights & Biases project: PROJECT or ENTITY/PROJECT."""
    wandb_model: bool = False
    """Upload the kept model to wandb when the run is finished, as gptlet export writes it."""

    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    precision: Precision = "auto"
    """auto is bfloat16 where native, float16 on older GPUs, and else float32."""
    cpu_matmul: Literal["blas", "onednn", "bfloat16"] = option()
    """A CPU's matrix products: float32 by either library, or bfloat16. Unset: by the processor and width."""
    compile: bool = option()
    """Use torch.compile. Unset: on CUDA, for a run of about 5 minutes or more, where its compilers are installed."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass: slower, in far less memory."""
    dry_run: bool = False
    """Print the plan and stop."""

    def __post_init__(self) -> None:
        super().__post_init__()
        budgets = [f"--{name}" for name in BUDGET if getattr(self, name)]
        require(len(budgets) < 2, f"give one budget: {' or '.join(budgets[:2])}, not both.")
        require(
            self.lr is None or self.min_lr <= self.lr,
            f"--min-lr ({self.min_lr}) is above the peak learning rate, --lr ({self.lr}). Lower it, or raise --lr.",
        )
        require(
            not self.wandb or re.fullmatch(r"([^/]+/)?[^/\\#?%:]{1,128}", self.wandb),
            "--wandb takes PROJECT or ENTITY/PROJECT, and wandb allows none of \\ # ? % : in a project's name.",
        )
        require(
            not (self.n_embd and self.n_head and self.n_embd % self.n_head),
            f"--n-embd ({self.n_embd}) must be divisible by --n-head ({self.n_head}). Change one.",
        )

    @property
    def budget(self) -> dict[str, float]:
        given = {name: getattr(self, name) for name in BUDGET if getattr(self, name)}
        return given or {"minutes": 10.0 if self.init else 2.0}

    def pass_size(self, world_size: int) -> int:
        """The most sequences in one forward pass."""
        return min(self.micro_batch_size, math.ceil(self.batch_size / world_size))

    def model_config(self, vocab_size: int) -> GPTConfig:
        values: dict[str, Any] = values_of(GPTConfig, self) | {"vocab_size": vocab_size}
        return GPTConfig(**values)


DEFAULTS = asdict(Settings())


def fill(settings: Settings, **chosen: object) -> Settings:
    """What is set already stays."""
    unset = {name: value for name, value in chosen.items() if getattr(settings, name) is None}
    return replace(settings, **unset)  # type: ignore[arg-type]


def rounded(value: float) -> float:
    """To two digits, as a person would choose a setting."""
    return float(f"{value:.2g}")


@dataclass(frozen=True)
class PrepareFlags(TextSettings):
    """Tokenize TEXT once, into a folder that is then a TEXT itself."""

    out: str = option()
    """Where to write. Unset: data/NAME."""


@dataclass(frozen=True)
class ModelSettings:
    """The options of every command that opens a model."""

    model: str = option()
    """A run, a GPT-2 folder, a hub id, gpt2, nanoGPT's ckpt.pt, ... Unset: the run trained last."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    precision: Precision = "auto"
    """auto is the fastest that leaves the results alone."""
    tokenizer: str = option()
    """For a model that has no tokenizer files: a model whose tokenizer to use."""


@dataclass(frozen=True)
class EvalSettings(ReadSettings):
    task: Literal["text", "lambada", "hellaswag"] = "text"
    """What TEXT holds."""
    limit: int = option(minimum=1, maximum=10**12)
    """Score only this many examples or, of a text, windows of the model's context."""


@dataclass(frozen=True)
class SampleSettings:
    max_new_tokens: int = option(200, minimum=0)
    """The most tokens to add to each prompt."""
    min_new_tokens: int = option(0, minimum=0)
    """No sample ends, by end-of-text or --stop, within this many tokens."""
    num_samples: int = option(1, minimum=1, maximum=100_000)
    """How many continuations of each prompt."""
    seed: int = option(minimum=0, maximum=2**63 - 1)
    """The same seed gives the same text. Unset: new text every time."""
    temperature: float = option(0.8, minimum=0, maximum=10**6)
    """Lower is safer, and 0 always takes the likeliest token."""
    top_k: int = option(0, minimum=0)
    """Draw from only this many of the likeliest tokens; 0 is all."""
    top_p: float = option(1.0, minimum=0, maximum=1)
    """Draw from the fewest tokens whose probabilities add up to this."""
    min_p: float = option(0.0, minimum=0, maximum=1)
    """Leave out tokens under this share of the top token's probability."""
    repetition_penalty: float = option(1.0, minimum=0.001, maximum=10**6)
    """Above 1, tokens that are already in the text get less likely."""
    stop: tuple[str, ...] = ()
    r"""End a sample just before this string; \n is a newline."""
    raw: bool = False
    """Continue the prompt as it is, without the model's template for questions or its own sampling settings."""
    system: str = option()
    """For a model of conversations: the system prompt. Unset: the one that all of its examples had."""
    cache: bool = True
    """Keep earlier tokens' keys and values. With --no-cache they are computed again for each new token."""

    def __post_init__(self) -> None:
        require(all(self.stop), "--stop cannot be empty: every sample would end at once.")
        require(self.min_new_tokens <= self.max_new_tokens, "--min-new-tokens is above --max-new-tokens. Raise that.")


def require_few_enough(prompt_count: int, settings: SampleSettings) -> None:
    total = prompt_count * settings.num_samples
    require(total <= 10**6, f"{total:,} samples are past the limit of 1,000,000 at a time. Lower --num-samples.")


@dataclass(frozen=True)
class SampleFlags(SampleSettings, ModelSettings):
    """Continue each PROMPT. With none, a terminal is asked for prompts until Ctrl-D."""

    prompt: tuple[str, ...] = ()
    """Text to continue. Several run in batches, and - reads one from standard input."""
    compile: bool = False
    """On a GPU, decode with torch.compile and CUDA graphs. It starts slowly."""
    copied: bool = False
    """Say how much of each sample is verbatim from the run's training text, in spans of 50 characters or more."""
    json: bool = False
    """Print a line of JSON for each sample: prompt, text, token_ids and finish."""
