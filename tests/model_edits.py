"""Edits to a Clone, and what to check them against."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    EOT,
    ROOT,
    TEXT,
    config_of,
    flags,
)
from safetensors.torch import load_file

from gptlet.tokens.reading import built_in_text

GELU = 'F.gelu(x, approximate="none" if self.config.exact_gelu else "tanh")'
HEAD = "self.head_linear(x, self.wte.weight)"
RELU_SQUARED = ("gpt.py", GELU, "F.relu(x).square()")
CAP = ("gpt.py", HEAD, f"5 * torch.tanh({HEAD} / 5)")
SIGN = ("gpt.py", "x = self.hidden_states(", "x = -self.hidden_states(")
# A sliding window of 32, but only where no earlier tokens are cached.
WINDOW = (
    *("attention.py", "return F.scaled_dot_product_attention(q, k, v, is_causal=True)"),
    "return F.scaled_dot_product_attention(q, k, v, torch.ones(2 * q.shape[2:3], dtype=torch.bool).tril().triu(-31))",
)
ON_LOGITS = pytest.mark.parametrize(
    ("edit", "by_hand"), [(CAP, lambda logits: 5 * torch.tanh(logits / 5)), (SIGN, torch.neg)], ids=["a cap", "a sign"]
)
VAL = built_in_text()[len(TEXT) :][:600]
GUIDE = (ROOT / "docs" / "changing.md").read_text("utf-8")
# Greedy text from the cache, in a ragged batch and past the context, is that of plain passes over each text alone.
DECODING_AGREES = """
import sample, torch

def check(sampler, prompts, settings):
    torch.manual_seed(0)
    for weight in sampler.model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)  # so that the text depends on its context
    for each in sampler.samples(prompts, settings):
        [row] = sampler.encode_prompts([each.prompt], settings)
        text = row.prompt_ids
        for token in each.token_ids:
            logits = sampler.model(torch.tensor([text]))[0, -1]
            assert logits.where(torch.from_numpy(row.next_mask()), -torch.inf).argmax() == token
            row.add(token)
            text = [*(text[-8:] if len(text) == 16 else text), token]
    raise SystemExit

sample.print_samples = check
sample.main(["The", "A longer one", "--max-new-tokens=24", "--temperature=0", "--device=cpu", "--precision=float32"])
raise AssertionError("nothing was checked")
"""


def fit(clone, *more, status=0, **settings):
    return clone.run("train.py", "book.txt", *flags(**{"steps": 12} | settings), *more, status=status)


def losses_by_hand(run, logits_of):
    """The validation loss of a run's weights, in transformers' GPT-2 with our own change to its logits."""
    transformers = pytest.importorskip("transformers")
    shape = {key: value for key, value in config_of(run).items() if key.startswith(("n_", "vocab_"))}
    config = transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.load_state_dict(load_file(run / "model.safetensors"), strict=False)
    ids = torch.tensor(transformers.GPT2Tokenizer.from_pretrained(run)(EOT + Path("val.txt").read_text()).input_ids)
    logits = torch.cat([logits_of(model(window[None]).logits[0]) for window in ids[:-1].split(16)])
    return F.cross_entropy(logits, ids[1:]).item()


def with_experiment(clone, number):
    """Apply a diff of docs/changing.md, and yield each of its commands, made tiny."""
    experiments = re.findall(r"```diff\n(.*?)```\n\n```sh\n(.*?)```", GUIDE, re.DOTALL)
    assert len(experiments) == GUIDE.count("```diff") == 3
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    diff, commands = experiments[number]
    subprocess.run(["git", "apply", "-"], input=diff.encode(), cwd=clone.root, check=True)
    for line in commands.splitlines():
        program, *arguments = shlex.split(line)
        yield program, arguments + ["book.txt", *flags(steps=12, tokenizer="bytes")] * (arguments[0] == "train.py")
