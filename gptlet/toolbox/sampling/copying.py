"""sample --copied: how much of a sample is verbatim from the training text, which is read a piece at a time."""

import codecs
import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice

import numpy as np

from gptlet.terminal import printable, show
from gptlet.tokens.corpus import Corpus
from gptlet.toolbox.corpus.loading import corpus_of_run
from gptlet.toolbox.sampling.language_model import LanguageModel
from gptlet.toolbox.settings import SampleFlags

MIN_SPAN = 50  # characters
HALF_SPAN = MIN_SPAN // 2  # cut a text into blocks of this length, and any such span holds a whole one
PIECE = 2**16  # tokens
BETWEEN = "\ud800"  # half a surrogate pair, which no decoded text holds


@dataclass(frozen=True)
class Copies:
    text: str
    spans: list[tuple[int, int]]  # the starts and ends of those that lie in no longer one, in order. They may overlap

    def parts(self) -> Iterator[tuple[str, bool]]:
        """All of the text, each part with whether it is copied."""
        done = 0
        for start, end in self.spans:
            yield self.text[done:start], False
            yield self.text[max(start, done) : end], True
            done = end
        yield self.text[done:], False

    @property
    def length(self) -> int:
        return sum(len(part) for part, is_copied in self.parts() if is_copied)

    @property
    def share(self) -> float:
        return self.length / max(1, len(self.text))

    @property
    def longest(self) -> str:
        return max((self.text[start:end] for start, end in self.spans), key=len, default="")


def training_text(corpus: Corpus) -> Iterator[str]:
    tokens = corpus.train
    utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # a token can end in the middle of a character
    token_bytes = np.array(corpus.tokenizer.token_bytes, dtype=object)
    for start in range(0, len(tokens), PIECE):
        [ids] = tokens.windows(np.array([start]), min(PIECE, len(tokens) - start))
        yield utf8.decode(b"".join(token_bytes[ids].tolist()))


def find_copies(samples: list[str], pieces: Iterable[str]) -> list[Copies]:
    samples_with = defaultdict(set)  # for every block that a sample holds
    for number, sample in enumerate(samples):
        for start in range(len(sample) - HALF_SPAN + 1):
            samples_with[sample[start : start + HALF_SPAN]].add(number)
    # For each place in each sample: where the longest copy ends that starts there.
    ends = [[0] * len(sample) for sample in samples]

    overlap = max([1, *map(len, samples)])  # so that any span lies whole in one piece
    text = ""
    for piece in pieces:
        text = text[-overlap:] + piece
        hits = defaultdict(list)
        for start in range(0, len(text), HALF_SPAN):
            for number in samples_with.get(text[start : start + HALF_SPAN], ()):
                hits[number].append(start)
        for number, starts in hits.items():
            _lengthen(ends[number], samples[number], BETWEEN.join(_passages_around(starts, text)))
    return [Copies(sample, _outermost(its_ends)) for sample, its_ends in zip(samples, ends, strict=True)]


def _passages_around(starts: list[int], text: str) -> set[str]:
    """Each run of blocks that a sample holds, and a block on either side. A span can reach no further."""
    firsts = [start for start, before in zip(starts, [None, *starts], strict=False) if before != start - HALF_SPAN]
    lasts = [start for start, after in zip(starts, [*starts[1:], None], strict=True) if after != start + HALF_SPAN]
    return {text[max(0, first - HALF_SPAN) : last + 2 * HALF_SPAN] for first, last in zip(firsts, lasts, strict=True)}


def _lengthen(ends: list[int], sample: str, passages: str) -> None:
    reached = 0
    for start in range(len(sample)):
        reached = max(reached, ends[start])
        end = max(reached + 1, start + MIN_SPAN)
        while end <= len(sample) and sample[start:end] in passages:
            ends[start] = reached = end
            end += 1


def _outermost(ends: list[int]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for start, end in enumerate(ends):
        if end > (spans[-1][1] if spans else 0):
            spans.append((start, end))
    return spans


def describe(copies: list[Copies]) -> str:
    share = sum(each.length for each in copies) / max(1, sum(len(each.text) for each in copies))
    if all(len(each.text) < MIN_SPAN for each in copies):
        return f"too little was written to tell: only a span of {MIN_SPAN} characters counts as copied"
    if not share:
        return f"no span of {MIN_SPAN} characters is verbatim from the training text"
    longest = max(len(each.longest) for each in copies)
    return f"{max(share, 0.01):.0%} is verbatim from the training text, in spans of up to {longest:,} characters"


AT_ONCE = 256  # samples, for each pass over the training text


def print_with_copies(lm: LanguageModel, prompts: list[str], flags: SampleFlags, echo: bool) -> None:
    corpus, _ = corpus_of_run(lm.name, "To sample all the same, leave --copied out.")
    samples = lm.sampler().samples(prompts, flags)
    while group := list(islice(samples, AT_ONCE)):
        found = find_copies([sample.text for sample in group], training_text(corpus))
        for sample, copies in zip(group, found, strict=True):
            if flags.json:
                show(json.dumps(asdict(sample) | {"copied": copies.share, "longest_copy": copies.longest}))
            else:
                _show_marked(sample.prompt if echo else "", copies)
                show(f"--- Of this sample, {describe([copies])}.")


def _show_marked(prompt: str, copies: Copies) -> None:
    from rich.console import Console
    from rich.text import Text

    if not sys.stdout.isatty():
        show(prompt + copies.text)
        return
    parts = [(printable(part), "reverse" if is_copied else "") for part, is_copied in copies.parts()]
    Console().print(Text.assemble(printable(prompt), *parts), soft_wrap=True)
