"""Text in every form that people keep it in."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import shutil
import socket
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from helpers import EOT, POSIX, TEXT, corpus_of, documents, finish, hub_model, ids_of, notes, public_data, start, train

import gptlet
from gptlet.data import records

WESTERN = "“Déjà vu,” said the señor — it’s naïve, but the café in Köln costs €5.\nSo they left.\n" * 30
RUSSIAN = "Утром мы вышли из дома и долго шли по дороге к реке, где нас уже ждали друзья.\n" * 20
CHINESE = "今天早上我们从家里出来，沿着小路走到河边，朋友们已经在那里等我们了。\n" * 20
JAPANESE = "今朝、私たちは家を出て、川まで歩きました。友達はもうそこで待っていました。\n" * 20
POLISH = "Rano wyszliśmy z domu i długo szliśmy drogą nad rzekę, gdzie już czekali przyjaciele.\n" * 20
HUNGARIAN = "Reggel elindultunk a házból a folyóhoz. Az idő gyönyörű volt, és a fű zöld.\n" * 20
LITHUANIAN = "Ryte išėjome iš namų ir ilgai ėjome keliu prie upės, kur mūsų jau laukė draugai.\n" * 20
PNG = b"\x89PNG\r\n\x1a\n" + bytes(50)
AS_TYPED = ["007", "2024-01-02", "NA", "null", "1e5", ' a, "b"; c\td ', "two\nlines é", "x" * 1_000_000]


def write(name, content, encoding="utf-8"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return name


def json_lines(items):
    return "".join(json.dumps(item) + "\n" for item in items)


def table(rows, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


def zstd(data):
    return pytest.importorskip("pyarrow").compress(data, "zstd", asbytes=True)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_one_text_however_saved(encoding, newline):
    name = write("a.txt", WESTERN.replace("\n", newline), encoding)
    assert documents(name) == [WESTERN]
    assert (encoding in notes(name)) == (encoding in ("cp1252", "utf-16-le", "utf-16-be"))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(RUSSIAN, "cp1251"), (RUSSIAN, "koi8-r"), (CHINESE, "gbk"), (JAPANESE, "shift_jis"), (POLISH, "cp1250")]
    + [(HUNGARIAN, "cp1250"), (LITHUANIAN, "cp1257")],
    ids=["cp1251", "koi8", "gbk", "sjis", "polish", "hungarian", "lithuanian"],
)
def test_other_alphabets_are_guessed_and_the_guess_is_named(text, encoding):
    name = write("a.txt", text, encoding)
    assert documents(name) == documents(name, encoding=encoding) == [text]
    assert "--encoding" in notes(name) and notes(name, encoding=encoding) == ""


@pytest.mark.parametrize(
    ("name", "encoding"), [("die_verwandlung.txt", "latin-1"), ("pride_and_prejudice.txt", "utf-8-sig")]
)
def test_real_books(name, encoding):
    text = public_data(name).read_text(encoding=encoding)
    assert documents(public_data(name)) == documents(write("windows.txt", text, "cp1252")) == [text]


def test_a_log_with_terminal_colours_is_text_and_rtf_is_not():
    log = "\x1b[31mfailed\x1b[0m\n" * 50
    assert documents(write("a.log", log)) == [log]
    with pytest.raises(gptlet.Error, match="RTF document"):
        documents(write("a.txt", r"{\rtf1\ansi Hello}"))


def test_the_first_accent_may_come_late():
    text = "plain words\n" * 200_000 + WESTERN
    assert documents(write("a.txt", text, "cp1252")) == [text]


@pytest.mark.parametrize("text", [WESTERN, CHINESE, "just one é\n" * 1], ids=["western", "chinese", "short"])
def test_one_damaged_byte_does_not_garble_the_rest(text):
    name = write("a.txt", text.encode() + b"\xff" + text.encode())
    assert documents(name) == [text + "\ufffd" + text]
    assert "1 character" in notes(name) and "--encoding" in notes(name)


@pytest.mark.parametrize("encoding", ["klingon", "rot13", "hex"])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(gptlet.Error, match=f"--encoding {encoding} is unknown"):
        documents("book.txt", encoding=encoding)


@pytest.mark.parametrize(
    ("suffix", "pack"), [(".gz", gzip.compress), (".bz2", bz2.compress), (".xz", lzma.compress), (".zst", zstd)]
)
def test_compressed_files_whole_and_cut(suffix, pack):
    assert documents(write("a.txt" + suffix, pack(WESTERN.encode("cp1252")) * 2)) == [WESTERN * 2]
    assert documents(write("a.jsonl" + suffix, pack(b'{"text": "one"}\n{"text": "two"}'))) == ["one", "two"]
    with pytest.raises(gptlet.Error, match="cut short"):
        documents(write("cut.txt" + suffix, pack(TEXT.encode())[:-100]))


def test_a_file_that_unpacks_past_the_free_disk_is_refused(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(gptlet.Error, match="unpacked, needs about .* GB"):
        documents(write("bomb.txt.gz", gzip.compress(b"a " * 5_000_000) * 1000))


def test_end_of_text_in_a_file_separates_documents():
    assert documents(write("a.txt", f"{EOT}One.{EOT}{EOT}Two.\n{EOT}")) == ["One.", "Two.\n"]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("before", ["", "\ufeff", "My export\r\n\r\n"])
def test_cells_stay_as_typed(delimiter, before):
    text = table([["id", "Text"], *enumerate(AS_TYPED)], delimiter=delimiter)
    assert documents(write("a.csv", before + text)) == AS_TYPED


def test_tables_of_one_column_and_tsv_without_quoting():
    assert documents(write("a.csv", 'text\nOne, two; three\n\n"Four, ""five"""\n')) == [
        "One, two; three",
        'Four, "five"',
    ]
    assert documents(write("a.tsv", 'id\ttext\n1\t"Hi," she said\n2\t5" nail\n')) == ['"Hi," she said', '5" nail']


