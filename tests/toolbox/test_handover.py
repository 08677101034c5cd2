"""The toolbox can be deleted: the trainer's jobs give what they gave, and any other says what it needs."""

import ast
import graphlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest
from clones import Clone, Script
from helpers import ROOT, TEXT, assert_same_weights, files_of, finish, start, write, write_records

import gptlet

CHAT = {"messages": [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Hello."}]}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    clone = Clone(tmp_path_factory.mktemp("alone") / "clone")
    shutil.rmtree(clone.root / "gptlet/toolbox")
    return clone


def test_the_trainers_jobs_give_the_same_weights_and_samples_without_the_toolbox(alone, monkeypatch, tmp_path_factory):
    work, printed = Path.cwd(), []
    for name, root in (("with", ROOT), ("without", alone.root)):
        write(work / name / "book.txt", TEXT)
        monkeypatch.chdir(work / name)
        monkeypatch.setenv("GPTLET_CACHE", str(tmp_path_factory.mktemp("cache")))  # so that each makes its own tokens
        result = Script(ROOT / "tests/trainer_jobs.py", root=root).finish()
        assert result.status == 0, result.err
        printed.append(result.out)
    assert printed[0] == printed[1] and "token_ids" in printed[0]
    for run in ("base", "tuned", "from-python"):
        assert_same_weights(work / "with" / run, run)
        assert Path(run, "samples.jsonl").read_bytes() == (work / "with" / run / "samples.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train.py chats.jsonl --steps=1", "chats.jsonl"),
        ("train.py book.txt --steps=1 --form=lines", "--form"),
        ("train.py book.txt --steps=1 --init=exported", "exported"),
        ("sample.py a --model=exported", "exported"),
        ("data/prepare.py chats.jsonl", "chats.jsonl"),
        ("train.py http://me:SECRET@127.0.0.1:9/a.txt?token=SECRET", "a URL"),
        ("gptlet/__main__.py runs", "runs"),
    ],
)
def test_any_other_command_says_that_it_needs_the_toolbox_and_writes_nothing(alone, trained, line, cause):
    write_records("chats.jsonl", [CHAT] * 50)
    gptlet.load(trained).save("exported")
    cache = Path(os.environ["GPTLET_CACHE"])
    before = sorted(Path().rglob("*")), files_of("."), set(cache.iterdir())
    script = Script(*line.split(), root=alone.root)
    result = script.finish()
    assert (result.status, result.out) == (2, "") and "needs the toolbox" in result.err and cause in result.err
    assert before == (sorted(Path().rglob("*")), files_of("."), set(cache.iterdir()) - {script.output})
    assert "SECRET" not in result.err


def test_a_prepared_folder_that_is_newer_or_half_made_does_not_ask_for_the_toolbox(alone):
    alone.run("data/prepare.py", "book.txt", "--out=tokens", "--tokenizer=bytes")
    manifest = Path("tokens/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    newer = alone.run("train.py", "tokens", status=2).err
    manifest.unlink()
    half_made = alone.run("train.py", "tokens", status=2).err
    assert "newer" in newer and "half" in half_made and "toolbox" not in newer + half_made


def test_prepare_py_runs_its_own_clones_code_though_another_gptlet_is_installed(alone):
    result = finish(start(alone.root / "data/prepare.py", write_records("chats.jsonl", [CHAT] * 50)))
    assert result.returncode == 2 and "needs the toolbox" in result.stderr


def test_from_python_it_is_an_error_that_can_be_caught(alone, trained):
    calls = [f"load({str(trained)!r})", "train(documents=['a'] * 99, steps=1)"]
    raises = "with pytest.raises(gptlet.Error, match='needs the toolbox'): gptlet."
    alone.python("\n".join(["import gptlet, pytest", *(raises + call for call in calls)]))
    assert os.listdir() == ["book.txt"]


@pytest.mark.parametrize(
    ("script", "own", "other"),
    [
        ("train.py", "--lora", "--add-token"),
        ("sample.py", "--top-p", "--system"),
        ("data/prepare.py", "--val", "--field"),
    ],
)
def test_help_lists_the_flags_of_the_layers_that_are_there(alone, script, own, other):
    both, one = Script(script, "--help").finish().out.split(), alone.run(script, "--help").out.split()
    assert own in both and other in both and own in one and other not in one


def modules():
    """The tree of each file, by the name that it is imported as."""
    files = [*ROOT.glob("gptlet/**/*.py"), *ROOT.glob("model/*.py")]
    names = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in files}
    names = {re.sub(r"^model\b", "gptlet.model", name).removesuffix(".__init__"): file for name, file in names.items()}
    names |= {name: ROOT / name for name in ("train.py", "sample.py", "data/prepare.py")}
    return {name: ast.parse(file.read_bytes()) for name, file in names.items()}


def imported(module, nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = ".".join(filter(None, [*module.split(".")[: -node.level], node.module]))
            yield from (source, *(f"{source}.{each.name}" for each in node.names))


def test_only_the_hand_over_imports_the_toolbox():
    def names_it(module, tree):
        strings = [str(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        return any("gptlet.toolbox" in name for name in (*imported(module, ast.walk(tree)), *strings))

    found = {name for name, tree in modules().items() if "toolbox" not in name and names_it(name, tree)}
    assert "gptlet.handover" in found and found <= {"gptlet", "gptlet.handover"}


def test_imports_have_no_cycle():
    trees = modules()
    graph = {name: trees.keys() & set(imported(name, tree.body)) for name, tree in trees.items()}
    assert graph["gptlet.model.gpt"] and graph["train.py"]
    graphlib.TopologicalSorter(graph).prepare()
