"""Folders written by earlier releases must open, whole, for ever. Never regenerate tests/formats/."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from clones import Clone
from helpers import TEXT, before_step, ctrl_c, files_of, is_finished, metadata_of, rows, saved_step, settings_of, write
from safetensors import safe_open
from safetensors.torch import load_file
from torch.testing import assert_close

import gptlet

# The edit that the edited models of formats 2 and 3 were trained with.
RELU_SQUARED = ("gpt.py", 'F.gelu(x, approximate="none" if self.config.exact_gelu else "tanh")', "F.relu(x).square()")
UNFINISHED = [f"1/{name}" for name in ("muon", "adamw", "fine-tune")]
UNFINISHED += [f"2/{name}" for name in ("bigrams-onednn", "pairs", "chats", "lines", "fields", "guessed-encoding")]
UNFINISHED += ["2/prepared", "2/fine-tune"]
UNFINISHED_3 = [
    "text",
    "val",
    "max-tokens",
    "chats",
    "lines",
    "records",
    "table",
    "lora",
    "prepared-text",
    "prepared-pairs",
]
UNFINISHED += [f"3/{name}" for name in UNFINISHED_3]


@pytest.fixture
def released(formats, monkeypatch):
    """Go into a copy of one of their folders."""
    return lambda name: monkeypatch.chdir(shutil.copytree(formats / name, "old"))


def assert_has_weights(file, recorded):
    weights = load_file(file)
    for key, expected in load_file(recorded).items():
        if not key.endswith("c_attn.bias"):  # the keys' bias follows rounding errors, and changes no result
            assert_close(weights[key], expected, atol=2e-4, rtol=0)


def assert_ends_as_recorded(run, name):
    with safe_open(f"unfinished/{name}-end.safetensors", "pt") as end:
        for row, expected in zip(rows(run), json.loads(end.metadata()["losses"]), strict=True):
            ours = [row.get(key, 0) for key in ("step", "train_loss", "val_loss")]
            assert ours == pytest.approx([value or 0 for value in expected], rel=1e-4)
    assert_has_weights(Path(run, "state.safetensors"), f"unfinished/{name}-end.safetensors")
    if Path(model := f"unfinished/{name}-end-model.safetensors").exists():  # recorded since format 3
        assert_has_weights(Path(run, "model.safetensors"), model)
    assert is_finished(run) and settings_of(run)["run"]["format_version"] == 4


@pytest.mark.parametrize("version", "12")
def test_a_run_writes_what_it_wrote(version, formats):
    expected = json.loads((formats / version / "expected.json").read_text())
    [sample] = gptlet.load(formats / version / "run", "cpu").generate(
        expected["prompt"], max_new_tokens=8, temperature=0
    )
    assert sample.text == expected["text"]


@pytest.mark.parametrize("name", ["lines", "unfinished/fine-tune"])
def test_a_model_of_lines_or_with_added_tokens_gives_its_recorded_figures(name, formats):
    expected, lm = json.loads((formats / "2/samples.json").read_text())[name], gptlet.load(formats / "2" / name, "cpu")
    assert lm.generate(expected["prompt"], max_new_tokens=8, temperature=0)[0].token_ids == expected["token_ids"]
    lm.tokenizer.before = [lm.tokenizer.eot]  # as every sentence began then
    assert lm.score("the cat sat <m> down")[0].logprob == pytest.approx(expected["logprob"], rel=1e-5)


def test_a_seed_gives_the_text_that_it_gave_in_the_first_release(formats):
    lm = gptlet.load(formats / "1" / "run", "cpu")
    samples = lm.generate(["the cat", "a"], num_samples=2, max_new_tokens=10, temperature=1.5, seed=7)
    # Ruling out invalid UTF-8 shifts the odds a little, and so the later tokens of these three.
    assert [sample.token_ids[0] for sample in samples[:3]] == [258, 13, 77]
    assert samples[3].token_ids == [265, 263, 198, 198, 13, 220, 77, 263, 13, 77]


@pytest.mark.parametrize(
    ("run", "tokens"), [("1/run", "1/tokens"), ("2/run", "2/tokens"), ("2/lines", "2/line-tokens")]
)
def test_a_prepared_folder_gives_its_runs_validation_loss(run, tokens, formats, cli):
    figures = json.loads(cli("eval", formats / tokens, "--model", formats / run, "--json")[1])
    assert figures["loss"] == pytest.approx(min(row.get("val_loss", 99) for row in rows(formats / run)), rel=1e-4)


@pytest.mark.parametrize("version", "12")
def test_a_finished_run_is_extended_on_its_own_batches(version, released):
    released(version)
    before = rows("run")
    after = rows(gptlet.train("tokens", out="run", steps=len(before) + 3))
    expected = json.loads(Path("expected.json").read_text())["next_losses"]
    assert after[:-3] == before and [row["train_loss"] for row in after[-3:]] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("which", UNFINISHED)
def test_an_unfinished_run_resumes_to_its_recorded_end(which, released):
    version, name = which.split("/")
    released(version)
    assert 0 < saved_step(f"unfinished/{name}") < 12
    run = gptlet.train("unfinished/text.txt" if version == "1" else (), out=f"unfinished/{name}")
    assert_ends_as_recorded(run, name)


@pytest.mark.parametrize("version", "12")
def test_an_unfinished_run_with_a_budget_in_minutes_finishes(version, released):
    released(version)
    before = rows("unfinished/minutes")
    run = gptlet.train("unfinished/text.txt" if version == "1" else (), out="unfinished/minutes")
    assert rows(run)[: len(before)] == before and "val_loss" in rows(run)[-1] and is_finished(run)


def test_its_run_toml_as_a_config_gives_the_same_settings(released):
    released("2")
    stored = settings_of("unfinished/pairs")
    run = gptlet.train("texts/pairs.jsonl", config="unfinished/pairs/run.toml")
    names = stored.keys() - {"run", "text", "out"}
    assert {name: settings_of(run).get(name) for name in names} == {name: stored[name] for name in names}


def test_a_run_toml_with_bigram_steps_is_still_a_config(released):
    released("2")
    assert is_finished(gptlet.train("texts/text.txt", config="unfinished/bigrams-onednn/run.toml"))


def test_without_out_a_released_run_is_not_taken(released):
    released("2")
    before = files_of(shutil.copytree("unfinished/pairs", "runs/pairs"))
    assert gptlet.train("texts/pairs.jsonl", steps=1).name == "pairs-2" and files_of("runs/pairs") == before


def test_a_text_that_is_now_guessed_otherwise_resumes_to_its_end_with_encoding(released):
    released("2")
    assert_ends_as_recorded(gptlet.train(out="unfinished/damaged-utf8", encoding="utf-8"), "damaged-utf8")


def test_a_text_that_is_now_guessed_otherwise_resumes_with_a_note(released, capsys):
    released("2")
    assert is_finished(gptlet.train(out="unfinished/damaged-utf8")) and "other tokens" in capsys.readouterr().err


def test_a_released_run_refuses_another_text(released):
    released("1")
    with pytest.raises(gptlet.Error, match="(?s)its text was different.*--init"):
        gptlet.train(write("other.txt", TEXT), out="unfinished/muon")


@pytest.mark.parametrize(("run", "text"), [("on-folder", "texts"), ("on-prepared", "data/texts")])
def test_a_run_on_a_table_that_was_misread_resumes_on_the_corrected_reading(run, text, released, cli):
    released("1/corrected")
    manifest = json.loads(Path("data/texts/manifest.json").read_text())
    write("data/texts/manifest.json", json.dumps(manifest | {"text": [os.path.abspath("texts")]}))
    assert cli("prepare", "texts", "--tokenizer=bytes", "--out=data/texts")[0] == 0
    for steps in (3, 4):
        assert len(rows(gptlet.train(text, out=run, steps=steps))) == steps


def test_a_run_on_records_that_are_now_pairs_stays_text(released):
    released("1/corrected")
    assert gptlet.load(gptlet.train("sums.jsonl", out="on-sums", steps=3)).tokenizer.form == "text"


@pytest.mark.parametrize("version", "23")
@pytest.mark.parametrize("use", [gptlet.load, lambda run: gptlet.train(out=run)], ids=["load", "resume"])
def test_an_edited_model_is_refused_without_its_edit(released, use, version):
    released(version)
    with pytest.raises(gptlet.Error, match="model/"):
        use("unfinished/edited")


def test_an_edited_model_opens_once_its_edit_is_made_again(released):
    released("2")
    out = Clone().edit(*RELU_SQUARED).gptlet("score", "the cat sat <m> down", "--model=edited", "--json").out
    expected = json.loads(Path("samples.json").read_text())["edited"]["logprob"]
    assert json.loads(out)["logprob"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("version", "23")
def test_an_edited_run_resumes_to_its_end_once_its_edit_is_made_again(released, version):
    released(version)
    Clone().edit(*RELU_SQUARED).run("train.py", "--out=unfinished/edited")
    assert_ends_as_recorded("unfinished/edited", "edited")


def recorded(kind, name):
    return json.loads(Path("expected.json").read_text())[kind][name]


def figures_of(result):
    status, out, err = result
    assert status == 0, err
    return json.loads(out)


def assert_has_figures(figures, expected):
    assert {key: figures[key] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["run", "cut", "chats", "lora"])
def test_a_run_of_format_3_gives_its_recorded_figures_and_is_not_rewritten(name, released, cli):
    released("3")
    expected, before, lm = recorded("finished", name), files_of(name), gptlet.load(name, "cpu")
    [greedy] = lm.generate(expected["prompt"], max_new_tokens=8, temperature=0)
    [seeded] = lm.generate(expected["prompt"], max_new_tokens=8, temperature=1.0, seed=7)
    assert (greedy.text, greedy.token_ids) == (expected["text"], expected["token_ids"])
    assert seeded.token_ids == expected["seeded_token_ids"]
    logits = lm.model(torch.tensor([expected["logits_ids"]]))[0]
    assert_close(logits, load_file("logits.safetensors")[name], atol=1e-4, rtol=0)

    def command(*words):
        return figures_of(cli(*words, "--model", name, "--json"))

    assert command("sample", expected["prompt"], "--max-new-tokens=8", "--temperature=0")["text"] == expected["text"]
    assert command("score", expected["sentence"])["logprob"] == pytest.approx(expected["logprob"], rel=1e-5)
    assert_has_figures(command("eval"), expected["eval_own"])
    assert_has_figures(command("eval", expected["eval_text"]), expected["eval"])
    assert files_of(name) == before


def test_an_edited_run_of_format_3_gives_its_recorded_figures_and_is_not_rewritten(released):
    released("3")
    expected, before, clone = recorded("finished", "edited"), files_of("edited"), Clone().edit(*RELU_SQUARED)

    def command(*words):
        return json.loads(clone.gptlet(*words, "--model=edited", "--json").out)

    assert command("sample", expected["prompt"], "--max-new-tokens=8", "--temperature=0")["text"] == expected["text"]
    assert_has_figures(command("eval"), expected["eval_own"])
    assert files_of("edited") == before


@pytest.mark.parametrize("name", [*UNFINISHED_3, "cut"])
def test_an_unfinished_run_of_format_3_is_sampled_and_scored_as_it_is(name, released, cli):
    released("3")
    run, before = f"unfinished/{name}", files_of(".")
    assert cli("sample", "a", "--model", run, "--max-new-tokens=2")[0] == 0
    figures, kept = figures_of(cli("eval", "--model", run, "--json")), metadata_of(f"{run}/model.safetensors")
    if settings_of(run)["keep"] == "best":  # the last model was saved between two evaluations
        assert figures["loss"] == pytest.approx(float(kept["val_loss"]), rel=1e-4)
    assert files_of(".") == before


@pytest.mark.parametrize("name", ["text-tokens", "pair-tokens"])
def test_a_prepared_folder_of_format_3_gives_its_recorded_figures(name, released, cli):
    released("3")
    expected, before = recorded("prepared", name), files_of(name)
    assert_has_figures(figures_of(cli("eval", name, "--model", expected["model"], "--json")), expected["eval"])
    assert is_finished(gptlet.train(name, steps=1, n_layer=1, n_embd=8, n_head=2)) and files_of(name) == before


@pytest.mark.parametrize("name", ["run", "chats", "lora"])
def test_a_finished_run_of_format_3_is_extended_on_its_own_batches(name, released):
    released("3")
    before, after = rows(name), rows(gptlet.train(out=name, steps=153))
    assert after[:-3] == before
    expected = recorded("finished", name)["next_losses"]
    assert [row["train_loss"] for row in after[-3:]] == pytest.approx(expected, rel=1e-3)


def resume_and_stop(run, step):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_step(patch, lambda now: now == step - 1 and ctrl_c())
        gptlet.train(out=run)
    assert saved_step(run) == step and settings_of(run)["run"]["format_version"] == 4
    shutil.rmtree(os.environ["GPTLET_CACHE"], ignore_errors=True)  # so that it has to find its validation text again


@pytest.mark.parametrize("name", UNFINISHED_3)
def test_a_run_of_format_3_that_is_stopped_twice_more_still_ends_as_recorded(name, released, capsys):
    released("3")
    for step in (7, 10):
        resume_and_stop(f"unfinished/{name}", step)
    assert_ends_as_recorded(gptlet.train(out=f"unfinished/{name}"), name)
    assert "other tokens" not in capsys.readouterr().err


def test_a_run_whose_text_was_cut_goes_on_with_all_of_it_and_keeps_its_last_model(released, cli, capsys):
    released("3")
    run, data = Path("unfinished/cut"), recorded("unfinished", "cut")["data"]
    before = rows(run)
    resume_and_stop(run, 7)
    assert "keeps its last model" in capsys.readouterr().err
    assert "keeps the last model" in cli("train", "--out", run)[2] and settings_of(run)["keep"] == "last"
    assert rows(run)[: len(before)] == before and metadata_of(run / "model.safetensors")["step"] == "12"

    [tokens] = Path(os.environ["GPTLET_CACHE"]).glob("tokens/*/manifest.json")
    [trained], [held_out] = (json.loads(tokens.read_text())[role] for role in ("train", "val"))
    assert trained["byte_count"] + held_out["byte_count"] == Path("texts/repeats.txt").stat().st_size
    assert trained["token_count"] > data["train_tokens"] and held_out["token_count"] == data["val_tokens"]
