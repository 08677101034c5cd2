"""sample --copied: how much of a sample is verbatim from the training text, which is read a piece at a time."""

import codecs
import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import groupby, islice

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
AT_ONCE = 256  # samples, for each pass over the training text
Copies = tuple[set[int], str]  # the places in a sample that lie in a copied span, and the longest such span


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
        hits = defaultdict(set)  # by sample: where the text has a block of it
        for start in range(0, len(text), HALF_SPAN):
            for number in samples_with.get(text[start : start + HALF_SPAN], ()):
                hits[number].add(start)
        for number, starts in hits.items():
            _lengthen(ends[number], samples[number], BETWEEN.join(_passages_around(starts, text)))
    return list(map(_copies, samples, ends))


def _passages_around(starts: set[int], text: str) -> set[str]:
    """Each run of blocks that a sample holds, and a block on either side. A span can reach no further."""
    firsts = sorted(start for start in starts if start - HALF_SPAN not in starts)
    lasts = sorted(start for start in starts if start + HALF_SPAN not in starts)
    return {text[max(0, first - HALF_SPAN) : last + 2 * HALF_SPAN] for first, last in zip(firsts, lasts, strict=True)}


def _lengthen(ends: list[int], sample: str, passages: str) -> None:
    reached = 0
    for start in range(len(sample)):
        reached = max(reached, ends[start])
        end = max(reached + 1, start + MIN_SPAN)
        while end <= len(sample) and sample[start:end] in passages:
            ends[start] = reached = end
            end += 1


def _copies(sample: str, ends: list[int]) -> Copies:
    places = {place for start, end in enumerate(ends) for place in range(start, end)}
    return places, max((sample[start:end] for start, end in enumerate(ends)), key=len, default="")


def print_with_copies(lm: LanguageModel, prompts: list[str], flags: SampleFlags, echo: bool) -> None:
    corpus, _ = corpus_of_run(lm.name, "To sample all the same, leave --copied out.")
    samples = lm.sampler().samples(prompts, flags)
    while group := list(islice(samples, AT_ONCE)):
        found = find_copies([sample.text for sample in group], training_text(corpus))
        for sample, (places, longest) in zip(group, found, strict=True):
            share = len(places) / max(1, len(sample.text))
            if flags.json:
                show(json.dumps(asdict(sample) | {"copied": share, "longest_copy": longest}))
                continue
            show(sample.prompt if echo else "", end="")
            for is_copied, its_places in groupby(range(len(sample.text)), key=places.__contains__):
                part = "".join(sample.text[place] for place in its_places)
                if is_copied and sys.stdout.isatty():
                    print(f"\x1b[7m{printable(part)}\x1b[0m", end="")  # in reverse video
                else:
                    show(part, end="")
            spans = f", in spans of up to {len(longest):,} characters" if longest else ""
            show(f"\n--- Of this sample, {share:.0%} is verbatim from the training text{spans}.")
