"""A short fine-tune reads only a little of its text, but counting all of the text's tokens takes no time.

So before the first step, each token's logit is moved by how much commoner it is in the text than the model expects.
"""

import numpy as np
import torch
from torch import Tensor

from gptlet.model.gpt import GPT, evaluating
from gptlet.runtime import device_of
from gptlet.tokens.shards import Tokens
from gptlet.training.embeddings import sample_of_text

WINDOWS, LENGTH = 12, 128  # what the model reads, to show what it expects
TRUST = 0.8  # less than 1, since training will close part of the gap again


def logit_biases(model: GPT, tokens: Tokens) -> tuple[Tensor, Tensor]:
    """A (vocab,) bias for the logits, and an (n_embd,) direction along which every hidden state measures about 1."""
    length, device = min(LENGTH, model.config.context), device_of(model)
    ids = torch.from_numpy(tokens.windows(np.arange(WINDOWS) * len(tokens) // WINDOWS, length)).to(device)
    with evaluating(model):
        # GPT-2's first position is unlike the rest.
        states = torch.cat([model.hidden_states(rows)[:, 1:] for rows in ids.split(2)])  # (windows, time, n_embd)
        expected = torch.stack([model.logits(row).softmax(dim=-1).mean(dim=0) for row in states]).mean(dim=0).cpu()

    counts = sample_of_text(tokens).flatten().bincount(minlength=len(expected))
    biases = TRUST * ((counts + 1) / (expected * counts.sum() + 1)).log()

    # Least squares. The ridge keeps the direction short, so that it hardly changes an embedding as an input.
    x = states.flatten(0, 1).cpu().double()
    direction = torch.linalg.solve(x.T @ x / len(x) + 0.1 * torch.eye(x.shape[1]), x.mean(dim=0))
    return biases, direction.float()


@torch.no_grad()
def add_to_head(model: GPT, biases: Tensor, direction: Tensor) -> None:
    """GPT-2's head has no bias. But if x · direction is 1, then x · (embedding + bias × direction) has one."""
    wte = model.wte.weight
    wte.addr_(biases.to(wte.device), direction.to(wte.device))
