"""Two commands at once, folders that move, a closed lid, and requests with no bound."""

import errno
import json
import os
import shutil
import signal
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import (
    POSIX,
    ROOT,
    TEXT,
    assert_same_weights,
    corpus_of,
    documents,
    finish,
    flags,
    notes,
    random_lm,
    rows,
    script,
    start,
    train,
    wait_for_step,
)

import gptlet
from gptlet import files, language_model
from gptlet.data import preparing
from gptlet.data.sources import find_sources
from gptlet.run.clock import Clock
from gptlet.run.state import read_state
from gptlet.settings import TextSettings

RUN = Path("runs/book")
RELEASED_IDS = [
    [258, 77, 77, 13, 257, 198, 257, 268, 77, 77],
    [13, 64, 112, 210, 30, 141, 24, 92, 205, 233],
    [77, 261, 217, 182, 195, 97, 9, 96, 218, 28],
    [265, 263, 198, 198, 13, 220, 77, 263, 13, 77],
]
PICTURE = b"\x89PNG\r\n\x1a\n" + bytes(50)


def test_two_downloads_of_one_url_both_get_the_whole_file():
    body, half_sent = b"some words " * 300_000, [threading.Event(), threading.Event()]
    arrivals = iter(half_sent)

    class Slow(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200), self.end_headers(), self.wfile.write(body[: 2**21])
            time.sleep(0.2)
            next(arrivals).set()
            half_sent[1].wait(30)
            self.wfile.write(body[2**21 :])

    with ThreadingHTTPServer(("127.0.0.1", 0), Slow) as server, ThreadPoolExecutor(3) as pool:
        pool.submit(server.serve_forever)
        try:
            url = f"http://127.0.0.1:{server.server_port}/a.txt"
            first = pool.submit(lambda: find_sources([url])[0].path.read_bytes())
            half_sent[0].wait(30)
            assert find_sources([url])[0].path.read_bytes() == first.result() == body
        finally:
            server.shutdown()


def test_writers_of_one_file_share_no_draft_and_those_of_a_killed_process_are_cleared():
    with files.replacing(Path("a")) as first, files.replacing(Path("a")) as second:
        first.write_text("first"), second.write_text("second")
    assert Path("a").read_text() == "first"
    code = "import os, pathlib, gptlet.files as f\nwith f.replacing(pathlib.Path('b')) as d: d.touch(); os._exit(0)"
    finish(start("-c", code))
    assert len(os.listdir()) == 3
    files.write_text(Path("c"), "")
    assert sorted(os.listdir()) == ["a", "book.txt", "c"]


def test_of_two_texts_prepared_into_one_folder_at_once_the_second_is_refused(monkeypatch):
    Path("other.txt").write_text("other words " * 500)
    write_tokens, inside = preparing.write_tokens, threading.Event()
    monkeypatch.setattr(preparing, "write_tokens", lambda *a: (inside.set(), time.sleep(0.5), write_tokens(*a))[2])
    with ThreadPoolExecutor() as pool:
        first = pool.submit(preparing.prepare, TextSettings(text=("book.txt",), tokenizer="bytes"), "same")
        inside.wait(30)
        with pytest.raises(gptlet.Error, match="same holds something else"):
            preparing.prepare(TextSettings(text=("other.txt",), tokenizer="bytes"), "same")
    assert first.result().train.byte_count > 30_000


def test_held_out_text_is_never_trained_on_under_any_name():
    for name in "abc":
        Path(f"{name}.md").write_text(f"the text of {name}")
    shutil.copy("c.md", "d.md")
    for texts in (["a.md", "b.md", "c.md"], ["*.md"], ["a.md", "b.md", "d.md"]):
        assert documents(*texts, val=("c.md",)) == ["the text of a", "the text of b"]
    assert "out of the training text" in notes("*.md", val=("c.md",))
    assert len(documents("a.md", "b.md", "c.md", val=("a.md",))) == 2 and len(documents("*.md")) == 4
    with pytest.raises(gptlet.Error, match="all of the training text"):
        documents("c.md", val=("d.md",))


