"""What a run takes over from any model: its shape, its tokenizer and its weights, with any added tokens.

Their embeddings have much further to go than the rest, which may even be frozen. So a change to those rows alone is
trained beside the embeddings, at its own learning rate, and added in on saving.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlet.errors import require
from gptlet.hashing import hashed
from gptlet.model.gpt import GPT
from gptlet.run.claim import Claim
from gptlet.run.huggingface import StoredModel, load_to_fine_tune
from gptlet.run.plan import Plan, names_to_inherit
from gptlet.run.weights import empty_model
from gptlet.settings import flag
from gptlet.terminal import note
from gptlet.tokens.corpus import Corpus
from gptlet.toolbox.models.huggingface import open_any_model, read_any_weights, tokenizer_of_model, weight_files
from gptlet.toolbox.models.tokenizer import FullTokenizer, load_any_tokenizer
from gptlet.toolbox.settings import TrainFlags


def inherited_from_any(flags: TrainFlags, claim: Claim) -> tuple[StoredModel | None, FullTokenizer | None]:
    """As `inherited` in the trainer's run/plan.py."""
    for name in ("add_token", "new_token_lr"):
        require(flags.init or not getattr(flags, name), f"{flag(name)} is for fine-tuning. Add --init MODEL.")
    base_name, tokenizer_name = names_to_inherit(flags, claim)
    base = open_any_model(base_name) if base_name else None
    if base and not claim.state:
        tokenizer = tokenizer_of_model(base, None if tokenizer_name == base.name else tokenizer_name)
        weight_files(base)  # so that a download comes, or fails, before the work of tokenizing
        return base, tokenizer.with_tokens(flags.add_token) if flags.add_token else tokenizer
    return base, load_any_tokenizer(tokenizer_name) if tokenizer_name else None


def starting_model(plan: Plan, flags: TrainFlags, tokenizer: FullTokenizer) -> GPT | None:
    """None where train.py can make the model itself."""
    new_ids = list(tokenizer.new_tokens.values()) if flags.new_token_lr else []
    if not flags.init or not (new_ids or flags.add_token or plan.claim.metadata.get("toolbox")):
        return None
    kind = GPTWithNewTokens if new_ids else GPT
    if plan.claim.state:
        model = empty_model(plan.config, kind)
    else:
        torch.default_generator.manual_seed(hashed("weights", flags.seed))  # for any that an edit has added
        base = open_any_model(flags.init)
        model = load_to_fine_tune(base, read_any_weights(base, plan.config.vocab_size), plan.config, kind)
        if flags.add_token:
            start_at_the_mean(model, [tokenizer.vocab[token] for token in flags.add_token])
    if isinstance(model, GPTWithNewTokens):
        model.train_apart(new_ids, flags.new_token_lr)
    return model


class NewTokens(nn.Module):
    """An adapter, as LoRA's is."""

    weight_name = "wte.weight"
    ids: Tensor

    def __init__(self, ids: list[int], n_embd: int, lr: float) -> None:
        super().__init__()
        self.change = nn.Parameter(torch.zeros(len(ids), n_embd))
        self.change.lr = lr  # type: ignore[attr-defined]
        self.register_buffer("ids", torch.tensor(ids), persistent=False)

    def add_to_embeddings(self, wte: nn.Module, inputs: tuple[Tensor], embeddings: Tensor) -> Tensor:
        is_token = inputs[0][..., None] == self.ids  # (batch, time, new tokens)
        return embeddings + is_token.to(self.change.dtype) @ self.change

    def add_to_logits(self, x: Tensor, logits: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            extra = F.linear(x.float(), self.change)  # (..., new tokens)
        return logits.index_add(-1, self.ids, extra.to(logits.dtype))

    @torch.no_grad()
    def merged_into(self, weight: Tensor) -> Tensor:
        return weight.index_add(0, self.ids, self.change)


class GPTWithNewTokens(GPT):
    """The head is tied, so the change acts in two places."""

    def train_apart(self, ids: list[int], lr: float) -> None:
        self.new_tokens = NewTokens(ids, self.config.n_embd, lr)
        self.wte.register_forward_hook(self.new_tokens.add_to_embeddings)

    @property
    def head_linear(self) -> Callable[..., Tensor]:
        return self._head_with_change

    @head_linear.setter
    def head_linear(self, product: Callable[..., Tensor]) -> None:
        """The trainer chooses how the product with all of the embeddings is done."""
        self.product = product

    def _head_with_change(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.new_tokens.add_to_logits(x, self.product(x, weight, bias))


@torch.no_grad()
def start_at_the_mean(model: GPT, ids: list[int]) -> None:
    """Its logit is then the mean of all the others, so that a new token leaves their probabilities nearly alone."""
    wte = model.wte.weight
    wte[ids] = wte[: min(ids)].mean(dim=0)


def note_unused_tokens(added: tuple[str, ...], corpus: Corpus) -> None:
    tokens = corpus.train
    first_million = tokens.windows(np.array([0]), min(len(tokens), 2**20))
    for token in added:
        if corpus.tokenizer.vocab[token] not in first_million:
            where = "The text" if len(tokens) <= 2**20 else "The text's first million tokens"
            note(f"{where} never had {token!r}, so the model may not learn it. Check its spelling.")
