"""Preparing text with OpenAI's tokenizer, beside bare tiktoken on as many threads."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tiktoken

from benchmarks.common import gpt2_folder, in_turns, print_table, text_of
from gptlet.settings import PrepareSettings
from gptlet.tokens.text import find_text, load_corpus
from gptlet.tokens.tokenizer import END_OF_TEXT, WORDS, load_tokenizer


def report(rounds: int, scratch: Path, source: Path | None) -> None:
    folder, text = gpt2_folder(scratch), text_of(source)
    text *= max(1, 100_000_000 // len(text))
    byte_count = (scratch / "text.txt").write_bytes(text.encode())
    tokenizer = load_tokenizer(str(folder))
    ranks = {piece: rank for rank, piece in enumerate(tokenizer.token_bytes[:-1])}
    encoding = tiktoken.Encoding("gpt2", pat_str=WORDS, mergeable_ranks=ranks, special_tokens={END_OF_TEXT: len(ranks)})
    pieces = [text[at : at + 2**18] for at in range(0, len(text), 2**18)]

    def bare() -> None:  # its fastest call, on text that is in memory already, and writing nothing
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda piece: len(encoding.encode_to_numpy(piece, disallowed_special=())), pieces))

    def ours(name: str) -> None:
        settings = PrepareSettings(text=(str(scratch / name),), tokenizer=str(folder), out=str(scratch / "tokens"))
        load_corpus(find_text(settings.text, ()), settings, tokenizer)
        shutil.rmtree(scratch / "tokens")

    (scratch / "page.txt").write_bytes(text[:2000].encode())
    rivals = {"gptlet prepare": lambda: ours("text.txt"), "bare tiktoken": bare, "start-up": lambda: ours("page.txt")}
    seconds = in_turns(rivals, rounds)
    start_up = seconds.pop("start-up")  # writing the tokenizer, which bare tiktoken is spared too
    seconds["gptlet prepare"] -= start_up
    rows = [[name, f"{byte_count / 1e6 / s:.1f} ({s / seconds['gptlet prepare']:.2f})"] for name, s in seconds.items()]
    print_table(
        f"Tokenizing {byte_count / 1e6:.0f} MB, less {start_up:.1f} s of start-up",
        ["", "MB/s (gptlet's multiple)"],
        rows,
    )
