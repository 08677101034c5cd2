"""Parse a script's flags, and raise NeedsToolbox if they ask for more than the trainer does. Skip this on a first read.

The trainer handles one plain text, its own models and OpenAI's. Tables, chats and other people's models go to the
optional gptlet/toolbox/. That is decided from flags, names and a model's own files, with no network and no writing.
"""

import glob
import importlib
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from gptlet.errors import Error, NeedsToolbox, require
from gptlet.files import PACKAGE, read_json, user_path
from gptlet.flags import Arguments, read_config, read_flags, with_config
from gptlet.hub import SHORT_NAMES, WEIGHTS, is_local
from gptlet.run import folder as runs
from gptlet.settings import BUDGET, DEFAULTS, PrepareSettings, SampleSettings, Settings, TextSettings, flag
from gptlet.tokens.corpus import MANIFEST, PREPARED_FORMAT, is_prepared
from gptlet.tokens.reading import unpacked_name
from gptlet.tokens.tokenizer import Tokenizer, load_tokenizer

HAS_TOOLBOX = (PACKAGE / "toolbox" / "__init__.py").exists()
TOOLBOX_COMMANDS = {
    "runs": "compare runs side by side",
    "eval": "score a model on a text, LAMBADA or HellaSwag",
    "score": "give the probability of sentences and of their words",
    "attention": "show what each token of a prompt attends to",
    "export": "write a model to publish, or a GGUF file for llama.cpp",
    "cache": "show or clear the token cache",
}
NOT_PLAIN = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".feather", ".ipynb", ".bin"}
FOREIGN_FILES = ("generation_config.json", "adapter_config.json", "special_tokens_map.json", "added_tokens.json")


def toolbox_module(name: str, reason: object) -> ModuleType:
    """Import a module of the toolbox. If the toolbox has been deleted, say that `reason` needs it."""
    require(HAS_TOOLBOX, f"{reason}\nUnless that is a typo, it needs the toolbox, and gptlet/toolbox/ is missing.")
    return importlib.import_module(f"gptlet.toolbox.{name}")


def exit_if_help(command: str, arguments: Arguments) -> None:
    """If the arguments ask for --help, print the flags of the trainer and the toolbox, and exit."""
    if isinstance(arguments, list) and {"-h", "--help"} & set(arguments):
        kinds: dict[str, type] = {"train": Settings, "sample": SampleSettings, "prepare": PrepareSettings}
        if HAS_TOOLBOX:
            kinds = importlib.import_module("gptlet.toolbox.settings").SCRIPT_FLAGS
        read_flags(kinds[command], arguments, command, words="prompt" if command == "sample" else "text")


def parse_training_flags(arguments: Arguments) -> dict[str, Any]:
    """Return the settings given by flag or by --config, plus the text of a run that --out names."""
    exit_if_help("train", arguments)
    given = read_flags(Settings, arguments, "train", words="text")
    if "config" in given:
        given = with_config(Settings, given, read_config(given["config"]))
    Settings(**given)  # which checks them against each other
    given = runs.with_stored_text(given)
    if "out" in given and runs.is_run(Path(given["out"])):
        require_own_run(Path(given["out"]), given)
    require_own_inputs(given)
    return given


def parse_sampling_flags(arguments: list[str]) -> SampleSettings:
    exit_if_help("sample", arguments)
    settings = SampleSettings(**read_flags(SampleSettings, arguments, "sample", words="prompt"))
    is_at_a_terminal = sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()
    decline_if(HAS_TOOLBOX and is_at_a_terminal and not settings.prompt, "the trainer does not ask for prompts.")
    require_own_model(settings.model or runs.last_run(quietly=True))
    return settings


def parse_preparing_flags(arguments: Arguments) -> TextSettings:
    """Return PrepareSettings to write a prepared folder, or TextSettings to use the cache."""
    exit_if_help("prepare", arguments)
    given = read_flags(PrepareSettings, arguments, "prepare", words="text")
    require_own_inputs(given)
    decline_if("out" in given and has_earlier_format(user_path(given["out"])), "--out has an earlier format.")
    return PrepareSettings(**given) if asks_for_a_folder(arguments, given) else TextSettings(**given)


def asks_for_a_folder(arguments: Arguments, given: dict[str, Any]) -> bool:
    """The command always writes a prepared folder. `gptlet.prepare` uses the cache, unless it is given `out`."""
    return isinstance(arguments, list) or "out" in given


def decline_if(condition: object, reason: str) -> None:
    if condition:
        raise NeedsToolbox(reason)


