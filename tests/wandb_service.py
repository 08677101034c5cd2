"""A stand-in for wandb's service, on loopback, which keeps what it is sent."""

import base64
import gzip
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

import pytest
from helpers import RUN, finish, start

wandb = pytest.importorskip("wandb")

# Lookups to which "there is none" is a good answer.
EMPTY_ANSWERS = {
    "ArtifactType": {"project": None},
    "ServerFeaturesQuery": {"serverInfo": {"features": []}},
    "OrganizationCoreWeaveOrganizationID": {"entity": None},
    "RunStoppedStatus": {"project": None},
    "CreateRunFiles": {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": []}},
}


class WandbService(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.away = lambda operation: False
        self.run_ids, self.entities, self.history = [], set(), []
        self.artifacts = {}  # by id: its type, its files and whether it is committed
        self.unknown_operations = set()
        self.jobs = [{"type": "run", "run_id": "trial", "args": {"lr": {"value": 0.01}}}]

    def steps(self):
        return [row["step"] for row in self.history if "train_loss" in row]

    def committed(self, kind):
        """The files of each artifact of this type."""
        return [each["files"] for each in self.artifacts.values() if each["type"] == kind and each["is_committed"]]

    def answer(self, operation, variables):
        match operation:
            case "Viewer":
                return {"viewer": {"id": "u", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}}}
            case "UpsertBucket":
                return self.upsert_run(variables)
            case "RunResumeStatus":
                return {"model": {"id": "p", "name": "demo", "bucket": self.run_to_resume(variables["name"])}}
            case "CreateAgent":
                return {"createAgent": {"agent": {"id": "agent"}}}
            case "Heartbeat":
                jobs, self.jobs = self.jobs, []
                return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(jobs)}}
            case "CreateArtifact":
                return self.create_artifact(variables["input"]["artifactTypeName"])
            case "CreateArtifactManifest":
                file = {"id": "f", "uploadUrl": f"{self.url}/manifest", "uploadHeaders": []}
                return {"createArtifactManifest": {"artifactManifest": {"id": "m", "file": file}}}
            case "CreateArtifactFiles":
                edges = [{"node": self.upload_address(file)} for file in variables["input"]["artifactFiles"]]
                return {"createArtifactFiles": {"files": {"edges": edges}}}
            case "CommitArtifact":
                self.artifacts[variables["artifactID"]]["is_committed"] = True
                return {"commitArtifact": {"artifact": {"id": variables["artifactID"], "digest": "d"}}}
        return EMPTY_ANSWERS.get(operation)

    def upsert_run(self, variables):
        if variables.get("name"):
            self.run_ids.append(variables["name"])
        self.entities.add(variables.get("entity"))
        project = {"id": "p", "name": "demo", "entity": {"id": "e", "name": "me"}}
        run = {"id": "b", "name": self.run_ids[-1], "displayName": "run", "project": project}
        return {"upsertBucket": {"bucket": run, "inserted": True}}

    def run_to_resume(self, name):
        if name not in self.run_ids:
            return None
        tail = json.dumps([json.dumps(row) for row in self.history[-1:]])
        run = {"id": "b", "name": name, "historyLineCount": len(self.history), "historyTail": tail}
        run |= {"eventsLineCount": 0, "eventsTail": "[]", "logLineCount": 0}
        return run | {"summaryMetrics": "{}", "config": "{}", "tags": [], "wandbConfig": '{"t": 1}'}

    def create_artifact(self, kind):
        artifact = {"type": kind, "files": {}, "is_committed": False}
        artifact_id = base64.b64encode(f"Artifact:{id(artifact)}".encode()).decode()
        self.artifacts[artifact_id] = artifact
        return {"createArtifact": {"artifact": {"id": artifact_id, "state": "PENDING", "artifactSequence": {}}}}

    def upload_address(self, file):
        url = f"{self.url}/artifacts/{quote(file['artifactID'], safe='')}/{quote(file['name'])}"
        return {"uploadUrl": url, "uploadHeaders": [], "artifact": {"id": file["artifactID"]}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.body() or "{}")
        named = re.search(r"(?:query|mutation) (\w+)", request.get("query", ""))
        operation = named[1] if named else ""
        if self.server.away(operation):
            self.send_error(503)
        elif not operation:  # rows, or a check that the service is there
            history = request.get("files", {}).get("wandb-history.jsonl", {})
            self.server.history += map(json.loads, history.get("content", []))
            self.reply({})
        elif data := self.server.answer(operation, request.get("variables") or {}):
            self.reply({"data": data})
        else:  # An empty answer, in place of an error, can crash wandb's helper process.
            self.server.unknown_operations.add(operation)
            self.reply({"errors": [{"message": f"the stand-in has no answer to {operation}"}]})

    def do_PUT(self):
        content = self.body()
        if self.server.away(""):
            return self.send_error(503)
        if self.path.startswith("/artifacts/"):
            artifact_id, name = map(unquote, self.path.removeprefix("/artifacts/").split("/", 1))
            self.server.artifacts[artifact_id]["files"][name] = content
        self.reply({})

    def body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def reply(self, content):
        reply = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


def serving(monkeypatch, tmp_path):
    """The body of a fixture: wandb talks to the stand-in, and to nothing else."""
    server = WandbService()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    time_outs(monkeypatch, 60)  # which a busy machine does not reach
    yield server
    wandb.teardown()
    for name in [name for name in os.environ if name.startswith("WANDB_")]:  # an agent leaves some
        del os.environ[name]
    server.shutdown()
    server.server_close()
    assert not server.unknown_operations


def time_outs(monkeypatch, seconds):
    for name in ("WANDB_INIT_TIMEOUT", "WANDB_FINISH_TIMEOUT"):
        monkeypatch.setenv(name, str(seconds))


def offline_records(run=RUN, kind=None):
    """Of all the parts, in order."""
    records = []
    for file in sorted(Path(run).glob("wandb/offline-run-*/*.wandb")):
        out = finish(start("-m", "wandb", "leet", "inspect", "--json", file)).stdout
        records += map(json.loads, out.splitlines())
    return [record[kind] for record in records if kind in record] if kind else records


def config_sent(run=RUN):
    return offline_records(run, "run")[0]["config"]["update"]


def steps_sent(run=RUN):
    return [record["item"]["step"] for record in offline_records(run, "history") if "train_loss" in record["item"]]


def table_sent(run=RUN):
    return max(
        (json.loads(file.read_text()) for file in run.glob("wandb/*/files/media/table/*")), key=lambda t: len(t["data"])
    )
