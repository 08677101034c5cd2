"""gptlet export"""

from dataclasses import dataclass
from typing import Literal

import gptlet
from gptlet.errors import require
from gptlet.files import user_path
from gptlet.settings import option
from gptlet.terminal import note, show

WORDS = "model"  # the field that takes the bare words


@dataclass(frozen=True)
class Flags:
    """Write a model for others to use: a folder with a model card, or a GGUF file for llama.cpp and ollama."""

    model: tuple[str, ...] = ()
    """A run, or any other model. Unset: the run trained last."""
    out: str = option()
    """A new folder, or a file whose name ends in .gguf."""
    precision: Literal["float16", "float32"] = option()
    """Of the weights. Unset: float16 in a GGUF file, and float32 in a folder."""
    force: bool = False
    """Replace what is at --out, even if it is not an earlier export of this model. A run is never touched."""
    tokenizer: str = option()
    """For a model that has no tokenizer files: a model whose tokenizer to use."""


def run(flags: Flags) -> None:
    require(flags.out, "say where to write: --out FOLDER, or --out FILE.gguf.")
    require(len(flags.model) < 2, "name one MODEL.")
    from gptlet.run.folder import last_run

    name = flags.model[0] if flags.model else last_run()
    out = user_path(flags.out)
    lm = gptlet.load(name, "cpu", "float32", tokenizer=flags.tokenizer)
    from gptlet.formats.exporting import Export, export_folder, export_gguf
    from gptlet.run.compare import training_facts

    export = Export(lm.model, lm.tokenizer, lm.generation, lm.origin)
    if out.suffix.lower() == ".gguf":
        export_gguf(export, out, half=flags.precision != "float32", force=flags.force)
    else:
        export_folder(export, out, training_facts(name), half=flags.precision == "float16", force=flags.force)
        note("Read its README.md, and add a licence and what the text was. Then: hf upload OWNER/NAME FOLDER")
    show(str(out))
