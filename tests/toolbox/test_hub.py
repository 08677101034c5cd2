"""The real datasets and huggingface_hub, against a stand-in for the hub on loopback."""

import hashlib
import io
import json
import os
import random
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pyarrow
import pyarrow.parquet
import pytest
from helpers import EOT, TEXT, finish, json_lines, start, write, write_records
from toolbox_helpers import corpus_of

import gptlet

REVISION = "a" * 40
FILES = 8
# Nobody need wait for minutes, or tokenize tens of megabytes.
# And no host but the stand-in may be looked up.
QUICKLY = """
import os, sys, time
def only_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        print("It tried to reach", arguments[0], file=sys.stderr, flush=True)
        os._exit(9)
sys.addaudithook(only_loopback)
from gptlet.commands import main
from gptlet.toolbox.corpus import loading
import datasets
datasets.config.USE_PARQUET_EXPORT = False  # which would ask the hub's dataset viewer
time.sleep = lambda seconds: None
loading.HUB_SAMPLE = 10**6
sys.exit(main(sys.argv[1:]))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, unquote(urlparse(self.path).path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = path.partition(f"/resolve/{REVISION}/")[2]
        if status := self.server.fault(name):
            return self.reply(b"", status)
        if "/tree/" in path or "/paths-info/" in path:
            listed = [{"type": "file", "path": name, "size": len(data), "oid": "b"} for name, data in files.items()]
            return self.reply(json.dumps(listed).encode())
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            return self.reply(json.dumps({"id": "me/it", "sha": REVISION, "siblings": siblings}).encode())
        if name not in files:
            return self.reply(b"", 404, {"X-Error-Code": "EntryNotFound"})
        data, headers = files[name], {"ETag": hashlib.sha1(files[name]).hexdigest(), "X-Repo-Commit": REVISION}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            data = data[int(part[1]) : int(part[2]) + 1]
        if self.command == "GET":
            self.server.served.add(name)
            self.server.gets.append(name)
        self.reply(data, 206 if part else 200, headers)

    do_HEAD = do_POST = do_GET

    def reply(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.fault, server.served, server.gets = {}, lambda name: None, set(), []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # which are kept on another host
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.delenv("HF_HUB_CACHE", raising=False)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield server
        server.shutdown()


@pytest.fixture
def rows(hub):
    """16 MB, with a few rows that are empty or hold end-of-text."""
    draw, words = random.Random(0), TEXT.split()
    texts = [" ".join(draw.choices(words, k=250)) for _ in range(FILES * 1250)]
    texts[::97] = [draw.choice(["", f"{EOT}one{EOT}{EOT}two{EOT}"]) for _ in texts[::97]]
    for number in range(FILES):
        file = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.table({"text": texts[number * 1250 :][:1250]}), file, row_group_size=500)
        hub.files[f"train-{number}.parquet"] = file.getvalue()
    return [{"text": text} for text in texts]


def run(*arguments):
    return start("-c", QUICKLY, *arguments)


def manifest(folder):
    return json.loads(Path(folder, "manifest.json").read_text())


def test_after_outages_and_a_kill_the_tokens_are_those_of_an_unbroken_stream(hub, rows):
    failures = {"train-1.parquet": [502] * 15, "train-3.parquet": [503] * 15}

    def fault(name):
        if name == "train-7.parquet":
            process.kill()
        return failures[name].pop() if failures.get(name) else None

    hub.fault = fault
    command = ["prepare", "hf:me/it", "--tokenizer=bytes", "--allow-overlap", "--out=tokens"]
    killed = finish(process := run(*command))
    assert killed.returncode and not any(failures.values()) and "nothing is lost" in killed.stderr, killed.stderr
    assert re.match(r"hf:me/it has [\d.]+ MB", killed.stderr)

    hub.fault, hub.served = lambda name: None, set()
    resumed = finish(run(*command))
    assert resumed.returncode == 0 and not hub.served & {"train-1.parquet", "train-2.parquet"}, resumed.stderr
    unbroken = corpus_of(write_records("rows.jsonl", rows), val_fraction=None, allow_overlap=True).manifest
    assert manifest("tokens")["tokens_hash"] == unbroken["tokens_hash"]
    assert [line.replace("hf:me/it", "rows.jsonl") for line in manifest("tokens")["notes"]] == unbroken["notes"]
    assert not [name for name in os.listdir() if name.endswith(".partial")]


def test_a_tokenizer_is_learned_from_the_start_and_the_rest_is_read_once(hub, rows):
    for number in range(4, FILES):
        del hub.files[f"train-{number}.parquet"]
    result = finish(run("prepare", "hf:me/it", "--vocab-size=300", "--val-fraction=0", "--out=tokens"))
    assert result.returncode == 0, result.stderr
    order = [name for name, before in zip(hub.gets, ["", *hub.gets], strict=False) if name != before]
    assert order.count("train-2.parquet") == order.count("train-3.parquet") == 1


def test_a_busy_hub_is_asked_again_at_the_start(hub):
    hub.files["train.jsonl"], statuses = json_lines([{"text": TEXT[:999]}]).encode(), [None, 502, None, 429, 503]
    hub.fault = lambda name: statuses.pop() if statuses else None
    result = finish(run("prepare", "hf:me/it", "--tokenizer=bytes"))
    assert result.returncode == 0 and not statuses, result.stderr


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_dataset_is_answered_with_how_to_log_in(status, hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", os.environ["HF_ENDPOINT"])
    hub.fault = lambda name: status
    with pytest.raises(gptlet.Error, match=f"(?s){status}.*hf auth login"):
        corpus_of("hf:me/it")


def test_a_models_file_that_the_hub_fails_to_send_is_not_taken_for_absent(hub, trained, cli):
    cli("export", trained, "--out=exported")
    write("exported/generation_config.json", '{"repetition_penalty": 1.5}')
    hub.files = {file.name: file.read_bytes() for file in Path("exported").iterdir()}
    hub.fault = lambda name: 503 if name == "generation_config.json" else None
    failed = finish(run("sample", "A", "--model=me/it"))
    assert failed.returncode == 2 and "could not be downloaded" in failed.stderr
    hub.fault = lambda name: None
    assert "repetition_penalty=1.5" in finish(run("sample", "A", "--model=me/it")).stderr
