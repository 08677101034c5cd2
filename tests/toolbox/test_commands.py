"""The toolbox's commands as a shell sees them."""

import io
import json
import os
import subprocess
import sys

import pytest
from helpers import finish, hub_model, start

import gptlet


@pytest.mark.parametrize("command", ["eval", "attention", "cache", "runs", "score", "export"])
def test_every_command_has_help(cli, capsys, command):
    assert command in cli("--help")[1]
    with pytest.raises(SystemExit, match="0"):
        cli(command, "--help")
    assert f"usage: gptlet {command}" in capsys.readouterr().out


def modules_after(code):
    result = finish(start("-c", f"import sys\n{code}\nprint(*sys.modules)"))
    assert result.returncode == 0, result.stderr
    return set(result.stdout.splitlines()[-1].split())


def test_comparing_runs_does_not_import_torch(trained):
    assert "torch" not in modules_after(
        f"from gptlet.commands import main; assert main(['runs', {str(trained)!r}]) == 0"
    )


def test_our_models_and_openais_open_without_transformers(trained, formats):
    hub_model("distilgpt2")
    released = [formats / name for name in ("2/run", "2/unfinished/fine-tune")]  # format 1 has no tokenizer.json
    models = [*map(str, [trained, gptlet.load(trained).save("saved"), *released]), "distilgpt2"]
    code = f"import gptlet\nfor name in {models}: gptlet.load(name)"
    assert not modules_after(code) & {"transformers", "wandb", "datasets", "matplotlib"}


def test_a_terminal_is_asked_for_prompts(trained):
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    arguments = ["-m", "gptlet", "sample", "--model", trained, "--max-new-tokens=3", "--temperature=0"]
    process = start(*arguments, stdin=theirs, stdout=theirs, stderr=subprocess.DEVNULL, env={"TERM": "dumb"})
    os.close(theirs)
    screens = []
    for typed in (b"The first\n", b"\x04"):
        screens.append(b"")
        while not screens[-1].endswith(b"> "):
            screens[-1] += os.read(ours, 1000)
        os.write(ours, typed)
    assert process.wait(60) == 0
    os.close(ours)
    [expected] = gptlet.load(trained).generate("The first", max_new_tokens=3, temperature=0)
    assert "The first" + expected.text in screens[1].decode().replace("\r\n", "\n")


def test_samples_as_json_are_those_of_the_library(cli, trained, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffa é\r\nb\r\n".encode())))
    line = ["sample", "-", "- item", "--model", trained, "--json", "--num-samples=2", "--seed=1", "--stop", r"\n"]
    samples = [json.loads(line) for line in cli(*line)[1].splitlines()]
    expected = gptlet.load(trained).generate(["a é\nb", "- item"], num_samples=2, seed=1, stop="\n")
    assert samples == [vars(sample) for sample in expected] and "stop" in {s["finish"] for s in samples}
