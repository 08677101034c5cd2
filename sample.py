"""Continue text with a GPT-2. `gptlet sample` runs this file too. Tokens are drawn in model/generate.py.

python sample.py "Once upon a time"                     with the run that was trained last
python sample.py "Once" --num-samples 3 --top-p 0.9
python sample.py "The meaning of life is" --model gpt2  with OpenAI's GPT-2
python sample.py --help
"""

import json
import sys
from dataclasses import asdict

from gptlet import commands, errors, handover
from gptlet.run.folder import last_run, model_metadata
from gptlet.run.huggingface import load_model, open_model, read_weights
from gptlet.runtime import choose_device
from gptlet.sampling.half_weights import place_for_inference
from gptlet.sampling.sampler import Sampler, cache_works, read_prompts
from gptlet.settings import SampleSettings
from gptlet.terminal import show
from gptlet.tokens.tokenizer import load_tokenizer


def print_samples(
    sampler: Sampler, prompts: list[str], settings: SampleSettings, echo: bool = True, between: str = "\n---\n"
) -> None:
    """Print each sample, after its prompt if `echo`. A lone sample is shown piece by piece, as it is drawn."""
    if settings.json:
        for sample in sampler.samples(prompts, settings):
            show(json.dumps(asdict(sample)))
    elif len(prompts) * settings.num_samples > 1:
        for index, sample in enumerate(sampler.samples(prompts, settings)):
            if index > 0:
                show(between, end="")
            show(sample.prompt + sample.text if echo else sample.text)
    else:
        pieces = sampler.stream(prompts[0], settings)
        if echo:
            show(prompts[0], end="")
        for piece in pieces:
            show(piece, end="")
        show("")


def main(arguments: list[str]) -> None:
    """Load a model and its tokenizer, and print samples for the prompts."""
    try:
        settings = handover.parse_sampling_flags(arguments)
    except errors.NeedsToolbox as reason:  # for a chat, say. A run on a plain text never needs gptlet/toolbox/
        return handover.toolbox_module("commands.sample", reason).main(arguments, print_samples)

    prompts = read_prompts(settings) or [""]
    device = choose_device(settings.device)
    stored = open_model(settings.model or last_run())
    tokenizer = load_tokenizer(stored.name)
    weights = read_weights(stored)
    model = load_model(stored, weights, model_metadata(stored.path))  # raises if model/ now gives other logits
    use_cache = cache_works(model, stored.is_gpt2)  # an edit to the model can break the KV cache
    place_for_inference(model, device, settings.precision, stored.is_gpt2)
    print_samples(Sampler(model, tokenizer, use_cache), prompts, settings)


if __name__ == "__main__":
    sys.exit(commands.exit_status(main, sys.argv[1:]))
