"""Initialize embeddings from the text: a new model's from its bigram counts, a fine-tune's from its token counts."""

import numpy as np
import torch
from torch import Tensor

from gptlet.model.gpt import GPT, evaluating
from gptlet.runtime import Runtime, device_of
from gptlet.tokens.corpus import Tokens

SAMPLE = 2**20  # tokens
# The size of the table of bigram counts. Its rows are the commonest tokens, and its columns their commonest neighbours.
MAX_ROWS, NEIGHBOURS = 4096, 256
WINDOWS, LENGTH = 12, 128  # the text that a model reads, to measure which tokens it expects
TRUST = 0.8  # `match_frequencies` makes this share of its correction, and leaves the rest to training


def sample_of_text(tokens: Tokens) -> Tensor:
    """Read (stretches, time) ids: stretches of up to 1,024 tokens, from all over the text."""
    stretches = max(1, min(len(tokens), SAMPLE) // 1024)
    starts = np.arange(stretches) * (len(tokens) // stretches)
    return torch.from_numpy(tokens.windows(starts, min(len(tokens), 1024)))


def embeddings_from_text(tokens: Tokens, vocab_size: int, n_embd: int) -> Tensor:
    """Return (vocab, n_embd) embeddings in which tokens with similar neighbours are close.

    They are the left singular vectors (SVD) of a table of bigram counts. A row has length 1, or 0 for a rare token.
    """
    ids = sample_of_text(tokens)
    counts, order = ids.flatten().bincount(minlength=vocab_size).double().sort(descending=True, stable=True)
    ranks = order.argsort()[ids]  # 0 is the commonest token
    by_chance = counts[:MAX_ROWS, None] * counts[:NEIGHBOURS] / ids.numel() + 0.5  # (rows, neighbours)

    sides = []
    for token, neighbour in ((ranks[:, :-1], ranks[:, 1:]), (ranks[:, 1:], ranks[:, :-1])):
        cells = (token * NEIGHBOURS + neighbour)[(token < MAX_ROWS) & (neighbour < NEIGHBOURS)]
        pairs = cells.bincount(minlength=by_chance.numel()).view_as(by_chance)
        sides.append((pairs / by_chance).log1p())  # smoothed pointwise mutual information
    table = torch.cat(sides, dim=1)  # (rows, 2 * neighbours)

    # In float64, so that the result does not depend on the number of threads.
    u, s, _ = torch.svd_lowrank(table - table.mean(dim=0), q=min(n_embd, *table.shape), niter=1)
    spread = torch.linalg.qr(torch.randn(n_embd, len(s))).Q  # a random rotation, so that no channel dominates
    learned = torch.nn.functional.normalize((u * s.sqrt()).float()) @ spread.T  # (rows, n_embd)
    return torch.zeros(vocab_size, n_embd).index_copy(0, order[:MAX_ROWS], learned)


def sinusoids(context: int, n_embd: int) -> Tensor:
    """Return (context, n_embd) sinusoidal position embeddings, with which attending to the previous token is easy."""
    column = torch.arange(n_embd)
    angle = torch.arange(context)[:, None] * 10_000 ** (-(column - column % 2) / n_embd)
    return torch.where(column % 2 == 0, angle.sin(), angle.cos()) * (2 / n_embd) ** 0.5


@torch.no_grad()
def start_from_text(model: GPT, tokens: Tokens) -> None:
    """The "quick" initialization: set wte from the text's bigrams, and wpe to sinusoids.

    These embeddings are far larger than GPT-2's random ones, and the head is tied to them. So a new model bets on each
    token repeating itself, and its first loss is above ln(vocab). It soon unlearns that, and then learns faster.
    """
    learned = embeddings_from_text(tokens, *model.wte.weight.shape)
    # The length of each embedding. With a tied head, a token's logit for itself is about length * √n_embd: at most 17.
    length = min(1.5, 17 / model.config.n_embd**0.5)
    model.wte.weight.mul_(0.3).add_(learned, alpha=length)  # some noise stays, to tell rare tokens apart
    positions = dict(model.named_parameters()).get("wpe.weight")  # an edited model may have none
    if positions is not None and positions.requires_grad:
        positions.copy_(2 * length * sinusoids(*positions.shape))


def match_frequencies(model: GPT, tokens: Tokens, runtime: Runtime) -> None:
    """Shift each token's logit by how much commoner the token is in the text than the model expects.

    A short fine-tune trains on only a little of its text, whereas counting a million tokens takes no time.
    """
    biases, direction = runtime.on_rank0(lambda: logit_biases(model, tokens))  # so that all processes stay equal
    # GPT-2's head has no bias, so shift the embeddings instead. For any hidden state x, x · direction is about 1,
    # and so x · (embedding + bias × direction) is about x · embedding + bias.
    model.wte.weight.detach().addr_(biases.to(runtime.device), direction.to(runtime.device))


def logit_biases(model: GPT, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """Return a (vocab,) bias for the logits, and an (n_embd,) vector whose dot product with any state is near 1."""
    length, device = min(LENGTH, model.config.context), device_of(model)
    ids = torch.from_numpy(tokens.windows(np.arange(WINDOWS) * len(tokens) // WINDOWS, length)).to(device)
    with evaluating(model):
        # Skip the first position, whose hidden state in GPT-2 is unlike all others.
        states = torch.cat([model.hidden_states(rows)[:, 1:] for rows in ids.split(2)])  # (windows, time, n_embd)
        expected = torch.stack([model.logits(row).softmax(dim=-1).mean(dim=0) for row in states]).mean(dim=0).cpu()

    counts = sample_of_text(tokens).flatten().bincount(minlength=len(expected))
    biases = TRUST * ((counts + 1) / (expected * counts.sum() + 1)).log()

    # Least squares, with an L2 penalty that keeps the direction short. The model's input embeddings then hardly change.
    x = states.flatten(0, 1).cpu().double()
    direction = torch.linalg.solve(x.T @ x / len(x) + 0.1 * torch.eye(x.shape[1]), x.mean(dim=0))
    return biases, direction.float()