@pytest.mark.parametrize("form", [json_lines, json.dumps, partial(json.dumps, indent=2, ensure_ascii=False)])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_json_strings_stay_as_typed(form, name):
    assert documents(write(name, form([{"id": 1, "text": text} for text in AS_TYPED]))) == AS_TYPED
    assert documents(write(name, form(AS_TYPED))) == AS_TYPED


@pytest.mark.parametrize("seed", range(8))
def test_json_streams_rightly_wherever_its_buffer_ends(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(records, "CHUNK", rng.randint(1, 9))
    items = [{"a": [None, True, {"b": 'é"\\]\n' * rng.randrange(4)}], "n": str(i)} for i in range(30)]
    for text in (json_lines(items), json.dumps(items), json.dumps(items, indent=1)):
        assert list(records.json_records(io.StringIO(text), "a")) == items


def test_odd_json_values():
    name = write("a.jsonl", '{"text": 1.50}\n{"text": null}\n\n{"other": "x"}\n{"text": "a\\ud800b"}\n')
    assert documents(name) == ["1.50", "a\ufffdb"]
    assert "skipped 2 with no text" in notes(name) and "its own document" in notes(name)


def test_the_field_is_found_where_one_is_plain_and_asked_for_where_not():
    plain = [{"id": "a1", "date": "2024-01-02 10:00", "body": "some words here"}]
    assert documents(write("a.jsonl", json_lines(plain))) == ["some words here"]
    name = write("b.jsonl", json_lines([{"title": "why is it", "answer": "it just is"}]))
    for field in (None, "missing"):
        with pytest.raises(gptlet.Error, match="title, answer. Choose one with --field"):
            documents(name, field=field)
    assert documents(name, field="Answer") == ["it just is"]


def test_a_chat_export_gives_a_line_for_each_turn():
    chat = {"title": "A chat", "messages": [{"role": "user", "content": "hi you"}, {"content": "hello there"}]}
    assert documents(write("chat.json", json.dumps(chat)), field="messages.content") == ["hi you\nhello there"]


def test_messages_in_parts_and_under_ids():
    parts = [{"type": "text", "text": "a block"}, {"type": "image", "url": "no"}]
    turns = [{"content": "plain"}, {"content": parts}, {"content": ["a ", {"type": "bold", "text": "b"}, "!"]}]
    name = write("chat.jsonl", json_lines([{"messages": turns}]))
    assert documents(name, field="messages.content") == ["plain\na block\na b!"]
    mapping = {str(i) * 36: {"message": {"parts": [f"turn of {i}"]}} for i in range(2)}
    name = write("conversations.json", json.dumps([{"title": "A chat", "mapping": mapping}]))
    with pytest.raises(gptlet.Error, match=r"title, mapping\.\*\.message\.parts"):
        documents(name)
    assert documents(name, field="mapping.*.message.parts") == ["turn of 0\nturn of 1"]


def test_field_reads_json_under_any_name_and_says_when_it_was_not_used():
    assert documents(write("export", '{"body": "one"}\n'), field="body") == ["one"]
    assert all(f"--{flag} was not used" in notes("book.txt", field="a", split="b") for flag in ("field", "split"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n{"text": "c"}\n', "a.jsonl, line 3: broken JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "a.jsonl, line 2: broken JSON"),
        ("a.json", '[\n{"text": "a"},\n', "a.json, line 3: broken JSON"),
        ("a.json", "[" * 200_000, "nested too deeply"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "a.csv, line 3: broken row"),
        ("a.csv", 'id,text\n1,"never closed\nand on\n2,b\n', "a.csv, line 2: broken row"),
        ("a.csv", "1,This first row is a sentence and not a header\n2,So is this\n", "no header row"),
        ("a.parquet", "text", "not readable as Parquet"),
        ("a.txt", "", "a.txt is empty"),
        ("a.pdf", "%PDF-1.7\nhello", "is a PDF"),
        ("a.txt", b"\x89PNG\r\n\x1a\n" + bytes(50), "is a PNG image"),
        ("a.mp3", random.Random(0).randbytes(5000), r"binary data \(audio/mpeg\)"),
    ],
    ids=range(12),
)
def test_bad_files_are_refused_with_their_cause(name, content, message):
    with pytest.raises(gptlet.Error, match=message):
        documents(write(name, content))


def test_a_record_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(records, "LARGEST_RECORD", 2_000_000)
    with pytest.raises(gptlet.Error, match="line 2: a record is over"):
        documents(write("a.jsonl", json_lines([{"text": "a"}, {"text": "b" * 3_000_000}])))


def test_a_folder_gives_its_text_in_order_and_counts_the_rest(capsys):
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
    assert "2 items (hidden), 1 item (gptlet's own" in capsys.readouterr().err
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


def test_held_out_files_inside_the_training_folder_are_not_trained_on():
    write("texts/a.txt", "train"), write("texts/b.txt", "val")
    assert documents("texts", val=("texts/b.txt",)) == ["train"]


def test_parquet():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"n": range(9), "text": [*AS_TYPED, None]}), "a[1].parquet")
    assert documents("a[1].parquet") == AS_TYPED


