"""A head start for the token embeddings: tokens that keep the same company begin close together."""

import numpy as np
import torch
from torch import Tensor

from gptlet.data.shards import Tokens
from gptlet.model.gpt import GPT

SAMPLE = 2**20  # tokens
NEIGHBOURS = 256  # only the commonest tokens count as company, which keeps the table small


def embeddings_from_text(tokens: Tokens, vocab_size: int, n_embd: int) -> Tensor:
    """(vocab, n_embd) rows of length 1: the table of which token stands next to which, factorized."""
    runs = max(1, min(len(tokens), SAMPLE) // 1024)
    starts = np.arange(runs) * (len(tokens) // runs)
    ids = torch.from_numpy(tokens.windows(starts, min(len(tokens), 1024)))  # (runs, time)
    counts = ids.flatten().bincount(minlength=vocab_size).double()
    common = counts.argsort(descending=True, stable=True)[:NEIGHBOURS]
    column = torch.full((vocab_size,), len(common)).scatter(0, common, torch.arange(len(common)))
    by_chance = counts[:, None] * counts[common] / ids.numel() + 0.5  # (vocab, common)

    sides = []
    for token, neighbour in ((ids[:, :-1], ids[:, 1:]), (ids[:, 1:], ids[:, :-1])):
        cells = (token * (len(common) + 1) + column[neighbour]).flatten()
        pairs = cells.bincount(minlength=vocab_size * (len(common) + 1)).view(vocab_size, -1)[:, :-1]
        sides.append((pairs / by_chance).log1p())  # smoothed pointwise mutual information
    table = torch.cat(sides, dim=1)  # (vocab, 2 * common)

    # In float64, so that the result does not depend on the number of threads.
    u, s, _ = torch.svd_lowrank(table - table.mean(dim=0), q=min(n_embd, *table.shape), niter=1)
    spread = torch.linalg.qr(torch.randn(n_embd, len(s))).Q  # over all channels alike
    return torch.nn.functional.normalize((u * s.sqrt()).float()) @ spread.T


@torch.no_grad()
def start_from_text(model: GPT, tokens: Tokens) -> None:
    """A little of the random start stays, to tell apart tokens that the sample never showed."""
    learned = embeddings_from_text(tokens, model.config.vocab_size, model.config.n_embd)
    # The head is tied, so each token starts with a logit of about length * √n_embd for itself.
    length = min(1.5, 17 / model.config.n_embd**0.5)
    model.wte.weight.mul_(0.3).add_(learned, alpha=length)
