"""gptlet sample, for any model: with templates, a chat's history, and prompts that are asked for."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from gptlet.errors import Error
from gptlet.flags import read_flags
from gptlet.sampling.sampler import read_prompts
from gptlet.terminal import note, show
from gptlet.tokens.corpus import Corpus
from gptlet.toolbox.chat.examples import examples_in
from gptlet.toolbox.chat.history import reply
from gptlet.toolbox.chat.template import Turn, question_in
from gptlet.toolbox.sampling.copying import print_with_copies
from gptlet.toolbox.sampling.language_model import LanguageModel, load_language_model
from gptlet.toolbox.settings import DrawFlags, SampleFlags, with_hints


def main(arguments: list[str], print_samples: Callable[..., None]) -> None:
    """`print_samples` is sample.py's."""
    with with_hints():
        given = read_flags(SampleFlags, arguments, "sample", words="prompt")
    flags = SampleFlags(**given)
    prompts = read_prompts(flags)
    lm = load_language_model(flags.model, flags.device, flags.precision, flags.compile, flags.tokenizer)
    options = {name: value for name, value in given.items() if hasattr(DrawFlags, name)}
    flags = replace(flags, **asdict(lm.draw_flags(options)))
    form = lm.tokenizer.form
    echo = form != "pairs" or flags.raw  # an answer is shown without its question

    def write(prompts: list[str]) -> None:
        if flags.copied:
            print_with_copies(lm, prompts, flags, echo)
        else:
            print_samples(lm.sampler(), prompts, flags, echo, between="" if form == "lines" else "\n---\n")

    if prompts or not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        write(prompts or [""])
    elif lm.tokenizer.has_turns and not (flags.raw or flags.json or flags.copied) and flags.num_samples == 1:
        chat(lm, flags)
    else:
        for prompt in ask_for("some text for the model to continue"):
            with suppress(KeyboardInterrupt):  # it stops this sample alone
                write([prompt])
            show("")


def chat(lm: LanguageModel, flags: SampleFlags) -> None:
    history: list[Turn] = []
    for question in ask_for("a message, or an empty line for a new chat"):
        if not question.strip():
            history.clear()
            continue
        try:
            answer, pieces = reply(lm.sampler(), lm.tokenizer, [*history, Turn("user", question)], flags)
            for piece in pieces:
                show(piece, end="")
            history += [Turn("user", question), Turn("assistant", answer.sample().text)]
        except Error as error:  # as for a question that is too long, which need not end a chat
            note(f"error: {error}")
            continue
        except KeyboardInterrupt:  # it stops this answer alone
            pass
        show("")


def ask_for(what: str) -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() its history and line editing)
    note(f"Type {what}; \\n is a newline. Ctrl-C stops a sample, Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            yield input("> ").replace("\\n", "\n")
    show("")


def show_answers(folder: Path, corpus: Corpus) -> None:
    try:
        lm = load_language_model(folder, "cpu", "float32")  # a few answers would not repay making 16-bit copies
    except Error as error:  # train.py may have changed the model after building it
        note(f"There are no answers to show, since {error}")
        return
    train, val = examples_in(corpus)
    examples = val if len(val.rows) else train
    note("\nValidation questions:" if len(val.rows) else "\nQuestions that it was trained on:")
    chosen = [examples.first_exchange(number) for number in np.unique(np.arange(4) * len(examples.rows) // 4)]
    answers = lm.generate([prompt for prompt, _, _ in chosen], raw=True, max_new_tokens=100, temperature=0)
    for (prompt, true, _), answer in zip(chosen, answers, strict=True):
        question = question_in(prompt.replace(lm.tokenizer.end_token, "\n"), lm.tokenizer.system)
        show(f"Question  {question:.400}")
        show(f"Model     {answer.text.removeprefix(' ')}")
        show(f"True      {true.removeprefix(' '):.400}\n")
