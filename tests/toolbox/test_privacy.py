"""What is private stays out of the model, the run folder, the cache and the terminal."""

import glob
import gzip
import json
import os
import sys
from pathlib import Path

import pytest
from helpers import PNG, POSIX, TEXT, assert_same_weights, json_lines, stopped, train, write, write_records
from toolbox_helpers import documents, marked

import gptlet

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nb3BlbnNzaC1rZXktdjEAAAAA\n-----END OPENSSH PRIVATE KEY-----\n"


def files_with(secret):
    files = [*Path().rglob("*"), *Path(os.environ["GPTLET_CACHE"]).rglob("*")]
    return [file for file in files if file.is_file() and secret.encode() in file.read_bytes() + bytes(file)]


@pytest.mark.parametrize("text", ["project", "project/*", "project/**/*", "project/**/*.py", "unquoted"])
def test_folders_and_globs_skip_the_same_private_files(text, capsys):
    write("project/.gitignore", "\ufeff# mine\r\nlocal_*.py\r\nbuild/\r\n!\r\n")
    write("project/a/.gitignore", "!local_b.py")
    private = ["id_rsa", "server.pem", "prod.env", "local_a.py", "build/a.py", "venv/pyvenv.cfg", "venv/lib/a.py"]
    for name in [*private, "lib/site-packages/a.py", ".tox/a.py", "node_modules/a.py", "settings/local_c.py"]:
        write(f"project/{name}", "private")
    write("project/a/local_b.py", "one"), write("project/b.py", "two"), write("project/c.py", f'KEY = """{KEY}"""')
    write("project/d.png", PNG)
    train(out="project/runs/old", steps=1)
    assert documents(*sorted(glob.glob("project/*")) if text == "unquoted" else [text]) == ["one", "two"]
    said = capsys.readouterr().err
    assert all(why in said for why in ("private keys", ".gitignore", "installed packages", "gptlet's own"))
    if text == "unquoted":
        assert all(f"Skipped project/{name} (" in said for name in [*private[:4], "node_modules", "c.py", "d.png"])


@pytest.mark.parametrize("texts", ["project/src", "project/src/*.py", "project/src/a.py project/src/secrets.py"])
def test_gitignore_files_count_up_to_the_top_of_the_repository(texts):
    write(".gitignore", "a.py"), write("project/.git/HEAD", ""), write("project/.gitignore", "/src/secrets.py")
    write("project/src/a.py", "one"), write("project/src/secrets.py", "private")
    assert documents(*texts.split()) == ["one"]


@pytest.mark.parametrize("texts", ["data", "data/notes", "data/notes/*", "data/notes/a.txt data/notes/b.local"])
def test_a_corpus_that_is_kept_out_of_git_is_read_but_for_what_other_lines_name(texts):
    write(".gitignore", "/data/*\n*.local\n"), write("data/notes/a.txt", "one"), write("data/notes/b.local", "private")
    assert documents(*texts.split()) == ["one"]
    assert documents(write("data/a.txt", "a"), write("data/b.txt", "b")) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("backup.gz", gzip.compress(KEY.encode())),
        ("prod.env.gz", gzip.compress(b"PASSWORD=1")),
        ("saved.txt", KEY.encode("utf-16")),
        ("long.txt", "x" * (2**20 - 25) + KEY[:70]),
        ("work.ipynb", json.dumps({"cells": [{"source": ["x = 1\n"] * 20_000}, {"source": KEY.splitlines(True)}]})),
        ("posts.jsonl", json_lines([{"text": KEY}])),
    ],
    ids=lambda value: str(value)[:12],
)
def test_keys_are_looked_for_in_the_text_that_is_read(name, content, capsys):
    write(f"set/{name}", content), write("set/z.txt", "one")
    assert documents("set") == documents(f"set/{name}", "set/z.txt") == ["one"]
    assert "private key" in (said := capsys.readouterr().err) and "BEGIN" not in said


def test_a_key_costs_only_its_own_record():
    write_records("set/a.jsonl", [{"question": "Key?", "answer": answer} for answer in (KEY, "None")])
    assert marked("set") == ["Q: Key?\nA:[ None$]"]


@POSIX
@pytest.mark.parametrize(("log", "is_redirected"), [("nohup.out", True), ("progress.txt", True), ("tee.log", False)])
def test_a_run_on_the_folder_that_has_its_own_log_resumes(log, is_redirected, capfd):
    with open(log, "a") as file, pytest.MonkeyPatch.context() as patch:
        stderr = os.dup(2)
        patch.setattr(sys, "stderr", file)
        os.dup2(file.fileno() if is_redirected else stderr, 2)
        try:
            stopped(3, text=".")
            file.flush()
            run = train(".")
        finally:
            os.dup2(stderr, 2), os.close(stderr)
    assert list(Path("runs").glob("[!.]*")) == [run] and "from its checkpoint" in Path(log).read_text()


def test_a_file_that_is_named_on_its_own_is_read():
    write("set/.gitignore", "*"), write("set/id_rsa", KEY)
    assert documents("set/id_rsa") == [KEY]
    with pytest.raises(gptlet.Error, match="named in .gitignore.*named on its own"):
        documents("set")


def test_a_urls_user_password_and_query_are_stored_and_shown_nowhere(site, cli, capsys):
    write("site/a.txt", TEXT)
    url = site.url.replace("//", "//SECRET-user:SECRET@") + "/a.txt?token=SECRET"
    stopped(3, text=url, out="run")
    said = [*capsys.readouterr(), *cli("prepare", url)[1:], *cli("prepare", url.replace("a.txt", "b.txt"))[1:]]
    assert_same_weights(gptlet.train(url, out="run"), train(url, out="whole"))
    said += [*capsys.readouterr(), *cli("runs", "run", "whole", "--json")[1:]]
    assert "SECRET" not in "".join(said) and "404" in "".join(said) and files_with("SECRET") == []


@pytest.mark.parametrize("used", [{"text": "Rain again, number {}."}, {"question": "Is {} odd?", "answer": "Maybe"}])
def test_of_documents_only_what_is_used_is_stored(used, capsys):
    records = [{key: text.format(n) for key, text in used.items()} | {"password": "SECRET"} for n in range(50)]
    train((), documents=records, context=None, steps=1)
    assert files_with("SECRET") == [] and "Unused fields: password." in capsys.readouterr().err


@POSIX
def test_documents_and_their_tokens_are_for_their_owner_alone():
    run = train((), documents=[TEXT], steps=1)
    files = [run / "documents.json", *Path(os.environ["GPTLET_CACHE"]).rglob("*.bin")]
    assert len(files) > 1 and [file.stat().st_mode & 0o077 for file in files] == [0] * len(files)