def test_stray_files_and_another_way_of_saving_change_neither_the_run_nor_its_tokens():
    Path("texts").mkdir()
    shutil.move("book.txt", "texts")
    run, cached = train("texts", steps=4), corpus_of("texts").folder
    Path("texts/a.png").write_bytes(PICTURE)
    assert corpus_of("texts").folder == cached and train("texts", steps=5) == run
    Path("texts/package.json").write_text('{"name": "x"}'), Path("texts/empty.txt").touch()
    Path("texts/book.txt").write_text(TEXT, encoding="utf-16", newline="\r\n")
    assert train("texts", steps=6) == train("texts", out=run, steps=7) == run and len(rows(run)) == 7
    Path("texts/more.txt").write_text("One more line.")
    assert train("texts", steps=8) != run


@pytest.mark.parametrize("origin", ["a text", "a local model", "a prepared folder"])
def test_a_run_resumes_after_its_project_is_renamed(origin, trained, monkeypatch, cli):
    project = Path("project").absolute()
    shutil.copytree(trained, project / "base"), shutil.move("book.txt", project)
    (project / "val.txt").write_text(TEXT[-900:], encoding="utf-8")
    monkeypatch.chdir(project)
    settings = {"a text": {"val": "val.txt", "tokenizer": "base"}, "a local model": {"init": "base"}}.get(origin, {})
    text = "data/book" if origin == "a prepared folder" else "book.txt"
    cli("prepare", "book.txt")
    train(text, steps=3, **settings)
    for steps, again in ((4, lambda: train(text, steps=4, **settings)), (5, lambda: gptlet.train(out=RUN, steps=5))):
        os.chdir(project.parent)
        os.chdir(project := project.rename(project.with_name(f"renamed-{steps}")))
        shutil.rmtree("data"), cli("prepare", "book.txt")
        assert again() == RUN and read_state(RUN).stretch_step == steps - 1


def test_another_model_at_the_same_path_is_another_fine_tune(trained, capsys):
    base = shutil.copytree(trained, "base")
    train(init=base, steps=2)
    train(out=base, steps=152, context=32)
    (Path(base) / "model.safetensors").unlink()
    train(out=base, steps=153, context=32)
    assert train(init=base, steps=2).name == "book-2" and "has changed since" in capsys.readouterr().err


def test_released_runs_still_match_beside_a_picture_and_after_preparing_again(cli, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "formats" / "1" / "corrected", "old"))
    for run, text in (("on-folder", "texts"), ("on-prepared", "data/texts")):
        assert cli("prepare", "texts", "--tokenizer=bytes")[1].strip() == str(Path("data/texts"))
        assert read_state(gptlet.train(text, out=run, steps=3)).stretch_step == 2
        assert read_state(gptlet.train(text, out=run, steps=4)).stretch_step == 3
    assert "See you soon" in documents("data/texts", val_fraction=0.05)  # where 0.1.0 read the column of types


@POSIX
def test_time_in_which_the_process_is_suspended_is_not_charged():
    process = start("-m", "gptlet", "train", "book.txt", *flags(minutes=5, eval_every=1))
    try:
        wait_for_step(process, RUN, 3)
        process.send_signal(signal.SIGSTOP)
        time.sleep(4)
        process.send_signal(signal.SIGCONT)
        wait_for_step(process, RUN, len(rows(RUN)) + 3)
    finally:
        process.kill()
    seconds = [json.loads(line)["seconds"] for line in (RUN / "metrics.jsonl").read_text().split("\n")[:-1]]
    assert max(after - before for before, after in zip(seconds, seconds[1:], strict=False)) < 4


def test_waiting_is_charged_like_any_other_time():
    with Clock() as clock:
        time.sleep(0.8)
    assert clock.now() > 0.3


