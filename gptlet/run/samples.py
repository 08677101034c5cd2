"""What a run's model writes: for wandb as it trains, and for the terminal when it ends."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gptlet.data.corpus import Corpus
from gptlet.data.examples import Examples
from gptlet.data.template import question_in
from gptlet.language_model import LanguageModel, load_language_model
from gptlet.settings import Settings
from gptlet.terminal import command, note, show


def sample_of(lm: LanguageModel, corpus: Corpus, settings: Settings) -> Iterator[str]:
    """In pieces, as it is drawn."""
    data = corpus.val if len(corpus.val) else corpus.train
    if corpus.form == "lines":
        items = lm.generate(num_samples=10, max_new_tokens=min(settings.context, 200), seed=settings.seed)
        yield "\n".join(item.text for item in items)
    elif isinstance(data, Examples):
        chosen = [data.first_exchange(number) for number in np.unique(np.arange(4) * len(data.rows) // 4)]
        answers = lm.generate([prompt for prompt, _ in chosen], raw=True, max_new_tokens=100, temperature=0)
        yield "\n\n".join(
            f"Question  {question_in(prompt):.400}\n"
            f"Model     {answer.text.removeprefix(' ')}\n"
            f"True      {true.removeprefix(' '):.400}"
            for (prompt, true), answer in zip(chosen, answers, strict=True)
        )
    else:
        opening = ""
        if settings.init:  # Left to itself, a fine-tuned model starts as it learned to before. So give it a few words.
            text = corpus.tokenizer.decode(data.windows(np.array([1]), 12)[0])
            opening = text.split(corpus.tokenizer.end_token)[0].rpartition(" ")[0].strip()
        yield opening
        yield from lm.stream(opening, max_new_tokens=120, seed=settings.seed, stop="\n" * 6)


def show_sample(folder: Path, corpus: Corpus, settings: Settings) -> None:
    lm = load_language_model(folder, "cpu", "auto", compile=False)
    questions = "Held-out questions" if len(corpus.val) else "Questions that it was trained on"
    note("\n" + {"text": "A sample:", "lines": "Some samples:", "pairs": f"{questions}:"}[corpus.form])
    for piece in sample_of(lm, corpus, settings):
        show(piece, end="")
    show("")
    arguments = {"text": '"Your opening words"', "lines": '"" --num-samples 20', "pairs": '"Your question"'}
    note(f"\nFor more: {command('sample', '--model', folder)} {arguments[corpus.form]}")
