"""What a run takes over from any model: its shape, its tokenizer and its weights, with any added tokens.

Their embeddings have much further to go than the rest, which may even be frozen. So a change to those rows alone is
trained beside the embeddings, at its own learning rate, and added in on saving.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptlet.errors import require
from gptlet.files import file_digest
from gptlet.hashing import hashed
from gptlet.hub import is_local
from gptlet.model.gpt import GPT
from gptlet.run.claim import Claim
from gptlet.run.huggingface import StoredModel, load_to_fine_tune
from gptlet.run.plan import Plan, names_to_inherit
from gptlet.run.weights import empty_model
from gptlet.settings import flag
from gptlet.tokens.corpus import Corpus
from gptlet.toolbox.chat.examples import Examples
from gptlet.toolbox.models.generation import Generation, load_generation
from gptlet.toolbox.models.huggingface import open_any_model, read_any_weights, tokenizer_of_model, weight_files
from gptlet.toolbox.models.tokenizer import FullTokenizer, load_any_tokenizer
from gptlet.toolbox.settings import TrainFlags
from gptlet.toolbox.sources.identity import tokenizer_of


def model_hashes(given: dict[str, Any]) -> dict[str, str]:
    """As `content_hashes` in the trainer's run/claim.py."""
    hashes = {}
    if "init" in given and is_local(given["init"]):
        digests = map(file_digest, weight_files(open_any_model(given["init"])))
        hashes["init"] = hashlib.sha256(b"".join(digests)).hexdigest()[:16]
    if given.get("tokenizer", "auto") not in ("auto", "bytes") and is_local(given["tokenizer"]):
        hashes["tokenizer"] = load_any_tokenizer(given["tokenizer"]).hash
    return hashes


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


def tokenizer_to_save(given: FullTokenizer | None, corpus: Corpus, base: StoredModel | None) -> FullTokenizer:
    """Cached tokens may have come with the same tokenizer under other names for its special tokens."""
    own = tokenizer_of(corpus)
    tokenizer = replace(given or own, form=corpus.manifest["form"], system=own.system)
    tokenizer.has_turns = isinstance(corpus.train, Examples) and corpus.train.has_several_turns()
    # Training teaches a model to end with the end token, and makes its old defaults for sampling stale.
    before = load_generation(base) if base else Generation()
    stops = [stop for stop in before.stops or () if stop != tokenizer.eot and 0 <= stop < tokenizer.vocab_size]
    tokenizer.generation = Generation(before.start, (tokenizer.eot, *stops))
    return tokenizer


def starting_model(plan: Plan) -> GPT | None:
    """None where train.py can make the model itself."""
    flags, tokenizer = plan.settings, tokenizer_of(plan.corpus)
    assert isinstance(flags, TrainFlags)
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
        if added := [tokenizer.vocab[token] for token in flags.add_token]:
            # A new token's logit starts as the mean of all the others, which leaves their probabilities nearly alone.
            model.wte.weight.data[added] = model.wte.weight.data[: min(added)].mean(dim=0)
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
