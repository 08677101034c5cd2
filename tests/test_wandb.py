"""The real wandb package: offline, and online against a stand-in for its service on loopback."""

import gzip
import json
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from clones import Script
from helpers import RUN, TEXT, before_step, finish, flags, is_finished, rows, script, start, train, write

from gptlet.run import wandb_log

wandb = pytest.importorskip("wandb")


class Service(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        request = json.loads(body) if self.command == "POST" and body else {}
        query, variables, data = request.get("query", ""), request.get("variables") or {}, {}
        if self.server.away(query):
            return self.send_error(503)
        if "UpsertBucket" in query:
            project = {"id": "p", "name": "demo", "entity": {"id": "e", "name": "me"}}
            if variables.get("name"):
                self.server.run_ids.append(variables["name"])
            bucket = {"id": "b", "name": self.server.run_ids[-1], "displayName": "run", "project": project}
            data = {"upsertBucket": {"bucket": bucket, "inserted": True}}
        elif "CreateRunFiles" in query:
            data = {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": []}}
        elif "viewer" in query:
            data = {"viewer": {"id": "u", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}}}
        history = request.get("files", {}).get("wandb-history.jsonl", {})
        self.server.history += map(json.loads, history.get("content", []))
        reply = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_PUT = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def service(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Service)
    server.away, server.run_ids, server.history = lambda query: False, [], []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    yield server
    wandb.teardown()
    server.shutdown()
    server.server_close()


def offline_records():
    [file] = RUN.glob("wandb/offline-run-*/*.wandb")
    lines = finish(start("-m", "wandb", "leet", "inspect", "--json", file)).stdout.splitlines()
    return [json.loads(line) for line in lines]


def test_a_resumed_run_goes_on_in_the_same_wandb_run(service):
    train(wandb="demo", steps=5)
    wandb.teardown()
    train(out=RUN, steps=9)
    assert set(service.run_ids) == {tomllib.loads((RUN / "run.toml").read_text())["run"]["wandb_id"]}
    assert [row["step"] for row in service.history if "train_loss" in row] == list(range(1, 10))


def test_with_no_key_every_row_is_logged_offline(monkeypatch, capsys, service):
    monkeypatch.delenv("WANDB_API_KEY")
    Path("book.txt").write_text("<script>alert(1)</script>\n" * 400)
    train_step = script().train_step
    monkeypatch.setattr(script(), "train_step", lambda *arguments: train_step(*arguments) | {"mine": 2})
    train(wandb="demo", steps=30, eval_every=10, allow_overlap=True)
    assert "wandb sync " in capsys.readouterr().err and not service.run_ids
    records = offline_records()
    [started] = [record["run"] for record in records if "run" in record]
    config = started["config"]["update"]
    assert started["project"] == "demo" and (config["n_embd"], config["steps"]) == (32, 30)
    history = [record["history"]["item"] for record in records if "history" in record]
    logged = [{key: row[key] for key in row if key[0] != "_"} for row in history if "train_loss" in row]
    assert logged == rows(RUN) and {"mine", "lr", "grad_norm", "tokens_per_second", "val_loss"} <= logged[-1].keys()
    pages = [page.read_text() for page in RUN.glob("wandb/offline-run-*/files/media/html/*")]
    assert len(pages) > 1 and "&lt;" in "".join(pages) and "<script" not in "".join(pages)


def test_the_samples_of_pairs_are_answers_beside_the_true_ones(monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    run = train(
        (), documents=[{"question": "Is it <b>?", "answer": "No"}] * 40, wandb="demo", tokenizer="bytes", context=32
    )
    pages = [page.read_text() for page in run.glob("wandb/offline-run-*/files/media/html/*")]
    assert pages and all("Question  Is it &lt;b&gt;?" in page and "True      No" in page for page in pages)


@pytest.mark.parametrize("when", ["before", "while starting", "in the middle", "at the end"])
def test_a_run_ends_though_the_service_is_away(service, monkeypatch, when):
    monkeypatch.setattr(wandb_log, "TIMEOUT", 2)
    step = [0]
    before_step(monkeypatch, step.append)
    service.away = {
        "before": lambda query: True,
        "while starting": lambda query: "UpsertBucket" in query,
        "in the middle": lambda query: step[-1] > 3,
        "at the end": lambda query: step[-1] == 11,
    }[when]
    assert is_finished(train(wandb="demo"))
    assert list(RUN.glob("wandb/*run-*/*.wandb")) and len(rows(RUN)) == 12
    if when in ("before", "while starting"):
        assert any("history" in record for record in offline_records())


@pytest.mark.parametrize("faulty", ["wandb.Run.log", "gptlet.run.run.sample_of"])
def test_a_fault_inside_wandb_or_in_its_sample_does_not_stop_training(monkeypatch, capsys, faulty):
    monkeypatch.setattr(faulty, lambda *_: 1 / 0)
    assert is_finished(train(wandb="demo")) and "wandb failed" in capsys.readouterr().err


def test_each_trial_of_a_sweep_logs_from_its_own_folder(service, monkeypatch):
    for trial in ("one", "two"):
        env = {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": trial, "WANDB_PROJECT": "demo"}
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        assert Script("train.py", "book.txt", *flags(steps=2, lr=0.01)).finish().status == 0
    assert sorted(path.name for path in Path("runs").glob("[!.]*")) == ["book", "book-2"]
    assert set(service.run_ids) == {"one", "two"}


@pytest.mark.parametrize("starts", [True, False])
def test_the_callers_own_wandb_run_goes_on_beside_ours(service, monkeypatch, capsys, starts):
    monkeypatch.setattr(wandb_log, "TIMEOUT", 10 if starts else 2)
    with wandb.init(project="theirs", id="theirs", settings=wandb.Settings(finish_timeout=10)) as theirs:
        service.away = lambda query: not starts and "UpsertBucket" in query
        train(wandb="demo")
        service.away = lambda query: False
        theirs.log({"mine": 1})
    assert ("logs offline" in capsys.readouterr().err) == bool(list(RUN.glob("wandb/offline-run-*"))) == (not starts)
    assert sum("train_loss" in row for row in service.history) == 12 * starts
    assert any("mine" in row for row in service.history)


def test_training_goes_on_though_wandb_exits(service, monkeypatch):
    monkeypatch.setattr(wandb_log, "TIMEOUT", 2)
    service.away = lambda query: "UpsertBucket" in query
    with monkeypatch.context() as patch:
        patch.setattr(wandb, "teardown", lambda real=wandb.teardown: (real(), sys.exit(1)))
        patch.setattr(wandb.Run, "log", lambda *_: sys.exit(1))
        assert is_finished(train(wandb="demo"))


def test_a_urls_secrets_never_reach_wandb(site, cli, monkeypatch):
    write("site/a.txt", TEXT)
    url = site.url.replace("//", "//me:SECRET@") + "/a.txt?token=SECRET"
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(sys, "argv", ["gptlet", "train", url])
    status, _, _ = cli("train", url, "--wandb=demo", "--out=run", *flags(steps=2))
    wandb.teardown()
    everything = b"".join(file.read_bytes() for file in Path("run/wandb").rglob("*") if file.is_file())
    assert status == 0 and b"/a.txt" in everything and b"SECRET" not in everything