def test_a_hub_dataset_with_configs_and_splits():
    pytest.importorskip("datasets")
    files = "".join(f"  - split: {split}\n    path: {split}.jsonl\n" for split in ("train", "validation", "extra"))
    write("set/README.md", f"---\nconfigs:\n- config_name: small\n  data_files:\n{files}---\n")
    for split in ("train", "validation", "extra"):
        write(f"set/{split}.jsonl", json_lines({"text": f"{split} {i}"} for i in range(3)))
    corpus = corpus_of("hf:set:small", val=("hf:set:small",))
    assert corpus.tokenizer.decode(ids_of(corpus.val)).startswith(EOT + "validation 0")
    assert documents("hf:set:small") == ["train 0", "train 1", "train 2"]
    assert documents("hf:set", split="extra", max_tokens=12) == ["extra 0", "ext"]
    with pytest.raises(gptlet.Error, match="no split dev, only train, validation, extra"):
        documents("hf:set", split="dev")
    with pytest.raises(gptlet.Error, match="has the configs small"):
        documents("hf:set:large")


def test_a_hub_dataset_that_needs_a_config_lists_them():
    pytest.importorskip("datasets")
    configs = "".join(f"- config_name: {name}\n  data_files: a.jsonl\n" for name in ("english", "french"))
    write("set/README.md", f"---\nconfigs:\n{configs}---\n"), write("set/a.jsonl", '{"text": "a"}')
    with pytest.raises(gptlet.Error, match="has the configs english, french.\nName one, as in hf:set:english"):
        documents("hf:set")


