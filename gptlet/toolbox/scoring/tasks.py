"""What `gptlet eval` measures: a text, LAMBADA or HellaSwag."""

import math
import sys
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import TYPE_CHECKING, Any

from gptlet.errors import Error, require
from gptlet.runtime import Runtime, device_of
from gptlet.settings import values_of
from gptlet.terminal import note, working
from gptlet.tokens.corpus import Tokens
from gptlet.toolbox.chat.examples import Examples, too_long, within
from gptlet.toolbox.corpus.loading import VAL_SPLITS, corpus_of_run, load_any_corpus
from gptlet.toolbox.models.tokenizer import require_embeddings
from gptlet.toolbox.records.documents import Reading, of_split, read_records
from gptlet.toolbox.scoring.sentences import Scored, batch_tokens, score_endings
from gptlet.toolbox.settings import EvalFlags, ReadFlags, TextFlags
from gptlet.toolbox.sources.identity import find_texts
from gptlet.toolbox.sources.sources import find_sources, is_records
from gptlet.training.batches import eval_batches
from gptlet.training.evaluate import Batches, total_loss

if TYPE_CHECKING:
    from gptlet.toolbox.sampling.language_model import LanguageModel

# Where each task is on the hub, and the split that has its answers.
ON_THE_HUB = {"lambada": ("hf:EleutherAI/lambada_openai:en", "test"), "hellaswag": ("hf:Rowan/hellaswag", "validation")}


def evaluate(lm: "LanguageModel", flags: EvalFlags) -> dict[str, Any]:
    if flags.task == "lambada":
        return evaluate_lambada(lm, read_task(flags), flags.field[-1] if flags.field else "text")
    if flags.task == "hellaswag":
        return evaluate_hellaswag(lm, read_task(flags))
    if flags.text:
        tokens = _tokens_of_text(lm, TextFlags(tokenizer=lm.name, **values_of(ReadFlags, flags)), flags.limit)
        return score_tokens(lm, tokens, lm.model.config.context, flags.limit)
    require(flags == EvalFlags(limit=flags.limit), "the flags for reading need a TEXT.")
    way_out = "To score another text, name it."
    corpus, run_settings = corpus_of_run(lm.name, way_out)
    require(corpus.val.epoch_tokens > 1, f"{lm.name} has nothing held out. {way_out}")
    return score_tokens(lm, corpus.val, run_settings.context, flags.limit)


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))


def _with_progress(lm: "LanguageModel", batches: Batches, token_count: int) -> Batches:
    with working("Scoring", token_count) as bar:
        for inputs, targets in batches:
            require_embeddings(lm.model, lm.tokenizer, [inputs.max(), targets.max()])
            yield inputs, targets
            bar(advance=targets.size)


def _tokens_of_text(lm: "LanguageModel", flags: TextFlags, limit: int | None) -> Tokens:
    """All of a text, or the validation part of a prepared folder."""
    context, texts = lm.model.config.context, find_texts(flags.text)
    if not texts.train.is_prepared:
        flags = replace(flags, val_fraction=0.0)
        if limit:
            flags = replace(flags, max_tokens=min(limit * context + 1, flags.max_tokens or sys.maxsize))
        if any(source.kind == "hub" or source.split for source in texts.train.sources):
            splits = {source.split for source in texts.train.sources}
            held_out = next((split for split in ("test", *VAL_SPLITS) if split in splits), "test")
            flags = replace(flags, split=flags.split or held_out)
        if flags.form == "auto" and lm.tokenizer.form == "lines":  # as the model was trained
            flags = replace(flags, form="lines")
    corpus = load_any_corpus(texts, flags, lm.tokenizer)
    for line in corpus.manifest["notes"]:
        note(line)
    if skipped := too_long(corpus, context):
        note(skipped)
    corpus = within(corpus, context)
    tokens = corpus.val if texts.train.is_prepared else corpus.train
    require(tokens.epoch_tokens > 1, f"{flags.text[0]} has nothing held out, or no token to score. Name another text.")
    return tokens


