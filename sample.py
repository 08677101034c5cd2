"""Continue text with a GPT-2. `gptlet sample` runs this file too. Tokens are drawn in model/generate.py.

python sample.py "Once upon a time"                     with the run that was trained last
python sample.py "Once" --num-samples 3 --top-p 0.9
python sample.py "The meaning of life is" --model gpt2  with OpenAI's GPT-2
python sample.py --help
"""

import json
import sys
from dataclasses import asdict
from typing import Any

import gptlet
from gptlet.commands import main
from gptlet.commands.copied import write_with_copies
from gptlet.commands.prompts import ask_for_prompts, at_a_terminal, read_prompts
from gptlet.settings import SampleFlags
from gptlet.terminal import note, show
from gptlet.text.template import Turn


def write(lm: "gptlet.LanguageModel", prompts: list[str], flags: SampleFlags, options: dict[str, Any]) -> None:
    """Stream one sample as it is drawn, or draw several in batches."""
    is_answer = lm.tokenizer.form == "pairs" and not flags.raw  # which is shown without its question
    if flags.copied:
        write_with_copies(lm, prompts, flags, options, is_answer)
    elif flags.json:
        for sample in lm.each_sample(prompts, **options):
            show(json.dumps(asdict(sample)))
    elif len(prompts) * flags.num_samples > 1:
        separator = "" if lm.tokenizer.form == "lines" else "\n---\n"
        for index, sample in enumerate(lm.each_sample(prompts, **options)):
            if index > 0:
                show(separator, end="")
            show(sample.text if is_answer else sample.prompt + sample.text)
    else:
        pieces = lm.stream(prompts[0], **options)
        show("" if is_answer else prompts[0], end="")
        for piece in pieces:
            show(piece, end="")
        show("")


def answer(lm: "gptlet.LanguageModel", history: list[Turn], question: str, options: dict[str, Any]) -> None:
    """Stream a reply that knows the earlier turns, and add both to them."""
    reply, pieces = lm.reply([*history, Turn("user", question)], options)
    for piece in pieces:
        show(piece, end="")
    show("")
    history += [Turn("user", question), Turn("assistant", reply.sample().text)]


def run(flags: SampleFlags, options: dict[str, Any]) -> None:
    """`options` are those of the flags that `lm.generate` takes, such as temperature and top_k."""
    prompts = read_prompts(flags)
    lm = gptlet.load(flags.model, flags.device, flags.precision, compile=flags.compile, tokenizer=flags.tokenizer)
    if prompts or not at_a_terminal():
        write(lm, prompts or [""], flags, options)
        return
    is_chat = lm.tokenizer.has_turns and not (flags.raw or flags.json or flags.copied) and flags.num_samples == 1
    history: list[Turn] = []
    for prompt in ask_for_prompts(is_chat):
        try:
            if not is_chat:
                write(lm, [prompt], flags, options)
            elif prompt.strip():
                answer(lm, history, prompt, options)
            else:
                history.clear()
                note("This is a new chat.")
        except gptlet.Error as error:  # as for a question that is too long, which need not end a chat
            if not history:
                raise
            note(f"error: {error}")
        except KeyboardInterrupt:  # it stops this sample alone
            show("")


if __name__ == "__main__":
    sys.exit(main(["sample", *sys.argv[1:]], run))  # reads the flags, and calls run(flags, options)
