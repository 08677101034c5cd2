"""The commands that have no script, and `prepare`. Each imports torch only once it needs it."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import gptlet
from gptlet.errors import require
from gptlet.files import RUNS, cache_folder, locked_beside, remove_drafts, user_path
from gptlet.flags import Arguments, read_flags
from gptlet.handover import asks_for_a_folder
from gptlet.settings import values_of
from gptlet.terminal import note, show, size
from gptlet.tokens.corpus import Corpus
from gptlet.toolbox import settings

# Whatever else lies in the cache is not ours to delete.
CACHED_FOLDER = re.compile(r"\.?([0-9a-f]{16,})\b.*")
CACHED_FILE = re.compile(r"(train|val)-(\d{4}|examples|scored)\.bin|merges\.txt|(manifest|vocab|tokenizer\w*)\.json")


def main(name: str, arguments: list[str]) -> None:
    commands: dict[str, tuple[Callable[[Any], None], type, str]] = {  # with its flags, and the field for bare words
        "runs": (runs_command, settings.RunsFlags, "run"),
        "eval": (eval_command, settings.EvalCommandFlags, "text"),
        "score": (score_command, settings.ScoreFlags, "sentence"),
        "attention": (attention_command, settings.AttentionFlags, "prompt"),
        "export": (export_command, settings.ExportFlags, "model"),
        "cache": (cache_command, settings.CacheFlags, ""),
    }
    command, kind, words = commands[name]
    command(kind(**read_flags(kind, arguments, name, words)))


def prepare(arguments: Arguments) -> Corpus:
    from gptlet.toolbox.corpus.loading import load_any_corpus
    from gptlet.toolbox.models.tokenizer import load_any_tokenizer
    from gptlet.toolbox.sources.identity import find_texts

    given = read_flags(settings.PrepareFlags, arguments, "prepare", words="text")
    flags = (settings.PrepareFlags if asks_for_a_folder(arguments, given) else settings.TextFlags)(**given)
    tokenizer = None if flags.tokenizer == "auto" else load_any_tokenizer(flags.tokenizer)
    return load_any_corpus(find_texts(flags.text, flags.val, flags.allow_overlap), flags, tokenizer)


def require_a_picture(name: str | None) -> None:
    require(not name or name.lower().endswith((".png", ".svg", ".pdf")), f"{name} must end in .png, .svg or .pdf.")


def runs_command(flags: settings.RunsFlags) -> None:
    from gptlet.toolbox.compare import as_table, compare, plot_runs, runs_in

    require_a_picture(flags.plot)
    require(flags.plot or not flags.metric, "--metric says what to draw. Add --plot FILE.")
    folders = [each for name in flags.run or [RUNS] for each in runs_in(user_path(name))]
    require(folders, "there is no run under runs/. Train one, or name the folders to compare.")
    runs = compare(list(dict.fromkeys(folders)))
    show("\n".join(json.dumps(asdict(run), default=str) for run in runs) if flags.json else as_table(runs))
    if flags.plot:
        readable = [run for run in runs if not run.error]
        require(readable, "there is no run to draw. Name a run folder.")
        plot_runs(readable, user_path(flags.plot), flags.metric)


def eval_command(flags: settings.EvalCommandFlags) -> None:
    lm = gptlet.load(flags.model, flags.device, flags.precision, tokenizer=flags.tokenizer)
    figures = lm.evaluate(**values_of(settings.EvalFlags, flags) | {"text": flags.text or None})
    if flags.json:
        show(json.dumps(figures))
        return
    for key, value in figures.items():
        number = f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"
        show(f"{key.replace('_', ' '):14} {number}")


def score_command(flags: settings.ScoreFlags) -> None:
    from gptlet.sampling.sampler import read_prompt

    require(flags.sentence, "give a SENTENCE in quotes, or - to read one from each line of standard input.")
    sentences = []
    for argument in flags.sentence:
        sentences += read_prompt(argument).split("\n") if argument == "-" else [read_prompt(argument)]
    lm = gptlet.load(flags.model, flags.device, flags.precision, tokenizer=flags.tokenizer)
    for at in range(0, len(sentences), 512):
        for score in lm.score(sentences[at : at + 512]):
            if flags.json:
                show(json.dumps(asdict(score)))
            else:
                show(f"{score.logprob:9.3f} " + "".join(f" {word} ({bits:.1f})" for word, bits in score.words))


def attention_command(flags: settings.AttentionFlags) -> None:
    from gptlet.sampling.sampler import read_prompt
    from gptlet.toolbox.scoring import attention_maps

    require(len(flags.prompt) == 1, 'give one PROMPT, in quotes: gptlet attention "the dog barks".')
    require_a_picture(flags.out)
    prompt = read_prompt(flags.prompt[0])
    lm = gptlet.load(flags.model, flags.device, flags.precision, tokenizer=flags.tokenizer)
    tokens, weights = attention_maps.select(lm, prompt, flags.layer, flags.head)
    if flags.out:
        attention_maps.draw(tokens, weights, flags.layer or 0, flags.head or 0, user_path(flags.out))
    if flags.json:
        show(json.dumps({"tokens": tokens, "weights": weights.tolist()}))
    else:
        show(attention_maps.as_table(tokens, weights))


def export_command(flags: settings.ExportFlags) -> None:
    from gptlet.toolbox.export.exporting import export_folder, export_gguf

    require(flags.out, "say where to write: --out FOLDER, or --out FILE.gguf.")
    require(len(flags.model) < 2, "name one MODEL.")
    out = user_path(flags.out)
    lm = gptlet.load(flags.model[0] if flags.model else None, "cpu", "float32", tokenizer=flags.tokenizer)
    if out.suffix.lower() == ".gguf":
        export_gguf(lm, out, half=flags.precision != "float32", force=flags.force)
    else:
        export_folder(lm, out, half=flags.precision == "float16", force=flags.force)
    show(str(out))


def cache_command(flags: settings.CacheFlags) -> None:
    cache, used = cache_folder(), 0
    for folder in [*cache.glob("tokens/*/"), *cache.glob("downloads/*/")]:
        if not (key := CACHED_FOLDER.fullmatch(folder.name)):
            continue
        files = [file for file in folder.glob("*") if CACHED_FILE.fullmatch(file.name)]
        if folder.parent.name == "downloads":
            files = [file for file in folder.glob("*") if file.name.partition(".")[0] == "text"]
        used += sum(file.stat().st_size for file in files)
        if flags.clear:
            # Another process may be writing there. Taking the lock also removes what a killed one left.
            with locked_beside(folder.with_name(key[1])), suppress(OSError):
                remove_drafts(folder, "text*")  # of a download
                remove_drafts(folder.parent, f"{key[1]}.stream")  # of a hub dataset
                for file in files:
                    file.unlink()
                folder.rmdir()  # if that was all
    if flags.clear:
        remove_drafts(cache, "documents.json.*")  # which a killed gptlet.train(documents=...) left
    show(str(cache))
    note(f"Freed {size(used)}." if flags.clear else f"It holds {size(used)}. --clear empties it.")
