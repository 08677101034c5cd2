"""The model and the tokens, as parts for a training loop of one's own. docs/own-loop.md has such a loop."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gptlet.errors import require
from gptlet.flags import checked
from gptlet.model import config
from gptlet.model.gpt import GPT
from gptlet.runtime import CPU, Runtime
from gptlet.settings import Settings
from gptlet.tokens.corpus import Batch, Corpus
from gptlet.training.batches import eval_batches

__all__ = ["GPT", "GPTConfig", "PreparedText"]


@dataclass(frozen=True)
class GPTConfig(config.GPTConfig):
    """The GPTConfig of model/config.py, plus checks that raise gptlet.Error, which model/ cannot import."""

    def __post_init__(self) -> None:
        vars(self).update(checked(config.GPTConfig, vars(self), file="GPTConfig"))
        for name in ("vocab_size", "context", "n_layer", "n_head", "n_embd"):
            require((vars(self)[name] or 0) > 0, f"GPTConfig: {name} must be at least 1, not {vars(self)[name]}.")
        require(self.n_embd % self.n_head == 0, f"n_embd ({self.n_embd}) must be a multiple of n_head ({self.n_head}).")
        require(0 <= self.dropout < 1, f"GPTConfig: dropout must be from 0 to under 1, not {self.dropout}.")


class PreparedText:
    """The corpus that `gptlet.prepare` returns. It also acts as its folder's path, so `gptlet.train` takes it."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus, self._folder = corpus, corpus.folder.absolute()
        self.tokenizer = corpus.tokenizer
        self.token_count = len(corpus.train)  # to train on

    def __fspath__(self) -> str:
        return str(self._folder)

    def train_batches(
        self,
        batch_size: int = 32,
        context: int = 64,
        seed: int = 0,
        start_step: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Endless (inputs, targets), as `gptlet.train` gets them. The processes share `batch_size` among them."""
        require_counts(1, batch_size=batch_size, context=context, world_size=world_size)
        require_counts(0, seed=seed, start_step=start_step, rank=rank)
        require(rank < world_size <= batch_size, "rank must be below world_size, and that at most batch_size.")
        settings = Settings(batch_size=batch_size, context=context, seed=seed)
        tokens = self._corpus.train.within(context)
        require(tokens.epoch_tokens, f"nothing in this text fits a context of {context}. Raise that.")
        each_step = (tokens.training_rows(settings, step) for step in itertools.count(start_step))
        return (as_tensors(tokens.read(rows[rank::world_size], context)) for rows in each_step)

    def val_batches(self, batch_size: int = 32, context: int = 64) -> Iterator[tuple[Tensor, Tensor]]:
        """(inputs, targets) for one pass over the validation text. A target of -100 is not scored."""
        require_counts(1, batch_size=batch_size, context=context)
        tokens = self._corpus.val.within(context)
        return map(as_tensors, eval_batches(tokens, context, batch_size, len(tokens), Runtime(CPU)))


def require_counts(least: int, **values: object) -> None:
    for name, value in values.items():
        is_count = isinstance(value, int) and value >= least
        require(is_count, f"{name} must be an int of at least {least}, not {value!r:.60}.")


def as_tensors(batch: Batch) -> tuple[Tensor, Tensor]:
    inputs, targets = (torch.from_numpy(ids.copy()) for ids in batch)  # the two may overlap in memory
    return inputs, targets
