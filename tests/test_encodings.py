"""Text however it was saved and packed."""

import bz2
import gzip
import lzma
import random
import shutil

import pytest
from helpers import EOT, TEXT, documents, notes, public_data, write

import gptlet

WESTERN = "“Déjà vu,” said the señor — it’s naïve, but the café in Köln costs €5.\nSo they left.\n" * 30
RUSSIAN = "Утром мы вышли из дома и долго шли по дороге к реке, где нас уже ждали друзья.\n" * 20
CHINESE = "今天早上我们从家里出来，沿着小路走到河边，朋友们已经在那里等我们了。\n" * 20
JAPANESE = "今朝、私たちは家を出て、川まで歩きました。友達はもうそこで待っていました。\n" * 20
POLISH = "Rano wyszliśmy z domu i długo szliśmy drogą nad rzekę, gdzie już czekali przyjaciele.\n" * 20
HUNGARIAN = "Reggel elindultunk a házból a folyóhoz. Az idő gyönyörű volt, és a fű zöld.\n" * 20
LITHUANIAN = "Ryte išėjome iš namų ir ilgai ėjome keliu prie upės, kur mūsų jau laukė draugai.\n" * 20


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
def test_the_guess_for_another_alphabet_is_right_and_named(text, encoding):
    name = write("a.txt", text, encoding)
    assert documents(name) == documents(name, encoding=encoding) == [text]
    assert "--encoding" in notes(name) and notes(name, encoding=encoding) == ""


@pytest.mark.parametrize(
    ("name", "encoding"), [("die_verwandlung.txt", "latin-1"), ("pride_and_prejudice.txt", "utf-8-sig")]
)
def test_real_books(name, encoding):
    text = public_data(name).read_text(encoding=encoding)
    assert documents(public_data(name)) == documents(write("windows.txt", text, "cp1252")) == [text]


def test_a_log_with_terminal_colours_is_text():
    log = "\x1b[31mfailed\x1b[0m\n" * 50
    assert documents(write("a.log", log)) == [log]


def test_the_first_accent_may_come_late():
    text = "plain words\n" * 200_000 + WESTERN
    assert documents(write("a.txt", text, "cp1252")) == [text]


@pytest.mark.parametrize("text", [WESTERN, CHINESE, "just one é\n"], ids=["western", "chinese", "short"])
def test_utf8_with_a_damaged_byte_is_never_misread_in_silence(text):
    name = write("a.txt", text.encode() + b"\xff" + text.encode())
    assert "--encoding" in notes(name)
    assert documents(name, encoding="utf-8") == [text + "\ufffd" + text] and "1 character" in notes(
        name, encoding="utf-8"
    )


def test_a_character_that_spans_two_reads_is_still_utf8():
    text = "a" + "é" * 200_000
    assert documents(write("a.txt", text)) == [text] and notes("a.txt") == ""


@pytest.mark.parametrize("encoding", ["klingon", "rot13", "hex"])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(gptlet.Error, match=f"--encoding {encoding} is unknown"):
        documents("book.txt", encoding=encoding)


PACKERS = [(".gz", gzip.compress), (".bz2", bz2.compress), (".xz", lzma.compress), (".zst", zstd)]


@pytest.mark.parametrize(("suffix", "pack"), PACKERS)
def test_a_compressed_file_is_read_as_its_content(suffix, pack):
    assert documents(write("a.txt" + suffix, pack(WESTERN.encode("cp1252")) * 2)) == [WESTERN * 2]


@pytest.mark.parametrize(("suffix", "pack"), PACKERS)
def test_a_compressed_file_that_is_cut_short_is_refused(suffix, pack):
    with pytest.raises(gptlet.Error, match="cut short"):
        documents(write("cut.txt" + suffix, pack(TEXT.encode())[:-100]))


def test_compression_is_known_by_the_content_and_not_the_name():
    assert (
        documents(write("a.txt.gz", WESTERN)) == documents(write("b.txt", gzip.compress(WESTERN.encode()))) == [WESTERN]
    )


def test_a_file_that_unpacks_past_the_free_disk_is_refused(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(gptlet.Error, match="unpacked, needs about .* GB"):
        documents(write("bomb.txt.gz", gzip.compress(b"a " * 5_000_000) * 1000))


def test_end_of_text_in_a_file_separates_documents():
    assert documents(write("a.txt", f"{EOT}One.{EOT}{EOT}Two.\n{EOT}")) == ["One.", "Two.\n"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "a.txt is empty"),
        ("a.txt", r"{\rtf1\ansi Hello}", "(?i)a.txt is .*rtf"),
        ("a.pdf", "%PDF-1.7\nhello", "(?i)a.pdf is .*pdf"),
        ("a.txt", b"\x89PNG\r\n\x1a\n" + bytes(50), "(?i)a.txt is .*png"),
        ("a.mp3", random.Random(0).randbytes(5000), "a.mp3 is .*audio"),
    ],
    ids=range(5),
)
def test_bad_files_are_refused_with_their_cause(name, content, message):
    with pytest.raises(gptlet.Error, match=message):
        documents(write(name, content))


def test_utf_16_with_no_mark_is_answered_with_the_two_that_it_can_be():
    with pytest.raises(gptlet.Error, match="a.txt has no byte-order mark.*utf-16-le or utf-16-be"):
        documents(write("a.txt", "Rain again", "utf-16-le"), encoding="utf-16")
    assert documents("a.txt", encoding="utf-16-le") == ["Rain again"]
