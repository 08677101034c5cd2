"""gptlet sample --copied"""

import json
import sys
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING, Any

from gptlet.settings import SampleFlags
from gptlet.terminal import printable, show

if TYPE_CHECKING:
    from gptlet.inference.copying import Copies
    from gptlet.inference.language_model import LanguageModel

AT_ONCE = 256  # samples, for each pass over the training text


def write_with_copies(
    lm: "LanguageModel", prompts: list[str], flags: SampleFlags, options: dict[str, Any], is_answer: bool
) -> None:
    from gptlet.inference.copying import describe, find_copies, training_text
    from gptlet.run.stored_text import corpus_of_run

    corpus, _ = corpus_of_run(lm.name, "To sample all the same, leave --copied out.")
    samples = lm.each_sample(prompts, **options)
    while group := list(islice(samples, AT_ONCE)):
        found = find_copies([sample.text for sample in group], training_text(corpus))
        for sample, copies in zip(group, found, strict=True):
            if flags.json:
                show(json.dumps(asdict(sample) | {"copied": copies.share, "longest_copy": copies.longest}))
            else:
                _show_marked("" if is_answer else sample.prompt, copies)
                show(f"--- Of this sample, {describe([copies])}.")


def _show_marked(prompt: str, copies: "Copies") -> None:
    from rich.console import Console
    from rich.text import Text

    if not sys.stdout.isatty():
        show(prompt + copies.text)
        return
    parts = [(printable(part), "reverse" if is_copied else "") for part, is_copied in copies.parts()]
    Console().print(Text.assemble(printable(prompt), *parts), soft_wrap=True)
