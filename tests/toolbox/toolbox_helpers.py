"""What the toolbox's tests need beyond helpers.py, or in its place."""

import numpy as np
import torch
from helpers import EOT, ids_of, prepared, random_model

import gptlet
from gptlet.tokens.corpus import IGNORE
from gptlet.toolbox.models.tokenizer import load_any_tokenizer
from gptlet.toolbox.sources.identity import open_any_corpus


def corpus_of(*texts, **options):
    return open_any_corpus(prepared(*texts, **options))


def documents(*texts, **options):
    """The documents that training would see."""
    corpus = corpus_of(*texts, **options)
    return corpus.tokenizer.decode(ids_of(corpus.train)).split(EOT)[1:]


def notes(*texts, **options):
    return "\n".join(corpus_of(*texts, **options).manifest["notes"])


@torch.no_grad()
def logits_of(run):
    model = gptlet.load(run, device="cpu", precision="float32").model
    return model(torch.arange(64).view(4, 16))


def random_lm(device="cpu", **shape):
    return gptlet.LanguageModel(random_model(device, **shape), load_any_tokenizer("bytes"), _cache_works=True)


def marked(*texts, **options):
    """Each example, with what is scored in [brackets]."""
    examples, shown = corpus_of(*texts, **options).train, []
    for number in range(len(examples.rows)):
        [inputs], [targets] = examples.padded(np.array([number]))
        ids, scored = [*inputs, examples.tokenizer.eot], [False, *(targets != IGNORE)]
        assert all(target in (IGNORE, token) for target, token in zip(targets, ids[1:], strict=True))
        parts = [examples.tokenizer.token_bytes[i].decode("latin-1") if i != 256 else "$" for i in ids]
        shown.append(
            "".join(f"[{part}]" if on else part for part, on in zip(parts, scored, strict=True)).replace("][", "")
        )
    return shown
