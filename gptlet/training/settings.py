"""Every setting of a run. The docstrings are the help of `gptlet train`."""

import math
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gptlet.data.settings import TextSettings
from gptlet.errors import Error, brief, require
from gptlet.files import decoded
from gptlet.options import Precision, checked, option
from gptlet.terminal import note

# On resume the budget may grow, and execution is free. All the rest is the run's identity.
BUDGET = ("minutes", "steps")
EXECUTION = (
    *("device", "precision", "compile", "micro_batch_size", "activation_checkpointing"),
    *("eval_every", "save_every", "wandb"),
)
NOT_STORED = ("out", "config", "dry_run")


@dataclass(frozen=True)
class Settings(TextSettings):
    """Train a GPT-2 on TEXT, or with no TEXT on Python's language reference.

    What you leave unset is chosen for the text and the budget. The same command resumes a run.
    """

    out: str = option()
    """The run folder. Unset: the run under runs/ that matches, or else a new one."""
    config: str = option()
    """A preset (gpu-small, gpt2-124m, ...) or a TOML file of settings. Flags beat it."""
    init: str = option()
    """Fine-tune this model: gpt2, distilgpt2, a hub id or a folder."""
    minutes: float = option(least=0.001, most=10**7)
    """Train for this long in all. Unset: 2, or 10 with --init."""
    steps: int = option(least=1, most=10**12)
    """Train for this many steps in all, instead. This is exactly repeatable."""

    n_layer: int = option(least=1, most=1000)
    """Transformer blocks."""
    n_head: int = option(least=1, most=1000)
    """Attention heads in each block."""
    n_embd: int = option(least=2, most=10**5)
    """The width of the model: a multiple of --n-head."""
    context: int = option(least=2, most=2**20)
    """How many tokens the model sees at once."""
    dropout: float = option(least=0, most=0.9)
    """Dropout on the embeddings and on what each block adds to them."""
    initial_weights: Literal["quick", "classic"] = "quick"
    """quick starts the embeddings from the text's own statistics. classic is GPT-2's: normal at 0.02."""

    batch_size: int = option(least=1, most=2**20)
    """Sequences in each optimizer step, over all processes."""
    micro_batch_size: int = option(least=1)
    """Sequences in each forward pass. Unset: as many as fit."""
    optimizer: Literal["muon", "adamw"] = option()
    """Unset: muon (with AdamW for embeddings and vectors), or adamw with --init."""
    lr: float = option(least=0, most=10**6)
    """AdamW's peak learning rate."""
    position_lr: float = option(least=0, most=10**6)
    """AdamW's peak rate for the position embeddings. Unset: --lr, or a fifth of it after a quick start."""
    muon_lr: float = option(least=0, most=10**6)
    """Muon's peak learning rate."""
    muon_momentum: float = option(least=0, most=0.999)
    """Muon's Nesterov momentum."""
    beta1: float = option(least=0, most=0.999)
    """The decay of AdamW's mean gradient."""
    beta2: float = option(least=0, most=0.99999)
    """The decay of AdamW's mean squared gradient."""
    weight_decay: float = option(least=0, most=100)
    """Decoupled weight decay, on matrices only."""
    embedding_decay: float = option(least=0, most=100)
    """The token embeddings' own weight decay. Unset: more for a text that repeats, or --weight-decay if given."""
    warmup: float = option(0.02, least=0)
    """The warm-up: a share of the budget if below 1, else a number of steps."""
    grad_clip: float = option(1.0, least=0)
    """The largest norm of the gradient; 0 turns clipping off."""
    seed: int = option(0, least=0, most=2**63 - 1)
    """Decides the initial weights, the order of the text and dropout."""

    eval_tokens: int = option(least=1)
    """Score at most this many held-out tokens. Unset: all, unless that would eat the budget."""
    eval_every: int = option(least=1)
    """Steps between evaluations. Unset: up to 10 in a run, more in a long one."""
    save_every: int = option(least=1)
    """Steps between saves. A run is also saved every 1 to 5 minutes."""
    wandb: str = option()
    """Log to this Weights & Biases project."""

    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    precision: Precision = "auto"
    """auto is bfloat16 where native, float16 on older GPUs, and else float32."""
    compile: bool = option()
    """Use torch.compile. Unset: only for long runs on CUDA."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass: slower, in far less memory."""
    dry_run: bool = False
    """Print the plan and stop."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not (self.minutes and self.steps), "give one budget: --minutes or --steps, not both.")
        require(
            not (self.n_embd and self.n_head and self.n_embd % self.n_head),
            f"--n-embd ({self.n_embd}) must be divisible by --n-head ({self.n_head}). Change one.",
        )

    @property
    def budget(self) -> dict[str, float]:
        return {"steps": self.steps} if self.steps else {"minutes": self.minutes}

    @property
    def step_tokens(self) -> int:
        return self.batch_size * self.context

    def pass_size(self, world_size: int) -> int:
        """The most sequences in one forward pass."""
        return min(self.micro_batch_size, math.ceil(self.batch_size / world_size))


def overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """A budget displaces a budget of either kind."""
    displaced = BUDGET if any(name in above for name in BUDGET) else ()
    return {name: value for name, value in below.items() if name not in displaced} | above


def given_settings(keywords: dict[str, Any]) -> dict[str, Any]:
    """Only what the user asked for, by flag or by file, and checked."""
    given = {name: value for name, value in checked(Settings, keywords).items() if value != ()}
    if "config" in given:
        path = _find_config(given["config"])
        values = {name: value for name, value in read_toml(path).items() if name != "run"}
        from_file = checked(Settings, values, file=path)
        require("config" not in from_file, f"{path}: one config cannot name another. Merge them.")
        if given.get("tokenizer", "auto") != "auto":
            from_file.pop("vocab_size", None)
        given = overlay(from_file, given)
    first = Path(given["text"][0]) if given.get("text") else Path()
    if first.suffix == ".toml" or first.match("config/*.py"):  # the second is nanoGPT's habit
        note(f"Reading {first} as a text to learn. Settings go in a TOML file, which is given to --config.")
    Settings(**given)
    return given


def read_toml(path: Path) -> dict[str, Any]:
    require(path.stat().st_size < 10**7, f"{path} is too large to be a file of settings. Check the name.")
    try:
        return tomllib.loads(decoded(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        hint = "Strings need quotes, and a Windows path needs 'single' ones."
        raise Error(f"{path} is not valid TOML: {brief(error)}. {hint}") from error


def _find_config(name: str) -> Path:
    package = Path(__file__).parents[1]
    # An installed package has the presets inside it, and a clone has them beside it.
    folder = package / "presets" if (package / "presets").is_dir() else package.parent / "configs"
    presets = {path.stem: path for path in sorted(folder.glob("*.toml"))}
    path = presets.get(name, Path(name).expanduser())
    require(path.is_file(), f"there is no file or preset {name}. The presets are {', '.join(presets)}.")
    return path
