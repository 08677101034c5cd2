"""The docs say what is true. test_editing.py tries the experiments of docs/changing.md."""

import json
import re
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest
import torch
from helpers import POSIX, ROOT, config_of, hub_model, rows

from gptlet.tokens.tokenizer import learn_tokenizer

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "data/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
README = PAGES[0].read_text("utf-8")
TOUR = ROOT / "docs/tour.ipynb"


def cells(kind):
    return [cell for cell in json.loads(TOUR.read_text("utf-8"))["cells"] if cell["cell_type"] == kind]


def prose(page):
    if page == TOUR:
        return "\n".join("".join(cell["source"]) for cell in cells("markdown"))
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, TOUR], ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_to_files_and_headings_that_exist(page):
    for link in re.findall(r'(?:\]\(|src=")(?!https://)([^)"]+)', prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    assert {page.name for page in ROOT.glob("docs/*.*")} <= set(re.findall(r"\(docs/([\w.-]+)", README))


def test_the_toolboxs_index_links_to_each_of_its_pages():
    index = ROOT / "docs/toolbox/README.md"
    linked = set(re.findall(r"\((\w+\.md)", prose(index)))
    assert {page.name for page in index.parent.iterdir()} - {index.name} <= linked


def test_the_flags_that_the_docs_name_exist(cli, capsys):
    known = {"--help", "--seconds", "--jinja"}  # the last two are a benchmark's and llama.cpp's
    for command in ("train", "sample", "runs", "eval", "attention", "export", "cache"):
        with pytest.raises(SystemExit):
            cli(command, "--help")
        known.update(re.findall(r"--[\w-]+", capsys.readouterr().out))
    with_other_flags = ("CHANGELOG.md", "nanogpt.md")  # those of earlier versions, and nanoGPT's
    pages = [page for page in PAGES if page.name not in with_other_flags]
    named = {name for page in pages for name in re.findall(r"`(--[\w-]+)", prose(page))}
    assert len(named) > 30 and named <= known


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("*.py"), *ROOT.glob("model/*.py"), *ROOT.glob("gptlet/**/*.py"), *ROOT.glob("configs/*.toml")]
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_shows_the_loop_that_runs():
    [loop] = re.findall(r"```python\n(while True:.*?)```", README, re.DOTALL)
    assert textwrap.indent(loop, "    ") in (ROOT / "train.py").read_text("utf-8")


def test_the_readmes_line_counts_are_about_true():
    def lines(*patterns):
        files = {file.resolve() for pattern in patterns for file in ROOT.glob(pattern)}
        return sum(file.read_bytes().count(b"\n") for file in files)

    core = ["train.py", "sample.py", "model/*.py"]
    core += [f"gptlet/tokens/{name}.py" for name in ("text", "split", "tokenizer", "tokenizing", "corpus")]
    core += [f"gptlet/training/{name}.py" for name in ("batches", "optimizer", "schedule", "evaluate")]
    whole = lines(*core, "data/*.py", "gptlet/**/*.py")
    ours = re.findall(r"(?m)^\| Lines [^|]*\| ([\d,]+)", README) + re.findall(r"([\d,]+) lines in all", README)
    stated = [int(number.replace(",", "")) for number in ours]
    assert stated == pytest.approx([whole - lines("gptlet/toolbox/**/*.py"), whole, lines(*core)], rel=0.1)


@pytest.mark.parametrize("name", ["text-to-batch.md", "attention.md", "training-step.md", "decoding-step.md"])
def test_a_walk_through_prints_what_it_says(name, capsys):
    hub_model("gpt2")
    page, variables = (ROOT / "docs" / name).read_text("utf-8"), {}
    steps = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", page, re.DOTALL)
    assert len(steps) == page.count("```python") > 3
    with torch.enable_grad():  # which also undoes a page's own change of that mode
        for code, shown in steps:
            exec(code, variables)
            assert capsys.readouterr().out == shown


def test_the_walk_through_ends_with_the_score_that_it_shows(cli):
    hub_model("gpt2")
    page = (ROOT / "docs/text-to-batch.md").read_text("utf-8")
    [(command, shown)] = re.findall(r"```sh\ngptlet (.*)\n```\n\n```text\n(.*\n)", page)
    status, out, _ = cli(*shlex.split(command), "--device=cpu")
    assert status == 0 and out.split()[1:] == shown.split()[1:]
    assert float(out.split()[0]) == pytest.approx(float(shown.split()[0]), abs=0.002)
    [(word, count)] = re.findall(r'the one word "(.*?)" into (\d+) pieces', " ".join(page.split()))
    assert len(learn_tokenizer([f"{word}\n" * 10], vocab_size=1000).encode(word)) == int(count)


def test_the_tour_is_committed_without_outputs():
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells("code"))


def run_in_a_kernel(sources, folder):
    """Return the messages of all the cells."""
    jupyter = pytest.importorskip("jupyter_client.manager")
    manager, client = jupyter.start_new_kernel(kernel_name="python3", cwd=folder)
    messages = []
    try:
        for source in sources:
            reply = client.execute_interactive(source, output_hook=messages.append, timeout=300)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    return [message["content"] for message in messages]


@POSIX
def test_the_tour_runs_at_a_small_size(trained):
    for name in ("gptlet", "model", "docs"):
        shutil.copytree(ROOT / name, Path("clone", name))
    shutil.copy(ROOT / "train.py", "clone")
    sources = ["".join(cell["source"]) for cell in cells("code")]
    assert sources[1].startswith("STEPS = ")
    sources[1] = f"STEPS, GPT2, LAYER, HEAD = 6, {str(trained)!r}, 1, 0"
    outputs = run_in_a_kernel(sources, "clone/docs")

    printed = "".join(each.get("text", "") for each in outputs)
    [runs] = Path("clone/runs").glob("tour-*/runs")
    baseline, edited = runs / "baseline", runs / "relu-squared"
    assert "step 2  sample" in printed and "Code B differs from A in model/gpt.py" in printed
    assert [config_of(run)["model_type"] for run in (baseline, edited)] == ["gpt2", "gptlet-edited"]
    assert rows(baseline)[-1]["val_loss"] != rows(edited)[-1]["val_loss"]
    cached, uncached = re.findall(r"cache=\w+: [\d.]+ s (.*)", printed)
    assert cached == uncached
    assert sum("image/png" in each.get("data", {}) for each in outputs) == 3
    assert len(list(runs.glob("*/wandb/offline-run-*/*.wandb"))) == 2
    assert Path("clone/model/gpt.py").read_bytes() == (ROOT / "model/gpt.py").read_bytes()