def require_own_inputs(given: dict[str, Any]) -> None:
    for names in (given.get("text", ()), given.get("val", ())):
        shown = " ".join("a URL" if "://" in name else name for name in names)  # which may hold a password
        decline_if(not is_one_plain_text(names), f"{shown:.200} is not one plain text, prepared or not.")
    if "init" in given:
        require_own_model(given["init"])
    tokenizer = given.get("tokenizer", "auto")
    if tokenizer not in ("auto", "bytes") and not own_tokenizer(user_path(tokenizer)):
        require_own_model(tokenizer)


def is_one_plain_text(names: tuple[str, ...]) -> bool:
    """Whether the trainer reads this text itself. A missing or half prepared one counts, and is reported later."""
    if len(names) != 1 or "://" in names[0] or names[0].startswith("hf:"):
        return not names
    path = user_path(names[0])
    if not path.exists():
        return not glob.has_magic(names[0])
    if not is_prepared(path):
        return not path.is_dir() and unpacked_name(path).suffix.lower() not in NOT_PLAIN
    if not (path / MANIFEST).exists():
        return True
    is_text = not has_earlier_format(path) and read_json(path / MANIFEST).get("form") == "text"
    return is_text and own_tokenizer(path) is not None


def has_earlier_format(folder: Path) -> bool:
    """Whether a run, checkpoint or prepared folder needs the toolbox's upgrade. A later format is an error."""
    if run := runs.run_of(folder):
        return runs.read_run(run)[1]["format_version"] < runs.RUN_FORMAT
    if not (is_prepared(folder) and (folder / MANIFEST).exists()):
        return False
    version = read_json(folder / MANIFEST).get("format_version")
    require(not isinstance(version, int) or version <= PREPARED_FORMAT, f"{folder} needs a newer gptlet. Upgrade.")
    return version != PREPARED_FORMAT


def require_own_run(folder: Path, given: dict[str, Any]) -> None:
    """Raise NeedsToolbox if the run that --out names was trained with the toolbox, or has an earlier format."""
    (stored, metadata), checkpoint = runs.read_run(folder), runs.checkpoint_metadata(folder)
    unknown = sorted(stored.keys() - DEFAULTS.keys())
    decline_if(unknown, f"{folder} was trained with {', '.join(map(flag, unknown))}.")
    has_earlier_checkpoint = checkpoint and checkpoint.get("format_version") != str(runs.RUN_FORMAT)
    decline_if(has_earlier_format(folder) or has_earlier_checkpoint, f"{folder} has an earlier format.")
    decline_if(metadata.keys() & {"toolbox", "wandb_model"}, f"{folder} is not the trainer's alone.")
    has_same_budget = all(given[name] == stored.get(name) for name in given.keys() & BUDGET)
    is_to_be_logged = "wandb" in given and given["wandb"] not in runs.wandb_projects(folder)
    is_finished = checkpoint.get("finished") == "true" and has_same_budget
    decline_if(is_finished and is_to_be_logged, f"{folder} is finished, and the trainer logs only while it trains.")


def require_own_model(name: str) -> None:
    """Raise NeedsToolbox unless this is one of OpenAI's models, distilgpt2, or a model that the trainer wrote."""
    if not is_local(name):
        decline_if(name not in (*SHORT_NAMES, *SHORT_NAMES.values()), f"{name} is no folder, nor a model like gpt2.")
        return
    folder, reason = user_path(name), f"{name} is not a whole model of a text, as the trainer writes one."
    decline_if(has_earlier_format(folder), f"{name} has an earlier format.")
    tokenizer = own_tokenizer(folder)
    is_whole = all((folder / file).exists() for file in ("config.json", WEIGHTS))
    if not tokenizer or not is_whole or any((folder / file).exists() for file in FOREIGN_FILES):
        raise NeedsToolbox(reason)
    config, eot = read_json(folder / "config.json"), tokenizer.eot
    has_own_ids = [config.get(key) for key in ("bos_token_id", "eos_token_id", "vocab_size")] == [eot, eot, eot + 1]
    decline_if("transformers_version" in config or not has_own_ids, reason)


def own_tokenizer(folder: Path) -> Tokenizer | None:
    """The folder's tokenizer, or None if its files differ from those that the trainer would write."""
    with suppress(Error, OSError):
        tokenizer = load_tokenizer(str(folder.resolve()))
        if all(read_json(folder / name) == content for name, content in tokenizer.json_files().items()):
            return tokenizer
    return None
