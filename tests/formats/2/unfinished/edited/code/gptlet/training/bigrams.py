"""A head start for runs too short to read their text: fit the model to the counts of which token follows which.

A step on text shows one follower of each token. A row of the table shows all of them at the same cost.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from gptlet.data.shards import Tokens

from gptlet.model.gpt import GPT
from gptlet.settings import Settings
from gptlet.training.embeddings import ROWS, sample_of_text
from gptlet.training.optimizer import make_optimizer

STEP_TOKENS = 256


def bigram_counts(ids: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """(vocab, vocab): how often the column's token follows the row's."""
    cells = (ids[:, :-1] * vocab_size + ids[:, 1:]).flatten()
    return torch.zeros(vocab_size**2).index_add_(0, cells, torch.ones(len(cells))).view(vocab_size, vocab_size)


def fit_bigrams(model: GPT, tokens: Tokens, settings: Settings) -> None:
    assert model.config.vocab_size <= ROWS, "the table would be too large"
    counts = bigram_counts(sample_of_text(tokens), model.config.vocab_size)
    totals = counts.sum(dim=1)
    time = min(settings.context, 32)
    rows = max(1, STEP_TOKENS // time)

    # The tokens of a row are unrelated, so attention and positions must learn nothing from them.
    resting = [w for name, w in model.named_parameters() if w.requires_grad and ("attn" in name or "wpe" in name)]
    for weight in resting:
        weight.requires_grad_(False)
    # These targets have no sampling noise, so the rates can be high.
    optimizer = make_optimizer(model, replace(settings, lr=0.04, muon_lr=0.15), torch.float32)
    peaks = [group["lr"] for group in optimizer.param_groups]
    for step in range(settings.bigram_steps):
        ids = torch.multinomial(totals, rows * time, replacement=bool(totals.count_nonzero() < rows * time))
        x = model.hidden_states(ids.view(time, rows).T).transpose(0, 1).flatten(0, 1)  # (ids, n_embd)
        F.cross_entropy(model.logits(x), counts[ids] / totals[ids, None]).backward()
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * min(1, 2 * (1 - step / settings.bigram_steps))
        optimizer.step()
        optimizer.zero_grad()
    for weight in resting:
        weight.requires_grad_(True)
