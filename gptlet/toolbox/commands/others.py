"""The commands that have no script, and `prepare`. Each imports torch only once it needs it."""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import gptlet
from gptlet.errors import require
from gptlet.files import DRAFT, RUNS, cache_folder, is_empty, locked_beside, remove_drafts, user_path
from gptlet.settings import values_of
from gptlet.terminal import note, show, size
from gptlet.toolbox import receipts
from gptlet.toolbox.hints import read_with_hints
from gptlet.toolbox.settings import (
    AttentionFlags,
    CacheFlags,
    EvalCommandFlags,
    EvalFlags,
    ExportFlags,
    PrepareFlags,
    RunsFlags,
    ScoreFlags,
)


def main(name: str, arguments: list[str]) -> None:
    commands: dict[str, tuple[Callable[[Any], None], type, str]] = {  # with its flags, and the field for bare words
        "runs": (runs_command, RunsFlags, "run"),
        "eval": (eval_command, EvalCommandFlags, "text"),
        "score": (score_command, ScoreFlags, "sentence"),
        "attention": (attention_command, AttentionFlags, "prompt"),
        "export": (export_command, ExportFlags, "model"),
        "cache": (cache_command, CacheFlags, ""),
    }
    command, kind, words = commands[name]
    command(kind(**read_with_hints(kind, arguments, name, words)))


def prepare(arguments: list[str], print_corpus: Callable[..., None]) -> None:
    """`print_corpus` is data/prepare.py's."""
    from gptlet.toolbox.chat.examples import with_counts
    from gptlet.toolbox.corpus.loading import load_any_corpus
    from gptlet.toolbox.models.tokenizer import load_any_tokenizer
    from gptlet.toolbox.sources.identity import find_texts

    flags = PrepareFlags(**read_with_hints(PrepareFlags, arguments, "prepare", words="text"))
    tokenizer = None if flags.tokenizer == "auto" else load_any_tokenizer(flags.tokenizer)
    print_corpus(with_counts(load_any_corpus(find_texts(flags.text, flags.val, flags.allow_overlap), flags, tokenizer)))


def _runs_in(folder: Path) -> list[Path]:
    """The folder itself, unless it only holds runs. Of those, book-2 comes before book-10."""
    if (folder / "run.toml").exists() or not (folder == RUNS or any(folder.glob("*/run.toml"))):
        return [folder]
    children = [child for child in folder.glob("[!.]*") if child.is_dir() and not is_empty(child)]
    return sorted(children, key=lambda child: re.sub(r"\d+", lambda digits: digits[0].zfill(20), child.name))


def runs_command(flags: RunsFlags) -> None:
    require(
        flags.plot is None or Path(flags.plot).suffix.lower() in (".png", ".svg", ".pdf"),
        f"--plot must end in .png, .svg or .pdf, and {flags.plot} does not.",
    )
    named = [user_path(name) for name in flags.run] or [RUNS]
    folders = list(dict.fromkeys(each for folder in named for each in _runs_in(folder)))
    require(folders, "there is no run under runs/. Train one, or name the folders to compare.")
    from gptlet.toolbox.compare.summaries import compare
    from gptlet.toolbox.compare.table import as_table, plot_runs

    summaries = compare(folders)
    if flags.json:
        for summary in summaries:
            show(json.dumps(asdict(summary), default=str))
    else:
        show(as_table(summaries, shutil.get_terminal_size().columns))
    if flags.plot:
        readable = [Path(each.run) for each in summaries if not each.error]
        require(readable, "there is no run to draw. Name a run folder.")
        plot_runs(readable, user_path(flags.plot))
        note(f"Drew {flags.plot}.")


def eval_command(flags: EvalCommandFlags) -> None:
    lm = gptlet.load(flags.model, flags.device, flags.precision, tokenizer=flags.tokenizer)
    figures = lm.evaluate(**values_of(EvalFlags, flags) | {"text": flags.text or None})
    if flags.json:
        show(json.dumps(figures))
        return
    for key, value in figures.items():
        number = f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"
        show(f"{key.replace('_', ' '):14} {number}")