def test_a_parquet_stream_that_is_left_early_lets_the_process_end():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    Path("set").mkdir()
    parquet.write_table(pyarrow.table({"text": [TEXT[:2000]] * 5000}), "set/train.parquet", row_group_size=100)
    assert finish(start("-m", "gptlet", "prepare", "hf:set", "--tokenizer=bytes", "--max-tokens=99")).returncode == 0


def test_urls(capsys):
    write("site/a.jsonl.gz", gzip.compress(b'{"text": "first"}'))
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="site"))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    site = f"http://127.0.0.1:{server.server_port}"
    try:
        assert documents(f"{site}/a.jsonl.gz?download=1") == ["first"]
        write("site/a.jsonl.gz", gzip.compress(b'{"text": "second"}'))
        assert documents(f"{site}/a.jsonl.gz?download=1") == ["second"]
        for path, message in {"absent.txt": "404", "": "a web page"}.items():
            with pytest.raises(gptlet.Error, match=message):
                documents(f"{site}/{path}")
    finally:
        server.shutdown()
        server.server_close()
    assert documents(f"{site}/a.jsonl.gz?download=1") == ["second"]
    assert "copy from last time" in capsys.readouterr().err


def test_with_no_network_local_work_goes_on_and_downloads_fail_at_once(monkeypatch):
    attempts = []

    def unreachable(*arguments, **_):
        attempts.append(arguments)
        raise OSError("Network is unreachable")

    monkeypatch.setattr(socket, "getaddrinfo", unreachable)
    monkeypatch.setattr(socket.socket, "connect", unreachable)
    pytest.importorskip("huggingface_hub").close_session()
    assert gptlet.load(train()).generate("a", max_new_tokens=2)[0].token_ids and not attempts
    for wanted, call in {
        "someone/absent": lambda: gptlet.load("someone/absent"),
        "someone/data": lambda: documents("hf:someone/data"),
        "localhost/a.txt": lambda: documents("http://localhost/a.txt"),
    }.items():
        attempts.clear()
        with pytest.raises(gptlet.Error, match=f"(?s){wanted}.*network"):
            call()
        assert 1 <= len(attempts) <= 2  # no round of retries


def test_nanogpt_bin_files_keep_their_ids():
    hub_model("gpt2")
    ids = np.random.default_rng(0).integers(50256, size=5000).astype("<u2")
    ids.tofile("train.bin"), ids[:100].tofile("val.bin")
    corpus = corpus_of("train.bin", val=("val.bin",), tokenizer="gpt2")
    assert ids_of(corpus.train) == [50256, *ids] and len(corpus.val) == 101
    with pytest.raises(gptlet.Error, match="--tokenizer gpt2"):
        corpus_of("train.bin", tokenizer="auto")
    write("meta.pkl", "never opened")
    with pytest.raises(gptlet.Error, match="meta.pkl"):
        corpus_of("train.bin", tokenizer="gpt2")
