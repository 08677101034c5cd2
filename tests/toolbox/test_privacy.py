"""What is private stays out of the model, the run folder, the cache and the terminal."""

import os
from pathlib import Path

import pytest
from helpers import POSIX, TEXT, assert_same_weights, stopped, train, write
from toolbox_helpers import documents

import gptlet

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nb3BlbnNzaC1rZXktdjEAAAAA\n-----END OPENSSH PRIVATE KEY-----\n"


def files_with(secret):
    files = [*Path().rglob("*"), *Path(os.environ["GPTLET_CACHE"]).rglob("*")]
    return [file for file in files if file.is_file() and secret.encode() in file.read_bytes() + bytes(file)]


@pytest.mark.parametrize("text", ["project", "project/*", "project/**/*", "project/**/*.py"])
def test_folders_and_globs_skip_the_same_private_files(text, capsys):
    (
        write("project/.gitignore", "\ufeff# mine\r\nlocal_*.py\r\nbuild/\r\n!\r\n"),
        write("project/a/.gitignore", "!local_b.py"),
    )
    private = ["id_rsa", "server.pem", "prod.env", "local_a.py", "build/a.py", "venv/pyvenv.cfg", "venv/lib/a.py"]
    for name in [*private, "lib/site-packages/a.py", ".tox/a.py"]:
        write(f"project/{name}", "private")
    write("project/a/local_b.py", "one"), write("project/b.py", "two"), write("project/c.py", f'KEY = """{KEY}"""')
    train(out="project/runs/old", steps=1)
    assert documents(text) == ["one", "two"]
    said = capsys.readouterr().err
    assert all(why in said for why in ("private keys", ".gitignore", "installed packages", "gptlet's own"))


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
