"""The README.md of an exported model. It has no training text and no local path."""

import json
import re
from pathlib import Path

from gptlet.formats.tensors import weights_metadata
from gptlet.formats.weights import count_parameters
from gptlet.hub import SHORT_NAMES
from gptlet.language_model import LanguageModel
from gptlet.run.folders import DEFAULTS, read_run
from gptlet.run.metrics import read_rows
from gptlet.settings import MODEL_OPTIONS
from gptlet.terminal import count, printable

RECIPE = ("optimizer", "lr", "muon_lr", "batch_size", "context", "weight_decay", "dropout", "warmup", "seed")
USE = {
    "text": ('"Once upon a time"', "It continues text, and does not answer questions."),
    "lines": ('""', "It writes one item of a list for each sample."),
    "pairs": ('[{"role": "user", "content": "Your question"}]', "It answers questions, put in its chat template."),
}


def _as_text(value: object) -> str:
    """Neither Markdown nor HTML, whatever a user has called things."""
    return re.sub(r"[^\w ,.]|_", lambda match: f"&#{ord(match[0])};" if match[0] != "-" else "-", printable(str(value)))


def _hub_id(name: str) -> str | None:
    name = SHORT_NAMES.get(name, name)
    return name if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not Path(name).exists() else None


def _training(folder: Path) -> tuple[str | None, dict[str, object]]:
    """The model that it started from, if that is on the hub, and what is known of its training."""
    run_folder = folder if (folder / "run.toml").exists() else folder.parent.parent  # of checkpoints/step-N
    best = weights_metadata(folder)
    if not ((run_folder / "run.toml").exists() and "step" in best):
        return None, {}
    run, step = read_run(run_folder), int(best["step"])
    settings, base = run.settings, _hub_id(run.settings.get("init", ""))
    tokens = next((row.get("token_count", 0) for row in read_rows(run_folder) if row["step"] == step), 0)
    facts: dict[str, object] = {
        "Started from": base or ("another model" if "init" in settings else "random weights"),
        "Trained for": f"{step:,} steps, {count(tokens)} tokens",
    }
    unused = {"muon_lr"} if settings.get("optimizer") != "muon" else set()
    facts |= {
        name.replace("_", " ").capitalize(): settings[name] for name in RECIPE if name in settings.keys() - unused
    }
    if "val_loss" in best:
        facts["Held-out loss, in nats a token"] = f"{float(best['val_loss']):.3f}"
    if "val_bits_per_byte" in best:
        facts["Held-out bits per byte"] = f"{float(best['val_bits_per_byte']):.3f}"
    return base, facts


def model_card(lm: LanguageModel, source: str, title: str, is_gpt2: bool) -> str:
    config, (prompt, purpose) = lm.model.config, USE[lm.tokenizer.form]
    base, training = _training(Path(source).expanduser())
    base = base or _hub_id(source)
    shape = {
        "Parameters": f"{count_parameters(lm.model):,}",
        **{"Layers": config.n_layer, "Heads": config.n_head, "Width": config.n_embd},
        **{"Context": config.context, "Vocabulary": config.vocab_size},
        **{name: getattr(config, name) for name in MODEL_OPTIONS if getattr(config, name) != DEFAULTS[name]},
    }
    lines = ["---", *["library_name: transformers"] * is_gpt2, "pipeline_tag: text-generation", "tags: [gptlet]"]
    lines += [*[f"base_model: {json.dumps(base)}"] * bool(base), "---", "", f"# {_as_text(title)}", ""]
    kind = "A GPT-2 model." if is_gpt2 else "An edited GPT-2, which runs only with the gptlet code that trained it."
    lines += [f"{kind} {purpose} It can repeat its training text word for word."]
    for heading, facts in (("Shape", shape), ("Training", training)):
        if facts:
            rows = [f"| {_as_text(name)} | {_as_text(value)} |" for name, value in facts.items()]
            lines += ["", f"## {heading}", "", "| | |", "|---|---|", *rows]

    lines += ["", "## Use", "", "Put this model's folder or hub id in the place of MODEL.", ""]
    typed = '"Your question"' if lm.tokenizer.form == "pairs" else prompt
    lines += ["```sh", f"gptlet sample {typed} --model MODEL", "```"]
    if is_gpt2:
        prompt = "generate.tokenizer.eos_token" if lm.tokenizer.form == "lines" else prompt
        lines += [
            "",
            "```python",
            "from transformers import pipeline",
            "",
            'generate = pipeline("text-generation", "MODEL")',
        ]
        most = max(1, min(50, config.context // 4))
        lines += [f'print(generate({prompt}, max_new_tokens={most})[0]["generated_text"])', "```"]
    return "\n".join(lines) + "\n"
