"""What a folder says about generating: where to start, where to stop, and its own defaults."""

from dataclasses import dataclass, field
from typing import Any

from gptlet.files import read_json
from gptlet.run.huggingface import StoredModel

# transformers' names for what we have too. The second kind counts only with do_sample.
ALWAYS = {"repetition_penalty": 1.0, "min_new_tokens": 0, "stop_strings": []}
IF_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
# What we lack, with the value that turns it off.
LACKING: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "encoder_repetition_penalty", "guidance_scale", "typical_p"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "top_h", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens"), []),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "dola_layers"), []),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config")),
}


@dataclass(frozen=True)
class Generation:
    start: int | None = None  # what an empty prompt is. None: the end token
    stops: tuple[int, ...] | None = None  # None: the end token
    settings: dict[str, Any] = field(default_factory=dict)  # the others that change the result, by transformers' names

    def defaults(self) -> dict[str, Any]:
        """As options of `gptlet sample`."""
        ours = {name: value for name, value in self.settings.items() if name in ALWAYS | IF_SAMPLING}
        return {name.replace("stop_strings", "stop"): value for name, value in ours.items()}


def load_generation(stored: StoredModel) -> Generation:
    """generation_config.json wins over config.json as a whole, as in transformers."""
    path = stored.path / "generation_config.json"
    values = read_json(path) if path.is_file() else {"bos_token_id": 50256, "eos_token_id": 50256} | stored.values
    settings = {key: values[key] for key, off in (ALWAYS | LACKING).items() if values.get(key) not in (None, off)}
    if values.get("do_sample"):
        settings["do_sample"] = True
        settings |= {key: values.get(key, default) for key, default in IF_SAMPLING.items()}

    start = values.get("bos_token_id")
    has_start = isinstance(start, int) and 0 <= start < stored.config.vocab_size
    listed = values.get("eos_token_id")
    stops = tuple(stop for stop in (listed if isinstance(listed, list) else [listed]) if isinstance(stop, int))
    return Generation(start if has_start else None, stops, settings)
