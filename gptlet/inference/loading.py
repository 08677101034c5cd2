"""From a MODEL's name to a LanguageModel on its device."""

import torch

from gptlet.formats.exporting import origin_of_model
from gptlet.formats.generation import load_generation
from gptlet.formats.huggingface import open_model, tokenizer_for
from gptlet.formats.loading import load_model
from gptlet.inference.compiled import CompiledDecode
from gptlet.inference.half_weights import place_for_inference
from gptlet.inference.language_model import LanguageModel
from gptlet.model.cache import KVCache
from gptlet.model.generate import decode, prefill
from gptlet.model.gpt import GPT, evaluating
from gptlet.runtime import CPU, can_compile, choose_device, note_no_compiler, own_torch_state
from gptlet.terminal import note


@own_torch_state()
def load_language_model(
    name: str, device_name: str, precision: str, compile: bool = False, other_tokenizer: str | None = None
) -> LanguageModel:
    device = choose_device(device_name)
    stored = open_model(name)
    tokenizer = tokenizer_for(stored, other_tokenizer)
    generation = load_generation(stored, tokenizer.eot)
    if defaults := generation.defaults():
        note(f"{name} has its own defaults for sampling: {', '.join(f'{k}={v}' for k, v in defaults.items())}.")

    model = load_model(stored, tokenizer.vocab_size)
    cache_works = bool(stored.activation) or _cache_works(model)
    if not cache_works:
        note(
            "With its KV cache this edited model gives other logits, so it samples without one, more slowly.\n"
            "Use the `positions` that each block is given, and let tokens meet only in `attend`."
        )
    if compile and device.type == "cpu":
        note("Going on without torch.compile, since a CPU decodes faster without it.")
        compile = False
    if compile and not can_compile(device):
        note_no_compiler(device)
        compile = False
    half_weights = place_for_inference(model, device, precision, compile)
    compiled = CompiledDecode() if compile else None
    origin = origin_of_model(stored)
    return LanguageModel(model, tokenizer, generation, origin, name, half_weights, compiled, cache_works)


def _cache_works(model: GPT) -> bool:
    """Whether decoding with the KV cache gives the logits of a plain pass. An edit may mix tokens behind its back."""
    time = min(model.config.context, 6)
    ids = torch.arange(3 * time).view(3, time)
    with evaluating(model):
        uncached = model(ids)  # (3, time, vocab)
        for lengths in ([time - 1] * 3, [time - 1, time // 2, 1]):  # rows of one length, and of several
            cache = KVCache(3, time, CPU)
            texts = {row: tuple(ids[row, :length].tolist()) for row, length in enumerate(lengths)}
            try:
                prefill(model, cache, texts)
                cache.set_lengths(lengths)
                cached = decode(model, cache, ids[range(3), lengths])
            except (RuntimeError, TypeError, ValueError, IndexError):
                return False
            expected = uncached[range(3), lengths]
            if not torch.allclose(cached, expected, atol=1e-4 * float(expected.nan_to_num(0, 0, 0).abs().max())):
                return False
    return True
