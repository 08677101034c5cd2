"""--init"""

import math
import re
import shutil

import pytest
import torch
from helpers import (
    RUN,
    TEXT,
    assert_same_weights,
    ctrl_c,
    logits_of,
    metadata_of,
    model_of,
    rows,
    settings_of,
    stopped,
    train,
    write,
    write_records,
)
from safetensors.torch import load_file

import gptlet
from gptlet.tokens.reading import built_in_text

NEW = "Hey diddle diddle, the cat and the fiddle.\n" * 200


def test_fine_tuning_improves_on_the_original_and_says_by_how_much(trained, capsys):
    run = gptlet.train(write("new.txt", NEW), init=trained, context=8, steps=30, device="cpu", allow_overlap=True)
    first, best = rows(run)[0], min(rows(run), key=lambda row: row.get("val_loss", math.inf))
    assert first["step"] == 0 and best["val_loss"] < first["val_loss"] - 0.5
    assert re.search(f"{first['val_loss']:.3f}.*{best['val_loss']:.3f}", capsys.readouterr().err)


@pytest.mark.parametrize("val_fraction", [0, 0.05])
def test_a_fine_tune_on_short_windows_keeps_the_originals_context_when_it_resumes(trained, val_fraction):
    stopped(0, init=trained, context=8, val_fraction=val_fraction)
    assert model_of(gptlet.train(out=RUN)).config.context == 32


def test_a_fine_tune_that_only_harms_keeps_a_model_that_it_trained_and_gives_both_figures(trained, capsys):
    run = gptlet.train("book.txt", init=trained, lr=0.3, steps=3, device="cpu")
    original, kept = rows(run)[0]["val_loss"], metadata_of(run / "model.safetensors")
    assert int(kept["step"]) > 0 and float(kept["val_loss"]) > original
    assert not torch.equal(logits_of(run), logits_of(trained))
    assert re.search(f"{original:.3f}.*{float(kept['val_loss']):.3f}", capsys.readouterr().err)


@pytest.mark.parametrize("clash", [{"n_layer": 5}, {"context": 64}, {"tokenizer": "bytes"}, {"vocab_size": 300}])
def test_fine_tuning_cannot_change_shape_or_tokenizer(trained, clash):
    with pytest.raises(gptlet.Error, match=next(iter(clash)).replace("_", ".")):
        gptlet.train("book.txt", init=trained, **clash)


def test_lora_leaves_the_embeddings_unless_told_otherwise(trained):
    def moved(**settings):
        run = gptlet.train("book.txt", init=trained, steps=5, val_fraction=0, **settings)
        name = "transformer.wte.weight"
        return not load_file(run / "model.safetensors")[name].equal(load_file(trained / "model.safetensors")[name])

    assert not moved(lora=2) and moved(lora=2, freeze_embeddings=False) and moved(lr=1e-4)


def test_training_on_from_a_small_run_is_no_worse_than_starting_over(trained):
    write("new.txt", built_in_text()[-60_000:])
    options = {"text": "new.txt", "steps": 100, "context": 32, "batch_size": None}
    losses = [rows(train(**options, **start))[-1]["val_loss"] for start in ({"init": trained}, {"tokenizer": trained})]
    assert losses[0] < losses[1]


def test_the_longer_a_small_model_has_trained_the_lower_are_the_rates_of_a_brief_run(trained):
    for base, times_as_long in (("novice", 1), ("veteran", 2000)):
        shutil.copytree(trained, base)
        write_records(f"{base}/metrics.jsonl", [{"step": 1, "token_count": times_as_long * 12 * 128}])
    fresh, gentle = (settings_of(train(init=base, out=f"from-{base}")) for base in ("novice", "veteran"))
    for name in ("lr", "muon_lr", "position_lr"):
        assert gentle[name] == pytest.approx(fresh[name] / 10, rel=0.05)


def test_a_small_run_goes_on_with_its_own_optimizer():
    for optimizer in ("muon", "adamw"):
        assert settings_of(train(init=train(optimizer=optimizer)))["optimizer"] == optimizer


@pytest.mark.parametrize("val_fraction", [0, 0.05])
def test_matching_frequencies_alone_lowers_the_loss_after_the_original_is_scored(trained, val_fraction):
    write("new.txt", TEXT.upper())
    options = {"text": "new.txt", "init": trained, "lr": 0, "steps": 2, "val_fraction": val_fraction}
    plain, matched = (rows(train(match_frequencies=on, **options)) for on in (False, True))
    assert matched[-1]["train_loss"] < plain[-1]["train_loss"] - 0.5
    assert matched[0].get("val_loss") == plain[0].get("val_loss")


@pytest.mark.parametrize("stop", [KeyboardInterrupt, "Ctrl-C"])
def test_frequencies_are_matched_once_in_a_resumed_run(trained, stop):
    def leave():
        raise stop

    options = {"init": trained, "lora": 2, "match_frequencies": True, "keep": "last"}
    stopped(0, ctrl_c if stop == "Ctrl-C" else leave, **options)
    assert_same_weights(train(**options), train(out="unbroken", **options))
