"""gptlet export"""

from dataclasses import dataclass
from typing import Literal

import gptlet
from gptlet.errors import require
from gptlet.files import user_path
from gptlet.hub import newest_run
from gptlet.parsing import parse_flags
from gptlet.settings import option
from gptlet.terminal import note, show


@dataclass(frozen=True)
class Flags:
    """Write a model for others to use: a folder with a model card, or a GGUF file for llama.cpp and ollama."""

    model: tuple[str, ...] = ()
    """A run, or any other model. Unset: the newest run under runs/."""
    out: str = option()
    """A new folder, or a file whose name ends in .gguf."""
    precision: Literal["float16", "float32"] = option()
    """Of the weights. Unset: float16 in a GGUF file, and float32 in a folder."""
    tokenizer: str = option()
    """For a model that has no tokenizer files: a model whose tokenizer to use."""


def run(arguments: list[str]) -> None:
    flags = Flags(**parse_flags(Flags, arguments, "gptlet export", words="model"))
    require(flags.out, "say where to write: --out FOLDER, or --out FILE.gguf.")
    require(len(flags.model) < 2, "name one MODEL.")
    name, out = flags.model[0] if flags.model else newest_run(), user_path(flags.out)
    lm = gptlet.load(name, "cpu", "float32", tokenizer=flags.tokenizer)
    if out.suffix.lower() == ".gguf":
        from gptlet.formats.gguf_file import save_gguf

        save_gguf(lm.model, lm.tokenizer, lm.generation, out, half=flags.precision != "float32")
    else:
        from gptlet.formats.huggingface import claimed_activation
        from gptlet.formats.saving import save_model
        from gptlet.model_card import model_card

        card = model_card(lm, name, out.resolve().name, is_gpt2=bool(claimed_activation(name)))
        save_model(lm.model, lm.tokenizer, lm.generation, out, {}, card, half=flags.precision == "float16")
        note("Read its README.md, and add a licence and what the text was. Then: hf upload OWNER/NAME FOLDER")
    show(str(out))
