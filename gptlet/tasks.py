"""What `gptlet eval` measures: a text, LAMBADA or HellaSwag."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F

from gptlet.data.documents import Summary, of_split, read_records
from gptlet.data.identity import find_text, find_val
from gptlet.data.preparing import Request, cached_corpus
from gptlet.data.sources import find_sources
from gptlet.errors import Error, require
from gptlet.language_model import LanguageModel
from gptlet.runtime import Runtime, device_of
from gptlet.settings import ReadSettings, TextSettings
from gptlet.terminal import note, working
from gptlet.training.batches import eval_batches
from gptlet.training.evaluate import Batches, total_loss

# Where each task is on the hub, and the split that has its answers.
ON_THE_HUB = {"lambada": ("hf:EleutherAI/lambada_openai:en", "test"), "hellaswag": ("hf:Rowan/hellaswag", "validation")}
Pair = tuple[list[int], list[int]]  # a context, and the ending that is scored after it


def _batch_tokens(lm: LanguageModel) -> int:
    return 1024 if device_of(lm.model).type == "cpu" else 8192


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))


def _with_progress(batches: Batches, token_count: int) -> Batches:
    with working("Scoring", token_count) as bar:
        for inputs, targets in batches:
            yield inputs, targets
            bar(advance=targets.size)


def evaluate_text(lm: LanguageModel, name: str, reading: ReadSettings, limit: int | None) -> dict[str, Any]:
    """Score all of a text, or the held-out part of a prepared folder. `limit` counts windows."""
    text, context = find_text(reading.text), lm.model.config.context
    options: dict[str, Any] = {**asdict(reading), "tokenizer": name}
    if not text.is_prepared:
        options["val_fraction"] = 0.0
        if limit:
            options["max_tokens"] = min(limit * context + 1, reading.max_tokens or math.inf)
        if any(source.kind == "hub" or source.split for source in text.sources):
            options["split"] = reading.split or "test"
    corpus = cached_corpus(Request(text, find_val(()), TextSettings(**options), lm.tokenizer))
    for line in corpus.manifest.get("notes", []):
        note(line)
    tokens = corpus.val if len(corpus.val) else corpus.train
    require(len(tokens) > 1, "there is no token to score. Give more text.")

    most_tokens = min(len(tokens), limit * context if limit else len(tokens))
    runtime, batch_size = Runtime(device_of(lm.model)), max(1, _batch_tokens(lm) // context)
    batches = _with_progress(eval_batches(tokens, context, batch_size, most_tokens, runtime), most_tokens)
    nats, token_count, byte_count = total_loss(lm.model, batches, lm.tokenizer, runtime)
    require(token_count, "there is no token to score. Give more text.")
    return {
        "loss": nats / token_count,
        "perplexity": _exp(nats / token_count),
        "bits_per_byte": nats / math.log(2) / max(1, byte_count),
        "token_count": token_count,
        "byte_count": byte_count,
    }


@torch.no_grad()
def score_endings(lm: LanguageModel, pairs: list[Pair]) -> list[tuple[float, int, bool]]:
    """For each ending: its summed loss, its length, and whether greedy decoding would write it."""
    model, device = lm.model, device_of(lm.model)
    # What does not fit loses its beginning.
    texts = [((context or [lm.tokenizer.eot]) + ending)[-model.config.context - 1 :] for context, ending in pairs]
    waiting = sorted(range(len(pairs)), key=lambda i: -len(texts[i]))  # like lengths waste little padding
    results = {}
    with working("Scoring", sum(map(len, texts))) as bar:
        while waiting:
            width = len(texts[waiting[0]])
            rows = max(1, _batch_tokens(lm) // width)
            batch, waiting = waiting[:rows], waiting[rows:]
            ids = torch.tensor([texts[i] + [0] * (width - len(texts[i])) for i in batch], device=device)
            lengths = [min(len(pairs[i][1]), len(texts[i]) - 1) for i in batch]
            scored = torch.zeros(len(batch), width - 1, dtype=torch.bool)
            for row, (i, length) in enumerate(zip(batch, lengths, strict=True)):
                scored[row, len(texts[i]) - 1 - length : len(texts[i]) - 1] = True
            scored = scored.to(device)
            logits = model.logits(model.hidden_states(ids[:, :-1])[scored])  # (scored tokens, vocab)
            targets = ids[:, 1:][scored]
            losses = F.cross_entropy(logits, targets, reduction="none").cpu().split(lengths)
            right = (logits.argmax(dim=-1) == targets).cpu().split(lengths)
            for i, loss, greedy in zip(batch, losses, right, strict=True):
                results[i] = (loss.sum().item(), len(loss), bool(greedy.all()))
            bar(advance=sum(len(texts[i]) for i in batch))
    return [results[i] for i in range(len(pairs))]


def read_examples(task: str, reading: ReadSettings, limit: int | None) -> list[Any]:
    dataset, split = ON_THE_HUB[task]

    def examples() -> Iterator[Any]:
        for source in of_split(find_sources(reading.text or (dataset,)), [reading.split or split]):
            has_records = source.kind in ("json", "table", "parquet", "arrow", "hub")
            require(has_records, f"{source.name} does not hold records. Give {task} as a .jsonl file.")
            yield from read_records(source, reading, [reading.split or split], Summary())

    found = list(islice(examples(), limit))
    require(found, f"there are no examples in {', '.join(reading.text or (dataset,))}. Check the file.")
    return found


def evaluate_lambada(lm: LanguageModel, examples: list[Any], field: str | None) -> dict[str, Any]:
    """Predict each passage's last word. Perplexity is per word, as in lm-evaluation-harness."""
    pairs, field = [], field or "text"
    for number, example in enumerate(examples, start=1):
        passage = example.get(field) if isinstance(example, dict) else example
        if not isinstance(passage, str) or " " not in passage.strip():
            raise Error(f"example {number} is not LAMBADA's kind: it needs a {field!r} of two words or more.")
        context = passage.rstrip().rpartition(" ")[0].rstrip()
        pairs.append((lm.tokenizer.encode(context), lm.tokenizer.encode(passage.rstrip()[len(context) :])))
    losses, _, greedy = zip(*score_endings(lm, pairs), strict=True)
    count = len(pairs)
    return {"accuracy": sum(greedy) / count, "perplexity": _exp(sum(losses) / count), "examples": count}


def evaluate_hellaswag(lm: LanguageModel, examples: list[Any]) -> dict[str, Any]:
    """Choose the ending with the lowest mean loss per token."""
    pairs = []
    for number, example in enumerate(examples, start=1):
        endings = example.get("endings") if isinstance(example, dict) else None
        require(
            isinstance(endings, list)
            and all(isinstance(text, str) for text in [example.get("ctx"), *endings])
            and str(example.get("label")) in map(str, range(len(endings))),
            f"example {number} is not HellaSwag's kind: it needs ctx, endings and the right one's label.",
        )
        context = lm.tokenizer.encode(example["ctx"])
        pairs += [(context, lm.tokenizer.encode(" " + ending)) for ending in example["endings"]]
    means = (loss / length for loss, length, _ in score_endings(lm, pairs))
    right = 0
    for example in examples:
        its_means = list(islice(means, len(example["endings"])))
        right += its_means.index(min(its_means)) == int(example["label"])
    return {"accuracy": right / len(examples), "examples": len(examples)}
