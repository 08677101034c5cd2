"""Folders, globs, URLs and hub datasets."""

import gzip
import zipfile
from pathlib import Path

import pytest
from helpers import (
    EOT,
    PNG,
    POSIX,
    TEXT,
    assert_same_weights,
    finish,
    hub_model,
    ids_of,
    start,
    stopped,
    train,
    write,
    write_records,
)
from toolbox_helpers import corpus_of, documents, notes

import gptlet


def test_a_folder_gives_its_text_in_order_with_a_count_of_the_rest(capsys):
    for name, content in {
        "b.md": "two",
        "a/z.py": "one",
        ".git/x": "no",
        ".DS_Store": "no",
        "c.png": PNG,
    }.items():
        write("texts/" + name, content)
    write("texts/package.json", '{"name": "x", "description": "some words"}')
    with zipfile.ZipFile("texts/d.docx", "w") as docx:
        docx.writestr("word/document.xml", "no")
    train(out="texts/runs/old", steps=1)
    assert documents("texts") == ["one", "two"]
    assert "2 items (hidden)" in (said := capsys.readouterr().err) and "1 item (gptlet's own" in said
    assert "Skipped 2 files (not text)" in notes("texts") and "package.json" in notes("texts")
    with pytest.raises(gptlet.Error, match=r"\.docx"):
        documents("texts/d.docx")


def test_folders_with_no_text():
    Path("empty").mkdir()
    write("pictures/a.png", PNG)
    for name, message in {"empty": "holds no text", "pictures": "found no text", "absent": "no file or folder"}.items():
        with pytest.raises(gptlet.Error, match=message):
            documents(name)


@POSIX
def test_globs_and_names_that_look_like_them():
    for name in ("d[1]/q[1].txt", "d[1]/deep/r.txt", "d[1]/.hidden.txt", "d[1]/a::b.md"):
        write(name, name)
    assert documents("d[1]/q[1].txt", "d[1]/*.txt", "d[1]/a::b.md") == ["d[1]/q[1].txt", "d[1]/a::b.md"]
    assert documents("d[1]/**/*.txt") == ["d[1]/deep/r.txt", "d[1]/q[1].txt"]


@pytest.fixture
def hub_dataset():
    """A local folder in the hub's layout loads as a hub dataset does."""
    pytest.importorskip("datasets")
    files = "".join(f"  - split: {split}\n    path: {split}.jsonl\n" for split in ("train", "validation", "extra"))
    write("set/README.md", f"---\nconfigs:\n- config_name: small\n  data_files:\n{files}---\n")
    for split in ("train", "validation", "extra"):
        write_records(f"set/{split}.jsonl", [{"text": f"{split} {i}"} for i in range(3)])


def test_a_hub_dataset_gives_the_split_that_is_asked_for(hub_dataset):
    assert documents("hf:set:small") == ["train 0", "train 1", "train 2"]
    assert documents("hf:set", split="extra", max_tokens=12) == ["extra 0", "ext"]


def test_as_val_a_hub_dataset_gives_its_validation_split(hub_dataset):
    corpus = corpus_of("hf:set:small", val="hf:set:small")
    assert corpus.tokenizer.decode(ids_of(corpus.val)).startswith(EOT + "validation 0")


def test_a_split_or_config_that_is_absent_is_answered_with_those_there_are(hub_dataset):
    with pytest.raises(gptlet.Error, match="no split dev, only train, validation, extra"):
        documents("hf:set", split="dev")
    with pytest.raises(gptlet.Error, match="has the configs small"):
        documents("hf:set:large")


def test_a_hub_dataset_that_needs_a_config_lists_them():
    pytest.importorskip("datasets")
    configs = "".join(f"- config_name: {name}\n  data_files: a.jsonl\n" for name in ("english", "french"))
    write("set/README.md", f"---\nconfigs:\n{configs}---\n"), write("set/a.jsonl", '{"text": "a"}')
    with pytest.raises(gptlet.Error, match="has the configs english, french"):
        documents("hf:set")