def score_command(flags: ScoreFlags) -> None:
    from gptlet.sampling.sampler import read_prompt

    require(flags.sentence, "give a SENTENCE in quotes, or - to read one from each line of standard input.")
    require(flags.sentence.count("-") < 2, "standard input can be read only once. Give - only once.")
    sentences = []
    for argument in flags.sentence:
        sentences += read_prompt(argument).split("\n") if argument == "-" else [read_prompt(argument)]
    lm = gptlet.load(flags.model, flags.device, flags.precision, tokenizer=flags.tokenizer)
    if not flags.json:
        note("Each line has the natural log of a sentence's probability, and then its words with their bits.")
    for at in range(0, len(sentences), 512):
        for score in lm.score(sentences[at : at + 512]):
            if flags.json:
                show(json.dumps(asdict(score)))
            else:
                show(f"{score.logprob:9.3f} " + "".join(f" {word} ({bits:.1f})" for word, bits in score.words))


def attention_command(flags: AttentionFlags) -> None:
    from gptlet.sampling.sampler import read_prompt
    from gptlet.toolbox.scoring import attention_maps

    require(len(flags.prompt) == 1, 'give one PROMPT, in quotes: gptlet attention "the dog barks".')
    require(
        flags.out is None or Path(flags.out).suffix.lower() in (".png", ".svg", ".pdf"),
        f"--out must end in .png, .svg or .pdf, and {flags.out} does not.",
    )
    prompt = read_prompt(flags.prompt[0])
    model = gptlet.load(flags.model, flags.device, flags.precision, tokenizer=flags.tokenizer)
    maps = attention_maps.look(model, prompt, flags.layer, flags.head)
    if flags.out:
        attention_maps.draw(maps, user_path(flags.out))
        note(f"Drew {flags.out}.")
    if flags.json:
        show(json.dumps({"tokens": maps.tokens, "weights": maps.weights.tolist()}))
    else:
        show(attention_maps.as_table(maps))


def export_command(flags: ExportFlags) -> None:
    require(flags.out, "say where to write: --out FOLDER, or --out FILE.gguf.")
    require(len(flags.model) < 2, "name one MODEL.")
    from gptlet.run.folder import last_run

    name = flags.model[0] if flags.model else last_run()
    out = user_path(flags.out)
    lm = gptlet.load(name, "cpu", "float32", tokenizer=flags.tokenizer)
    from gptlet.toolbox.compare.summaries import training_facts
    from gptlet.toolbox.export.exporting import Export, export_folder, export_gguf

    export = Export(lm.model, lm.tokenizer, lm.origin)
    if out.suffix.lower() == ".gguf":
        export_gguf(export, out, half=flags.precision != "float32", force=flags.force)
    else:
        export_folder(export, out, training_facts(name), half=flags.precision == "float16", force=flags.force)
        note("Read its README.md, and add a licence and what the text was. Then: hf upload OWNER/NAME FOLDER")
    show(str(out))


def cache_command(flags: CacheFlags) -> None:
    used = 0
    for folder in [*cache_folder().glob("tokens/*"), *cache_folder().glob("downloads/*")]:
        files = receipts.cached_files(folder)
        used += sum(file.stat().st_size for file in files)
        if flags.clear and (files or folder.name.endswith(DRAFT) or any(folder.glob(f".text*{DRAFT}"))):
            # Another process may be writing there. Taking the lock also removes what a killed one left.
            key = folder.name.removeprefix(".").replace(".", "-").partition("-")[0]
            with locked_beside(folder.with_name(key)):
                remove_drafts(folder, "text*")  # of a download
                remove_drafts(folder.parent, f"{key}.stream")  # of a hub dataset
                receipts.remove_cached(folder)
    if flags.clear:
        remove_drafts(cache_folder(), "documents.json.*")  # which a killed gptlet.train(documents=...) left
    show(str(cache_folder()))
    note(f"Freed {size(used)}." if flags.clear else f"It holds {size(used)}. --clear empties it.")
