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
from gptlet.commands.prompts import ask_for_prompts, at_a_terminal, read_prompts
from gptlet.settings import SampleFlags
from gptlet.terminal import show


def write(lm: "gptlet.LanguageModel", prompts: list[str], flags: SampleFlags, options: dict[str, Any]) -> None:
    """Stream one sample as it is drawn, or draw several in batches."""
    is_answer = lm.tokenizer.form == "pairs" and not flags.raw  # which is shown without its question
    if flags.json:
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


def run(flags: SampleFlags, options: dict[str, Any]) -> None:
    """`options` are those of the flags that `lm.generate` takes, such as temperature and top_k."""
    prompts = read_prompts(flags)
    lm = gptlet.load(flags.model, flags.device, flags.precision, compile=flags.compile, tokenizer=flags.tokenizer)
    if prompts or not at_a_terminal():
        write(lm, prompts or [""], flags, options)
        return
    for prompt in ask_for_prompts():
        try:
            write(lm, [prompt], flags, options)
        except KeyboardInterrupt:  # it stops this sample alone
            show("")


if __name__ == "__main__":
    sys.exit(main(["sample", *sys.argv[1:]], script=__file__))  # which reads the flags, and calls run()
