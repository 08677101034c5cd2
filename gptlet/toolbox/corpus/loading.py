"""Get a corpus for any texts, or for a run: from a prepared folder, from the token cache, or by tokenizing."""

import re
from dataclasses import replace
from functools import partial

from gptlet.edits import code_hash, code_in
from gptlet.errors import Error, require
from gptlet.files import PACKAGE, user_path
from gptlet.handover import is_one_plain_text
from gptlet.hashing import hashed
from gptlet.run.folder import relocated, run_of
from gptlet.tokens.cache import Request, find_or_write, prepared_as_asked
from gptlet.tokens.corpus import Corpus
from gptlet.tokens.text import READING, find_text, load_corpus, tokens_code_hash
from gptlet.tokens.tokenizer import Tokenizer
from gptlet.tokens.tokenizing import MAX_VOCAB
from gptlet.toolbox.chat.examples import within
from gptlet.toolbox.corpus.tokenizing import tokenize_any
from gptlet.toolbox.models.tokenizer import FullTokenizer, load_any_tokenizer
from gptlet.toolbox.settings import TRAIN_DEFAULTS, TextFlags, TrainFlags
from gptlet.toolbox.sources.identity import Texts, find_texts, open_any_corpus
from gptlet.toolbox.sources.sources import exists, name_for, stored_name
from gptlet.toolbox.upgrade.formats import is_split_by_position, read_any_run
from gptlet.toolbox.upgrade.resuming import for_todays_reading

RECORD_OPTIONS = ("field", "ignore_other_fields", "form", "split")
MAKES_TOKENS = re.compile(r"/(sources|records|corpus)/|/(conversations|forms|template|examples|tokenizer|split)\.py")


def load_any_corpus(
    texts: Texts,
    flags: TextFlags,
    tokenizer: FullTokenizer | None,
    max_vocab: int = MAX_VOCAB,
    is_earlier_run: bool = False,
) -> Corpus:
    """With no tokenizer a prepared folder has its own, and other texts learn one, of at most `max_vocab` tokens."""
    options = READING + RECORD_OPTIONS
    if texts.train.is_prepared:
        return prepared_as_asked(open_any_corpus(texts.train.sources[0].path), flags, options, tokenizer)
    if _is_for_the_trainer(flags, tokenizer) and not is_earlier_run:  # whose cache may have it already
        plain = Tokenizer(tokenizer.merges) if tokenizer else None
        return open_any_corpus(load_corpus(find_text(flags.text, flags.val), flags, plain, max_vocab).folder)

    roles = []
    for text, sources in ((texts.train, texts.training_sources()), (texts.val, texts.val.sources)):
        roles.append([(each.kind, each.split, text.digests[each]) for each in sources if each in text.digests])
    code = code_in(PACKAGE / "toolbox", "toolbox")
    code = {name: text for name, text in code.items() if MAKES_TOKENS.search(name)}
    key = f"{hashed(roles, is_earlier_run, tokens_code_hash(), code_hash(code)):016x}"
    name, versions = name_for(flags.text), texts.train.versions | texts.val.versions
    flags = replace(flags, text=tuple(map(stored_name, flags.text)))
    request = Request(key, name, versions, flags, options, tokenizer, max_vocab)
    return find_or_write(request, partial(tokenize_any, texts, flags, request, is_earlier_run), open_any_corpus)


def _is_for_the_trainer(flags: TextFlags, tokenizer: FullTokenizer | None) -> bool:
    is_read_plainly = flags.form in ("auto", "text") and not (flags.field or flags.split)
    is_plain = is_read_plainly and is_one_plain_text(flags.text) and is_one_plain_text(flags.val)
    return is_plain and (tokenizer is None or tokenizer.is_plain())


def corpus_of_run(model: str, way_out: str) -> tuple[Corpus, TrainFlags]:
    """What trained a MODEL, which must be a run or one of its checkpoints."""
    folder = run_of(user_path(model))
    if not folder:
        raise Error(f"{model} is not a run, so its text is not known. {way_out}")
    stored, metadata = read_any_run(folder)
    values = {name: value for name, value in stored.items() if name in TRAIN_DEFAULTS}
    for name in ("text", "val"):
        values[name] = tuple(relocated(path, folder, exists) for path in values.get(name, ()))
    try:
        texts = find_texts(values["text"], values["val"], values.get("allow_overlap", False), metadata.get("revisions"))
    except Error as error:
        raise Error(f"{error}\nIt is the text of {folder}. Put it back. {way_out}") from error
    values, metadata = for_todays_reading(values, metadata, texts)
    flags, tokenizer = TrainFlags(**values), load_any_tokenizer(str(folder.absolute()))
    corpus = load_any_corpus(texts, flags, tokenizer, is_earlier_run=is_split_by_position(metadata))
    has_same_files = (texts.train.hash, texts.val.hash) == (metadata.get("text_hash"), metadata.get("val_hash"))
    has_same_tokens = corpus.manifest["tokens_hash"] == metadata.get("tokens_hash")
    require(has_same_files or has_same_tokens, f"the text of {folder} has been edited. Put it back. {way_out}")
    return within(corpus, flags.context), flags
