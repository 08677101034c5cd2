"""A run holds no tokens. To resume it, score it or search its text, that text is found and cut again."""

from pathlib import Path
from typing import Any

from gptlet.errors import Error, require
from gptlet.files import user_path
from gptlet.formats import upgrade
from gptlet.formats.tokenizer_files import load_tokenizer
from gptlet.run.folder import read_run, run_of
from gptlet.settings import DEFAULTS, Settings
from gptlet.text.sources import relocated
from gptlet.tokens.corpus import Corpus
from gptlet.tokens.identity import Texts, find_texts
from gptlet.tokens.preparing import cached_corpus


def with_paths_found(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    return stored | {name: tuple(relocated(path, folder) for path in stored.get(name, ())) for name in ("text", "val")}


def texts_of(values: dict[str, Any], metadata: dict[str, Any]) -> Texts:
    return find_texts(values["text"], values["val"], values.get("allow_overlap", False), metadata.get("revisions"))


def has_same_files(texts: Texts, stored: dict[str, Any], metadata: dict[str, Any]) -> bool:
    hashes = (metadata.get("text_hash"), metadata.get("val_hash"))
    return hashes == (texts.train.hash, texts.val.hash) or upgrade.has_same_files(texts, stored, metadata)


def reading_of(folder: Path, settings: Settings, texts: Texts) -> Settings:
    """A prepared folder was read when it was prepared, whatever the run's own settings say."""
    return Settings(tokenizer=str(folder)) if texts.train.is_prepared else settings


def corpus_of_run(model: str, way_out: str) -> tuple[Corpus, Settings]:
    """What trained a MODEL, which must be a run or one of its checkpoints."""
    folder = run_of(user_path(model))
    if not folder:
        raise Error(f"{model} is not a run, so its text is not known. {way_out}")
    stored, metadata = read_run(folder)
    values = with_paths_found({name: value for name, value in stored.items() if name in DEFAULTS}, folder)
    settings = Settings(**values)
    try:
        texts = texts_of(values, metadata)
    except Error as error:
        raise Error(f"{error}\nIt is the text of {folder}. Put it back. {way_out}") from error
    corpus = cached_corpus(texts, reading_of(folder, settings, texts), load_tokenizer(str(folder.absolute())))
    require(
        corpus.tokens_hash == metadata.get("tokens_hash") or has_same_files(texts, stored, metadata),
        f"the text of {folder} has been edited since it was trained. Put it back. {way_out}",
    )
    return corpus.within(settings.context), settings