def test_a_step_that_cannot_fit_in_the_budget_is_refused_before_any_work(cli):
    status, _, err = cli("train", "book.txt", "--batch-size=1000000", "--minutes=0.05", "--n-embd=256")
    assert status == 2 and "one step of 32M tokens would take" in err
    assert os.listdir() == ["book.txt"] and not os.listdir(os.environ["GPTLET_CACHE"])


def test_a_signal_drops_a_long_step_and_loses_nothing(monkeypatch):
    passes, accelerate = [], script().accelerate

    def counting(model, *rest):
        def count(*_):
            passes.append(1)
            if len(passes) == 20:
                signal.raise_signal(signal.SIGTERM)

        network = accelerate(model, *rest)
        model.register_forward_hook(count)
        return network

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(script(), "accelerate", counting)
        train(micro_batch_size=1, dropout=0.1)
    assert len(passes) == 20 and read_state(RUN).step == 2
    assert_same_weights(train(dropout=0.1), train(out="unbroken", micro_batch_size=1, dropout=0.1))


def test_samples_do_not_depend_on_how_they_are_cut_into_batches(monkeypatch):
    lm, prompts, sizes = random_lm(), ["a", "b" * 30, "", "c d"] * 3, []
    whole = lm.generate(prompts, num_samples=3, max_new_tokens=60, seed=1)
    lm.model.h[0].register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    monkeypatch.setattr(language_model, "free_memory", lambda device: 1_500_000)
    assert lm.generate(prompts, num_samples=3, max_new_tokens=60, seed=1) == whole and 1 < max(sizes) < 10


def test_a_seed_gives_the_text_that_it_gave_in_the_first_release():
    lm = gptlet.load(ROOT / "tests" / "formats" / "1" / "run", "cpu")
    samples = lm.generate(["the cat", "a"], num_samples=2, max_new_tokens=10, temperature=1.5, seed=7)
    assert [sample.token_ids for sample in samples] == RELEASED_IDS


def test_too_many_samples_are_refused_before_the_model_is_opened(cli):
    status, _, err = cli("sample", *["a b"] * 200, "--num-samples=100000", "--model=absent")
    assert status == 2 and "20,000,000 samples are past the limit" in err


def test_resuming_holds_no_more_than_a_row_of_metrics_at_a_time():
    def peak(repeats):
        train(out=(run := Path(str(repeats))), steps=2)
        (run / "metrics.jsonl").write_text((run / "metrics.jsonl").read_text().splitlines(keepends=True)[0] * repeats)
        tracemalloc.start()
        try:
            train(out=run, steps=3)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2) + 2_000_000 > peak(10_000)


@POSIX
@pytest.mark.parametrize(
    ("line", "message"),
    [
        *((f"{command} ~nobody2/r", "~nobody2/r names the home") for command in ("train --out", "prepare --out")),
        *(
            (f"{command} ~nobody2/r", "~nobody2/r names the home")
            for command in ("sample --model", "train --config", "runs")
        ),
        ("train book.txt --out r\udcff", "r\\udcff is not UTF-8"),
        (f"train book.txt --out {'x' * 300}", "too long"),
        ("train book.txt --lr 1" + "0" * 400, "must be a number"),
        ("sample --model huge", "huge/config.json gives an impossible shape"),
    ],
    ids=range(9),
)
def test_an_odd_path_or_number_is_named(cli, line, message):
    Path("huge").mkdir()
    Path("huge/config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 10**400}))
    status, _, err = cli(*line.split())
    assert status == 2 and message in err and len(err) < 600


@pytest.mark.parametrize("cached", [False, True])
def test_a_full_disk_at_start_up_is_named_with_its_path(cached, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    train(dry_run=True) if cached else None
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(gptlet.Error, match=f"{'run.toml' if cached else 'tokens'}.*: No space left"):
        train()


def test_a_backslash_n_in_a_prompt_and_a_flag_given_twice_are_noted(cli, trained):
    err = cli("sample", r"\n", "--model=other", "--model", trained, "--max-new-tokens=1")[2]
    assert "a backslash and an n" in err and f"so {trained} is used, and not other" in err