def test_a_parquet_stream_that_is_left_early_lets_the_process_end():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    Path("set").mkdir()
    parquet.write_table(pyarrow.table({"text": [TEXT[:2000]] * 5000}), "set/train.parquet", row_group_size=100)
    assert finish(start("-m", "gptlet", "prepare", "hf:set", "--tokenizer=bytes", "--max-tokens=99")).returncode == 0


def test_a_url_is_fetched_anew_each_time(site):
    assert documents(f"{site.url}/a.jsonl.gz?download=1") == ["first"]
    write("site/a.jsonl.gz", gzip.compress(b'{"text": "second"}'))
    assert documents(f"{site.url}/a.jsonl.gz?download=1") == ["second"]


@pytest.mark.parametrize(("path", "message"), [("absent.txt", "404"), ("", "a web page")])
def test_a_url_that_is_no_text_file_is_refused(site, path, message):
    with pytest.raises(gptlet.Error, match=message):
        documents(f"{site.url}/{path}")


def test_if_the_host_is_away_the_last_copy_is_used(site, capsys):
    documents(f"{site.url}/a.jsonl.gz")
    site.shutdown(), site.server_close()
    assert documents(f"{site.url}/a.jsonl.gz") == ["first"] and "copy from last time" in capsys.readouterr().err


def test_a_download_that_breaks_off_is_an_error(site):
    documents(f"{site.url}/a.jsonl.gz")
    site.breaks_off_at = 10
    with pytest.raises(gptlet.Error, match="broke off"):
        documents(f"{site.url}/a.jsonl.gz")


@pytest.fixture
def revisions(monkeypatch):
    """A stand-in for the hub: the texts of a dataset's revisions, of which the last is the newest."""
    datasets, hub, texts = pytest.importorskip("datasets"), pytest.importorskip("huggingface_hub"), []
    monkeypatch.setattr(hub, "dataset_info", lambda name, **_: hub.DatasetInfo(id=name, sha=f"r{len(texts) - 1}"))

    def load_dataset(*_, revision, **__):
        return {"train": datasets.Dataset.from_dict({"text": [texts[int(revision[1:])]]}).to_iterable_dataset()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(datasets, "load_dataset_builder", None)
    return texts


def test_a_new_revision_of_a_hub_dataset_gets_fresh_tokens(revisions):
    revisions.append(TEXT)
    first = train("hf:someone/data", steps=1)
    revisions.append(TEXT.replace("the", "teh"))
    second = train("hf:someone/data", steps=1)
    assert first != second and "Ġteh" in gptlet.load(second).tokenizer.vocab


def test_a_run_resumes_on_its_own_revision(revisions, cli):
    revisions.append(TEXT)
    whole = train("hf:someone/data", out="whole")
    stopped(3, text="hf:someone/data", out="run")
    revisions.append(TEXT.upper())
    cli("cache", "--clear")
    assert_same_weights(gptlet.train(out="run"), whole)


def test_what_is_said_to_be_read_is_what_was_read(capsys):
    train(["book.txt", write("b.txt", TEXT.upper())], max_tokens=500, dry_run=True)
    assert "2 files" not in (said := capsys.readouterr().err) and "the first 500 tokens" in said
    train(["book.txt", "./book.txt", "book.txt"], dry_run=True)
    assert "more" not in capsys.readouterr().out


def test_local_work_needs_no_network(attempts):
    assert gptlet.load(train()).generate("a", max_new_tokens=2)[0].token_ids and not attempts


def test_a_model_that_was_downloaded_needs_no_network(request):
    hub_model("distilgpt2")
    attempts = request.getfixturevalue("attempts")
    assert gptlet.load("distilgpt2").tokenizer.vocab_size == 50257 and not attempts


@pytest.mark.parametrize(
    ("use", "name"),
    [(gptlet.load, "someone/absent"), (documents, "hf:someone/data"), (documents, "http://localhost/a.txt")],
)
def test_with_no_network_a_download_fails_at_once(attempts, use, name):
    with pytest.raises(gptlet.Error, match=f"(?s){name.removeprefix('hf:')}.*network"):
        use(name)
    assert 1 <= len(attempts) <= 2  # no round of retries
