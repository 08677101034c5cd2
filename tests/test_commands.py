"""The commands as a shell sees them."""

import io
import json
import re
import sys
from pathlib import Path

import pytest
from helpers import POSIX, ROOT, TINY, Writer, finish, flags, saved_step, start

from gptlet.settings import EXECUTION, flag


@pytest.mark.parametrize("command", ["train", "sample", "prepare"])
def test_every_command_has_help(cli, capsys, command):
    assert command in cli("--help")[1]
    with pytest.raises(SystemExit, match="0"):
        cli(command, "--help")
    usage, *entries = capsys.readouterr().out.split("\n  --")
    assert f"usage: gptlet {command}" in usage
    assert entries and all("." in entry.partition("Default:")[0] for entry in entries)  # each flag has a sentence


def test_help_puts_ten_flags_first_and_groups_the_rest(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("train", "--help")
    sections = re.findall(r"(?m)^([A-Z].*):\n((?:  .*\n)+)", capsys.readouterr().out)
    groups = {heading: re.findall(r"(?m)^  (--[\w-]+)", body) for heading, body in sections}
    first, *others = groups.values()
    assert len(first) == 10 and first[:2] == ["--minutes", "--steps"] and max(map(len, others)) <= 10
    assert groups["Other flags"] == ["--exact-gelu"]  # only a field of GPTConfig has no heading
    assert groups["Validation text"] == ["--val", "--val-fraction", "--allow-overlap"]
    may_change = {name for heading in groups if "when a run resumes" in heading for name in groups[heading]}
    assert may_change | {"--wandb"} == set(map(flag, EXECUTION))


def test_the_commands_help_does_not_wait_for_torch():
    result = finish(start("-X", "importtime", "-m", "gptlet", "train", "--help"))
    assert "--minutes" in result.stdout and "torch" not in result.stderr.split()


@POSIX
def test_the_scripts_work_in_the_c_locale():
    Path("é.txt").write_text("Grüße aus Köln, naïve café. " * 200, encoding="utf-8")
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    trained = finish(start(ROOT / "train.py", "é.txt", *flags(steps=40), env=env))
    assert trained.returncode == 0 and "Köln" in trained.stderr, trained.stderr
    assert "--model runs/" in trained.stderr
    sampled = finish(start(ROOT / "sample.py", "Grüße aus", "--temperature=0", env=env))
    assert sampled.stdout.startswith("Grüße aus Köln, naïve") and "runs/" in sampled.stderr


def test_a_dry_run_only_prints_the_plan(cli):
    status, out, _ = cli("train", "book.txt", *flags(steps=100), "--dry-run")
    assert status == 0 and not Path("runs").exists()
    assert all(word in out for word in ("parameters", "12.8k tokens", "epochs", "MB for tensors"))


def test_samples_as_json_are_those_of_the_sampler(cli, trained, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffa é\r\nb\r\n".encode())))
    line = ["sample", "-", "- item", "--model", trained, "--json", "--num-samples=2", "--seed=1", "--stop", r"\n"]
    samples = [json.loads(line) for line in cli(*line)[1].splitlines()]
    expected = Writer.of(trained).generate(["a é\nb", "- item"], num_samples=2, seed=1, stop=("\n",))
    assert samples == [vars(sample) for sample in expected] and "stop" in {s["finish"] for s in samples}


@POSIX
def test_a_closed_pipe_is_a_quiet_exit(trained):
    process = start("-m", "gptlet", "sample", "a", "--model", trained, "--max-new-tokens=1000000", "--top-k=20")
    process.stdout.read(5)
    process.stdout.close()
    assert (process.stderr.read(), process.wait(60)) == ("", 0)


@pytest.mark.parametrize(("is_terminal", "shown"), [(False, "\x1b]0;title\x07\n"), (True, "\\x1b]0;title\\x07\n")])
def test_escape_codes_are_spelt_out_on_a_terminal_only(trained, cli, monkeypatch, is_terminal, shown):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert cli("sample", "\x1b]0;title\x07", "--model", trained, "--max-new-tokens=0")[1] == shown


def test_too_many_samples_are_refused(cli, trained):
    status, _, err = cli("sample", *["a b"] * 200, "--num-samples=100000", "--model", trained)
    assert status == 2 and "--num-samples" in err


@POSIX
def test_in_jupyter_an_interrupt_saves_under_one_line_of_progress():
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel(kernel_name="python3")
    try:
        client.execute(f"import gptlet; gptlet.train('book.txt', steps=10**6, eval_every=5, **{TINY})")
        seen = []
        while "error" not in (kinds := [message["msg_type"] for message in seen]):
            seen.append(client.get_iopub_msg(timeout=120))
            if seen[-1]["msg_type"] == "update_display_data" and kinds.count("update_display_data") == 2:
                manager.interrupt_kernel()
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    printed = "".join(message["content"]["text"] for message in seen if message["msg_type"] == "stream")
    assert kinds.count("display_data") == 1 and "training loss" not in printed and "Stopped and saved" in printed
    assert seen[-1]["content"]["ename"] == "KeyboardInterrupt" and saved_step(Path("runs/book")) > 0
