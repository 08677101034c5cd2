import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import POSIX, ROOT, finish, flags, start

import gptlet
from gptlet.parsing import parse_flags
from gptlet.settings import Settings


def test_flags_in_every_spelling_and_texts_anywhere():
    line = "a.txt --lr 3e-4 --dropout 0 b.txt --n_layer=2 --val x --val=y c.txt"
    line += " --no-compile --dry-run=True -- --d"
    assert parse_flags(Settings, line.split(), "", "text") == {
        **{"text": ("a.txt", "b.txt", "c.txt", "--d"), "val": ("x", "y"), "lr": 3e-4, "dropout": 0.0},
        **{"n_layer": 2, "compile": False, "dry_run": True},
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train book.txt --n-layers 2", "no flag --n-layers. Did you mean --n-layer?"),
        ("train book.txt --max_iters=9 --n_layer=2 --block_size 8", "use --steps. For --block-size use --context."),
        ("train book.txt --min_lr=1e-4", "For --min-lr use nothing"),
        ("train --learning_rate=1e-3", "use --optimizer adamw --lr"),
        ("sample --start=Once", "as PROMPT"),
        ("train book.txt --no-compil", "Did you mean --no-compile?"),
        ("train book.txt --n-embd 30 --n-head 4", "--n-embd (30) must be divisible by --n-head (4)"),
        ("train book.txt --lr fast", "--lr must be a number, not 'fast'"),
        ("train book.txt --lr --steps 3", "--lr needs a value"),
        ("train book.txt --steps 0", "--steps must be at least 1"),
        ("train book.txt --precision int8", "one of auto, float32"),
        ("train book.txt --config gpt3", "The presets are gpt2-124m"),
        ("train book.txt --out book.txt/run", "book.txt"),
        ("train absent.txt", "no file or folder absent.txt"),
        ("sample hello", "no run under runs/"),
        ("sample --temperature -1", "--temperature must be at least 0"),
        ("sample --model absent", "no model absent"),
        ("eval", "name a TEXT"),
        ("attention two words", "give one PROMPT"),
        ("fly", "no command 'fly'"),
    ],
)
def test_a_mistake_gets_a_short_message_and_status_2(cli, line, message):
    status, out, err = cli(*line.split())
    assert (status, out) == (2, "") and message in err and len(err.splitlines()) <= 2
    assert os.listdir() == ["book.txt"]


@pytest.mark.parametrize("command", ["train", "sample", "eval", "attention", "prepare", "cache", "runs"])
def test_every_command_has_help(cli, capsys, command):
    assert command in cli("--help")[1]
    with pytest.raises(SystemExit, match="0"):
        cli(command, "--help")
    assert f"usage: gptlet {command}" in capsys.readouterr().out


def test_help_and_import_load_nothing_heavy():
    code = (
        "import contextlib, runpy, sys, gptlet, gptlet.commands.eval, gptlet.commands.runs\n"
        f"for sys.argv in ([{str(ROOT / 'train.py')!r}, '--help'], [{str(ROOT / 'sample.py')!r}, '--help']):\n"
        "    with contextlib.suppress(SystemExit): runpy.run_path(sys.argv[0], run_name='__main__')\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)\n"
        "import gptlet.run.launch, gptlet.tasks\n"
        "assert not {'wandb', 'datasets', 'matplotlib', 'transformers'} & set(sys.modules)\n"
        "assert all(getattr(gptlet, name) for name in gptlet.__all__) and callable(gptlet.train)"
    )
    assert finish(start("-c", code)).stderr == ""


@POSIX
def test_the_scripts_work_in_the_c_locale_and_with_no_compiler():
    Path("é.txt").write_text("Grüße aus Köln, naïve café. " * 200, encoding="utf-8")
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "CXX": "no-such-compiler"}
    trained = finish(start(ROOT / "train.py", "é.txt", *flags(steps=40), "--compile", env=env))
    assert trained.returncode == 0 and "Köln" in trained.stdout, trained.stderr
    assert "without torch.compile" in trained.stderr and "sample.py --model runs/" in trained.stderr
    sampled = finish(start(ROOT / "sample.py", "Grüße aus", "--temperature=0", env=env))
    assert sampled.stdout.startswith("Grüße aus Köln, naïve") and "the newest run" in sampled.stderr


