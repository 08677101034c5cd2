"""Write a corpus's training and validation tokens, so that nothing in the second is in the first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gptlet.errors import require
from gptlet.settings import TextSettings
from gptlet.terminal import plural, size, working
from gptlet.text.sources import Source
from gptlet.tokens import overlap
from gptlet.tokens.examples import Encoded, each_example, write_examples
from gptlet.tokens.shards import write_shards
from gptlet.tokens.tokenizer import Tokenizer
from gptlet.tokens.tokenizing import Written, write_tokens

MIN_EXAMPLES = 100  # of fewer, none is held out unasked
UNFILTERED = "all"  # the stem of the training tokens, until they have been compared with the validation tokens


@dataclass
class Filtered:
    shards: list[dict[str, Any]]
    share_left_out: float
    amount_left_out: str


def write_split(
    sources: Sequence[Source], val: Sequence[Source], settings: TextSettings, tokenizer: Tokenizer, folder: Path
) -> Written:
    def again(fraction: float, *notes: str) -> Written:
        for file in folder.glob("*.bin"):
            file.unlink()
        written = write_split(sources, val, replace(settings, val_fraction=fraction), tokenizer, folder)
        return replace(written, notes=[*written.notes, *notes])

    if settings.allow_overlap or (settings.val_fraction == 0 and not val):
        return write_tokens(sources, val, settings, tokenizer, folder / "train")
    written = write_tokens(sources, val, settings, tokenizer, folder / UNFILTERED)
    is_unasked = settings.val_fraction is None and not val
    if settings.form != "text" and not val:
        if is_unasked and written.example_count < MIN_EXAMPLES:
            return again(0, f"Of under {MIN_EXAMPLES} examples none is held out. To have some, give --val-fraction.")
        enough = min(0.5, 2 / max(1, written.example_count))
        if not is_unasked and not written.val and settings.val_fraction < enough:
            return again(enough)

    filtered = (_filter_text if settings.form == "text" else _filter_examples)(written, settings, tokenizer, folder)
    if is_unasked and filtered.share_left_out > 0.5:
        return again(0, "None is held out: the text repeats itself so much that any sample is in most of the rest.")
    require(
        filtered.share_left_out < 0.99,
        "the validation text holds all of the training text. Name another --val, or give --val-fraction 0.",
    )
    notes = written.notes
    if filtered.share_left_out:
        notes = [*notes, f"Left {filtered.amount_left_out} out of training, since the validation text has the same."]
    return replace(written, train=filtered.shards, notes=notes)


def _filter_text(written: Written, settings: TextSettings, tokenizer: Tokenizer, folder: Path) -> Filtered:
    val = None
    if written.train and written.val:
        val = overlap.validation_passages(folder, written.train, written.val, tokenizer)

    def blocks() -> Iterator[np.ndarray]:
        with working("Looking for validation text", len(written.train)) as bar:
            for shard in written.train:
                path = folder / shard["file"]
                if val:
                    yield from overlap.without_shared(path, val, tokenizer)
                else:
                    yield from (chunk.ids[chunk.own] for chunk in overlap.chunks_of(path, tokenizer))
                path.unlink()  # so that the disk never holds the tokens twice
                bar(advance=1)

    shards = write_shards(blocks(), tokenizer, folder / "train")
    before, after = (sum(shard["byte_count"] for shard in each) for each in (written.train, shards))
    return Filtered(shards, 1 - after / before if before else 0, size(before - after))


def _filter_examples(written: Written, settings: TextSettings, tokenizer: Tokenizer, folder: Path) -> Filtered:
    """An example goes if it is a held-out one, token for token. A short line may recur."""
    val = each_example(folder / "val", written.val, tokenizer)
    hashes = np.sort(np.fromiter((overlap.example_hash(ids) for ids, _ in val), np.uint64))
    min_bytes = overlap.MIN_DOCUMENT if settings.form == "lines" else 0
    total = left_out = 0

    def examples() -> Iterator[Encoded]:
        nonlocal total, left_out
        for ids, scored in each_example(folder / UNFILTERED, written.train, tokenizer):
            its_hash = np.uint64(overlap.example_hash(ids))
            is_held_out = its_hash in hashes[hashes.searchsorted(its_hash) :][:1]
            total += 1
            if is_held_out and tokenizer.byte_count(ids) >= min_bytes:
                left_out += 1
            else:
                yield ids, scored

    shards = write_examples(examples(), tokenizer, folder / "train")
    for file in folder.glob(f"{UNFILTERED}-*.bin"):
        file.unlink()
    return Filtered(shards, left_out / max(1, total), plural(left_out, "example"))