def score_tokens(lm: "LanguageModel", tokens: Tokens, context: int, limit: int | None) -> dict[str, Any]:
    """`limit` counts examples, or windows of `context` tokens."""
    if isinstance(tokens, Examples):
        tokens = tokens.only(slice(limit))
        tokens.has_few_widths = device_of(lm.model).type != "cpu"
        context = max(2, int(tokens.lengths.max()))
        max_tokens = tokens.epoch_tokens
    else:
        max_tokens = min(len(tokens), limit * context if limit else len(tokens))
    runtime = Runtime(device_of(lm.model))
    batch_size = max(1, batch_tokens(lm.model) // context)
    batches = _with_progress(lm, eval_batches(tokens, context, batch_size, max_tokens, runtime), max_tokens)
    nats, token_count, byte_count = total_loss(lm.model, batches, lm.tokenizer, runtime)
    require(token_count, "there is no token to score. Give more text.")
    return {
        "loss": nats / token_count,
        "perplexity": _exp(nats / token_count),
        "bits_per_byte": nats / math.log(2) / max(1, byte_count),
        "token_count": token_count,
        "byte_count": byte_count,
    }


def _score_texts(lm: "LanguageModel", texts: list[tuple[str, str]]) -> list[Scored]:
    """Each ending, after its context."""
    encode = lm.tokenizer.encode_array
    pairs = [(encode(context).tolist(), encode(ending).tolist()) for context, ending in texts]
    with working("Scoring", None) as bar:
        return score_endings(lm.model, lm.tokenizer, pairs, bar)


def _loss(ending: Scored) -> float:
    return -sum(logprob for logprob, _ in ending)


def read_task(flags: EvalFlags) -> list[Any]:
    dataset, split = ON_THE_HUB[flags.task]
    names, splits = flags.text or (dataset,), [flags.split or split]
    examples: list[Any] = []
    for source in of_split(find_sources(names), splits):
        require(is_records(source), f"{source.name} does not hold records. Give {flags.task} as a .jsonl file.")
        records = read_records(source, Reading([source], flags, splits))
        examples += islice(records, flags.limit - len(examples) if flags.limit else None)
    require(examples, f"there are no examples in {', '.join(names)}. Check the file.")
    return examples


def evaluate_lambada(lm: "LanguageModel", examples: list[Any], field: str) -> dict[str, Any]:
    """Predict each passage's last word. Perplexity is per word, as in lm-evaluation-harness."""
    pairs = []
    for number, example in enumerate(examples, start=1):
        passage = example.get(field) if isinstance(example, dict) else example
        if not isinstance(passage, str) or " " not in passage.strip():
            raise Error(f"example {number} is not LAMBADA's kind: it needs a {field!r} of two words or more.")
        context = passage.rstrip().rpartition(" ")[0].rstrip()
        pairs.append((context, passage.rstrip().removeprefix(context)))
    words = _score_texts(lm, pairs)
    accuracy = fmean(all(is_likeliest for _, is_likeliest in word) for word in words)
    return {"accuracy": accuracy, "perplexity": _exp(fmean(map(_loss, words))), "examples": len(words)}


def evaluate_hellaswag(lm: "LanguageModel", examples: list[Any]) -> dict[str, Any]:
    """Choose the ending with the lowest mean loss per token."""
    pairs = []
    for number, example in enumerate(examples, start=1):
        endings = example.get("endings") if isinstance(example, dict) else None
        has_texts = isinstance(endings, list) and all(isinstance(text, str) for text in [example.get("ctx"), *endings])
        has_label = has_texts and str(example.get("label")) in map(str, range(len(example["endings"])))
        require(has_label, f"example {number} is not HellaSwag's kind: it needs ctx, endings and a label.")
        pairs += [(example["ctx"], " " + ending) for ending in example["endings"]]
    means = (_loss(ending) / len(ending) for ending in _score_texts(lm, pairs))
    right = 0
    for example in examples:
        its_means = list(islice(means, len(example["endings"])))
        right += its_means.index(min(its_means)) == int(example["label"])
    return {"accuracy": right / len(examples), "examples": len(examples)}