def test_a_dry_run_prints_the_plan_and_makes_no_run(cli):
    status, out, _ = cli("train", "book.txt", *flags(steps=100), "--dry-run")
    assert status == 0 and not Path("runs").exists()
    assert all(word in out for word in ("parameters", "12.8k tokens", "epochs", "MB for tensors"))


def test_json_samples_and_standard_input(cli, trained, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffa é\r\nb\r\n".encode())))
    line = ["sample", "-", "- item", "--model", trained, "--json", "--num-samples=2", "--seed=1", "--stop", r"\n"]
    samples = [json.loads(line) for line in cli(*line)[1].splitlines()]
    expected = gptlet.load(trained).generate(["a é\nb", "- item"], num_samples=2, seed=1, stop="\n")
    assert samples == [vars(sample) for sample in expected] and "stop" in {s["finish"] for s in samples}


@POSIX
def test_a_closed_pipe_is_a_quiet_exit(trained):
    process = start("-m", "gptlet", "sample", "a", "--model", trained, "--max-new-tokens=1000000", "--top-k=20")
    process.stdout.read(5)
    process.stdout.close()
    assert (process.stderr.read(), process.wait(60)) == ("", 0)


def test_a_terminal_is_asked_for_prompts_and_is_shown_escape_codes_as_text(trained, cli):
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    arguments = ["-m", "gptlet", "sample", "--model", trained, "--max-new-tokens=3", "--temperature=0"]
    process = start(*arguments, stdin=theirs, stdout=theirs, stderr=subprocess.DEVNULL, env={"TERM": "dumb"})
    os.close(theirs)
    for prompt in ("The first", "A second", None):
        shown = b""
        while not shown.endswith(b"> "):
            shown += os.read(ours, 1000)
        if prompt == "A second":
            expected = gptlet.load(trained).generate("The first", max_new_tokens=3, temperature=0)[0]
            assert "The first" + expected.text in shown.decode().replace("\r\n", "\n")
        os.write(ours, f"{prompt}\n".encode() if prompt else b"\x04")
    assert process.wait(60) == 0
    os.close(ours)

    hostile = ["sample", "\x1b]0;title\x07", "--model", trained, "--max-new-tokens=0"]
    assert cli(*hostile)[1] == "\x1b]0;title\x07\n"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.stdout, "isatty", lambda: True)
        assert cli(*hostile)[1] == "\\x1b]0;title\\x07\n"


def test_attention_as_a_table_as_json_and_as_a_picture(cli, trained):
    prompt = "the $x_{ 🙂\x1b $"
    status, out, _ = cli("attention", prompt, "--model", trained, "--out", "maps/all.png")
    assert status == 0 and "1.00" in out and "\x1b" not in out
    assert Path("maps/all.png").read_bytes().startswith(b"\x89PNG")
    whole = json.loads(cli("attention", prompt, "--model", trained, "--json")[1])
    one = json.loads(cli("attention", prompt, "--model", trained, "--json", "--layer=1", "--head=0")[1])
    assert "".join(whole["tokens"]) == prompt and one["weights"] == [[whole["weights"][1][0]]]
    for arguments, message in ((["a", "--head=2"], "0 to 1"), (["word " * 99], "give 1 to 32"), ([""], "0 tokens")):
        status, _, err = cli("attention", *arguments, "--model", trained)
        assert status == 2 and message in err


def test_comparing_runs_does_not_import_torch(trained):
    code = f"import sys; from gptlet.commands import main; main(['runs', {str(trained)!r}])"
    code += "; assert 'torch' not in sys.modules"
    assert finish(start("-c", code)).stderr == ""
