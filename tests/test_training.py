import math
import random
import shutil
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    EOT,
    ROOT,
    TEXT,
    assert_same_weights,
    before_step,
    corpus_of,
    logits_of,
    random_model,
    rows,
    script,
    skip_without_bfloat16,
    train,
)
from safetensors.torch import load_file
from torch.testing import assert_close

import gptlet
from gptlet import runtime
from gptlet.data.sources import built_in_text
from gptlet.formats.tensors import weights_metadata
from gptlet.formats.weights import parameters_of
from gptlet.parsing import given_settings
from gptlet.run import memory
from gptlet.run.state import read_state
from gptlet.settings import Settings
from gptlet.training import recipe
from gptlet.training.embeddings import embeddings_from_text, sinusoids
from gptlet.training.optimizer import make_optimizer, orthogonalize

RUN_FILES = {
    *("config.json", "model.safetensors", "vocab.json", "merges.txt", "tokenizer_config.json", "tokenizer.json"),
    *("run.toml", "metrics.jsonl", "loss.png", "state.safetensors", "code"),
}


def settings_of(run):
    return tomllib.loads((run / "run.toml").read_text())


def test_one_text_file_and_nothing_else_gives_a_trained_model(device):
    run = gptlet.train("book.txt", steps=60, device=device)
    assert run == Path("runs/book") and {file.name for file in run.glob("[!.]*")} == RUN_FILES
    assert len({file.stat().st_mode for file in run.glob("[!.]*.*")}) == 1
    assert rows(run)[-1]["val_loss"] < 0.8 * rows(run)[0]["train_loss"]
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert len(gptlet.load(device=device).generate("The", max_new_tokens=5, seed=0)[0].token_ids) == 5


def test_300_bytes_train_with_a_shorter_context_and_less_is_refused():
    Path("short.txt").write_text(TEXT[:300])
    assert settings_of(gptlet.train("short.txt", steps=3))["context"] < 32
    Path("short.txt").write_text("Too short.")
    with pytest.raises(gptlet.Error, match="Training needs 32 tokens"):
        gptlet.train("short.txt")
    assert not Path("runs/short-2").exists()


@pytest.mark.parametrize("start", ["muon", "adamw", "fine-tune"])
def test_mixed_precision_learns_as_float32_does(device, start, trained):
    """The long form is `python -m benchmarks precision`."""
    Path("new.txt").write_text(built_in_text()[40_000:60_000], encoding="utf-8")
    settings = {"init": trained} if start == "fine-tune" else {"optimizer": start, "lr": 0.01, "muon_lr": 0.01}
    precisions = ["float32", "float16"]
    if device == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False):
        precisions.append("bfloat16")
    runs = [train("new.txt", out=each, steps=20, precision=each, device=device, **settings) for each in precisions]
    exact, *low = (rows(run)[-1]["val_bits_per_byte"] for run in runs)
    assert low == pytest.approx([exact] * len(low), abs=0.02) and exact not in low
    assert rows(runs[0])[-1]["val_loss"] < rows(runs[0])[0].get("val_loss", rows(runs[0])[1]["train_loss"]) - 0.02
    assert [bool(read_state(run).loss_scale) for run in runs] == [each == "float16" for each in precisions]


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_an_overflow_in_float16_skips_the_step_for_all_weights(device, optimizer, monkeypatch):
    train_step, unchanged = script().train_step, []

    def overflowing(model, *rest):
        before = [weight.clone() for weight in model.parameters()]
        factor = math.inf if len(unchanged) == 5 else 1
        with model.h[0].mlp.c_fc.weight.register_hook(lambda grad: factor * grad):  # one of Muon's
            figures = train_step(model, *rest)
        unchanged.append(all(map(torch.equal, before, model.parameters())))
        return figures

    monkeypatch.setattr(script(), "train_step", overflowing)
    run = train(precision="float16", device=device, optimizer=optimizer)
    assert unchanged[4:7] == [False, True, False] and rows(run)[5]["grad_norm"] is None
    assert read_state(run).finished and read_state(run).loss_scale["scale"] <= 2**15


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_micro_batches_do_not_change_the_update(optimizer):
    whole, *split = (logits_of(train(out=str(n), micro_batch_size=n, optimizer=optimizer)) for n in (8, 4, 3))
    for logits in split:
        assert_close(logits, whole, atol=1e-3, rtol=0)


def test_muon_is_torchs_muon_with_q_k_and_v_apart(device):
    skip_without_bfloat16(device)  # which torch's Muon uses
    model = random_model(device)
    settings = Settings(
        optimizer="muon", lr=0.0, muon_lr=0.02, muon_momentum=0.9, weight_decay=0.5, beta1=0.9, beta2=0.9
    )
    adamw, ours = make_optimizer(model, settings, torch.float32).optimizers
    matrices = {name: w for name, w in model.named_parameters() if name.startswith("h.") and w.ndim == 2}
    assert sum(len(group["params"]) for each in (adamw, ours) for group in each.param_groups) == 28

    def parts(tensors):
        return [
            part for name, t in zip(matrices, tensors, strict=True) for part in t.chunk(3 if "c_attn" in name else 1)
        ]

    start = [part.detach().clone() for part in parts(matrices.values())]
    copies = [part.clone().requires_grad_() for part in start]
    theirs = torch.optim.Muon(copies, lr=0.02, momentum=0.9, weight_decay=0.5)
    for _ in range(3):
        for weight in matrices.values():
            weight.grad = torch.randn_like(weight)
        for copy, grad in zip(copies, parts(w.grad for w in matrices.values()), strict=True):
            copy.grad = grad.clone()
        ours.step(), theirs.step()
    for before, mine, copy in zip(start, parts(matrices.values()), copies, strict=True):
        assert (mine - copy).norm() < 0.05 * (copy - before).norm()  # theirs rounds to bfloat16


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_every_weight_has_one_optimizer_even_one_that_a_reader_adds(optimizer):
    model = random_model()
    model.extra, model.h[0].gate = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    rates = dict.fromkeys(("lr", "muon_lr", "muon_momentum", "weight_decay", "beta1", "beta2"), 0.5)
    groups = make_optimizer(model, Settings(optimizer=optimizer, **rates), torch.float32).param_groups
    trained = [id(weight) for group in groups for weight in group["params"]]
    assert sorted(trained) == sorted(map(id, model.parameters()))


def test_newton_schulz_brings_singular_values_near_one():
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalize(torch.randn(3, 96, 24) * torch.logspace(0, -1, 24)))
    assert values.min() > 0.6 and values.max() < 1.25
    assert orthogonalize(torch.zeros(1, 4, 4)).eq(0).all()


@pytest.mark.parametrize("warmup", [0.1, 4])
def test_the_rate_warms_up_holds_and_falls_in_a_line(warmup):
    rates = [row["lr"] for row in rows(train(steps=40, warmup=warmup, lr=0.01))]
    assert rates == pytest.approx([0.01 * min(1, (step + 1) / 4, (1 - step / 40) / 0.7) for step in range(40)])


def test_clipping_bounds_the_gradient_that_the_optimizer_sees():
    run = train(steps=1, optimizer="adamw", beta1=0, grad_clip=0.01)
    means = [t.flatten() for key, t in load_file(run / "state.safetensors").items() if key.endswith("exp_avg")]
    assert torch.cat(means).norm().item() == pytest.approx(0.01, rel=1e-3) and rows(run)[0]["grad_norm"] > 0.1


def test_the_last_step_is_evaluated_and_saved():
    run = train(steps=11, eval_every=4, save_every=5)
    assert [row["step"] for row in rows(run)] == list(range(1, 12))
    assert [row["step"] for row in rows(run) if "val_loss" in row] == [4, 8, 11]
    assert (read_state(run).step, read_state(run).finished) == (11, True)


def test_the_best_model_stays_when_the_held_out_loss_rises(capsys):
    Path("few.txt").write_text(TEXT[:1500])
    run = train("few.txt", val="book.txt", steps=150, eval_every=10, dropout=0, weight_decay=0, eval_tokens=999)
    best = min((row for row in rows(run) if "val_loss" in row), key=lambda row: row["val_loss"])
    assert best["step"] < 150 and f"from step {best['step']}:" in capsys.readouterr().err
    assert float(weights_metadata(run)["val_loss"]) == best["val_loss"]
    before = (run / "model.safetensors").read_bytes()
    train("few.txt", steps=160)
    assert (run / "model.safetensors").read_bytes() == before and read_state(run).step == 160


def test_with_nothing_held_out_the_last_model_is_kept():
    run = train(val_fraction=0)
    latest = load_file(run / "state.safetensors")["model/wte.weight"]
    assert torch.equal(load_file(run / "model.safetensors")["transformer.wte.weight"], latest)
    assert not any("val_loss" in row for row in rows(run))


def test_held_out_figures_count_every_token_once_without_dropout_and_no_bytes_for_end_of_text(device):
    held_out = f"The naïve 中文 statement.{EOT}{TEXT[-500:]}"
    Path("val.txt").write_text(held_out, encoding="utf-8")
    run = train(val="val.txt", dropout=0.5, device=device, precision="float32")
    lm, nats = gptlet.load(run, "cpu"), []
    ids = torch.tensor(lm.tokenizer.encode(EOT + held_out))
    for inputs, targets in zip(ids[:-1].split(16), ids[1:].split(16), strict=True):
        losses = F.cross_entropy(lm.model(inputs[None])[0], targets, reduction="none")
        nats += losses[targets != lm.tokenizer.eot].tolist()
    byte_count = len(held_out.replace(EOT, "").encode())
    assert rows(run)[-1]["val_loss"] == pytest.approx(sum(nats) / len(nats), rel=1e-3)
    assert rows(run)[-1]["val_bits_per_byte"] == pytest.approx(sum(nats) / math.log(2) / byte_count, rel=1e-3)


def test_training_has_its_dropout_again_after_evaluating_and_sampling():
    often, never, none = (
        [row["train_loss"] for row in rows(train(out=name, dropout=dropout, eval_every=every))]
        for name, dropout, every in (("a", 0.3, 1), ("b", 0.3, 99), ("c", 0, 99))
    )
    assert often == never != none
    lm = gptlet.LanguageModel(random_model(dropout=0.5).train(), gptlet.load(train(tokenizer="bytes")).tokenizer)
    assert lm.generate("a", seed=0) == lm.generate("a", seed=0) and lm.model.training


@pytest.mark.parametrize("settings", [{}, {"val_fraction": 0}, {"precision": "float16"}, {"save_every": 1}])
def test_a_diverged_run_stops_and_keeps_the_last_good_model(settings):
    with pytest.raises(gptlet.Error, match="loss diverged at step"):
        train(lr=1000, steps=50, **settings)
    assert logits_of("runs/book").abs().max() < 100
    assert train(steps=50, **settings) == Path("runs/book-2")


def test_the_same_text_with_another_rate_is_a_new_run_beside_the_first():
    names = [train(**settings).name for settings in ({}, {"lr": 3e-4}, {}, {"lr": 3e-4}, {"seed": 1})]
    assert names == ["book", "book-2", "book", "book-2", "book-3"]


def test_a_budget_in_minutes_is_kept_by_the_clock_evaluation_included(monkeypatch):
    now, train_step, evaluate = [0.0], script().train_step, script().evaluate

    def taking(seconds, work):
        return lambda *arguments: (now.append(now[-1] + seconds), work(*arguments))[1]

    monkeypatch.setattr("gptlet.run.clock.Clock.now", lambda self: now[-1])
    monkeypatch.setattr(script(), "train_step", taking(1, train_step))
    monkeypatch.setattr(script(), "evaluate", taking(5, evaluate))
    log = rows(train(minutes=1, eval_every=20, initial_weights="classic"))
    assert log[-1]["seconds"] == now[-1] == pytest.approx(60, abs=1)
    assert log[-1]["lr"] < 0.1 * max(row["lr"] for row in log)


def test_a_budget_that_is_spent_before_the_first_step_takes_one_step(monkeypatch):
    monkeypatch.setattr("gptlet.run.clock.Clock.now", lambda self: 100)
    assert len(rows(train(minutes=1))) == 1


def test_a_text_that_is_used_up_ends_the_run_early(capsys):
    Path("few.txt").write_text(TEXT[:600])
    run = train("few.txt", minutes=60)
    assert "the text is used up" in capsys.readouterr().err and read_state(run).finished


def test_sizing_grows_with_the_budget_and_with_steps_depends_on_the_text_alone():
    def sized(text_tokens, flops, **given):
        corpus = SimpleNamespace(train=range(text_tokens), val=range(9), tokenizer=SimpleNamespace(vocab_size=2048))
        return recipe.resolve(Settings(**given), corpus, None, lambda shaped: flops)

    widths = [sized(10**10, 10.0**power, minutes=2).n_embd for power in range(8, 18)]
    assert widths == sorted(widths) and widths[0] <= 64 and widths[-1] == 768
    assert sized(10**5, 1e15, minutes=60).n_embd <= 192 and sized(10**5, 1e15, minutes=60).dropout > 0
    assert sized(10**6, 1e9, steps=9000) == sized(10**6, 1e15, steps=9000)
    few, many = sized(10**5, 1e9, steps=50), sized(10**5, 1e9, steps=5000)
    assert few.n_embd == many.n_embd and few.dropout == 0 < many.dropout and few.weight_decay < many.weight_decay
    for n_head, n_embd in ((5, None), (None, 70), (None, 7)):
        settings = sized(10**6, 1e11, minutes=1, n_head=n_head, n_embd=n_embd)
        assert settings.n_embd % settings.n_head == 0


@pytest.mark.parametrize(("epochs", "dropout"), [(4, 0), (10, 0), (15, 0.05), (30, 0.1), (40, 0.13)])
def test_dropout_grows_with_the_epochs(epochs, dropout):
    settings = Settings(n_embd=128, context=64, batch_size=16)
    assert recipe._recipe(settings, epochs * 50_000, 50_000).dropout == dropout


def test_the_micro_batch_is_sized_from_free_memory_and_a_model_too_large_is_refused(monkeypatch, capsys):
    with pytest.raises(gptlet.Error, match="needs about .* TB, and cpu has"):
        train(n_layer=500, n_embd=50_000)
    train(n_layer=500, n_embd=50_000, dry_run=True)
    assert "would be refused here" in capsys.readouterr().err and not Path("runs").exists()
    monkeypatch.setattr(memory, "free_memory", lambda device: 20_000_000)
    assert 1 < settings_of(train(batch_size=256, steps=2))["micro_batch_size"] < 256


def test_a_later_shortage_of_memory_exits_resumably(monkeypatch):
    with monkeypatch.context() as patch:
        before_step(patch, lambda step: torch.empty(2**60 if step == 7 else 0, dtype=torch.uint8))
        with pytest.raises(gptlet.Error, match="out of memory after step 7.*--micro-batch-size 4"):
            train()
    assert read_state(Path("runs/book")).step == 7
    assert_same_weights(train(), train(out="unbroken"))


def test_devices_that_are_absent_are_refused_and_an_unused_card_is_noted(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    for name, message in {"cuda": "no CUDA GPU. Use --device cpu", "mps": "needs a Mac", "gpu": "must be auto"}.items():
        with pytest.raises(gptlet.Error, match=message):
            train(device=name)
    assert not Path("runs").exists() and runtime.choose_device("auto").type == "cpu"
    monkeypatch.setattr(shutil, "which", lambda name: "/usr/bin/nvidia-smi")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert runtime.choose_device("auto").type == "cpu" and "without CUDA" in capsys.readouterr().err


def test_a_second_gpu_and_gpus_without_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    second = runtime.choose_device("cuda:1")
    assert second == torch.device("cuda", 1)
    waited_for = []
    monkeypatch.setattr(torch.accelerator, "synchronize", waited_for.append)
    runtime.Runtime(second).synchronize()
    assert waited_for == [second]  # or the speed that sizes the model would be timed on an idle card
    with pytest.raises(gptlet.Error, match="cuda:0 to cuda:1"):
        runtime.choose_device("cuda:2")
    for major, dtype in {8: torch.bfloat16, 7: torch.float16, 6: torch.float32}.items():
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device, major=major: (major, 0))
        monkeypatch.setattr(runtime, "native_bfloat16", lambda device, major=major: major >= 8)
        assert runtime.choose_dtype("auto", second) == dtype


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second CUDA GPU, and only one is simulated")
def test_training_on_the_second_gpu():
    assert settings_of(train(device="cuda:1", dropout=0.1))["run"]["device"].startswith("cuda:1")


@pytest.mark.parametrize("preset", sorted(path.stem for path in (ROOT / "configs").glob("*.toml")))
def test_presets_are_valid_and_sized_as_named(preset):
    settings = Settings(**given_settings({"config": preset}))
    if preset.startswith("gpt2-"):
        assert f"-{round(parameters_of(settings.model_config(50257)) / 1e6)}m" in preset
    assert settings.steps or settings.minutes


def test_flags_beat_the_file_and_a_budget_displaces_either_kind():
    Path("my.toml").write_text("minutes = 5\nn-layer = 3\nlr = 1\nval = 'v.txt'")
    given = given_settings({"config": "my.toml", "steps": 7, "lr": 0.5})
    assert given == {"config": "my.toml", "steps": 7, "n_layer": 3, "lr": 0.5, "val": ("v.txt",)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_config_however_saved(encoding, newline):
    Path("my.toml").write_bytes(f"# für{newline}field = 'café'{newline}".encode(encoding))
    assert given_settings({"config": "my.toml"})["field"] == ("café",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("n_layers = 2", "no setting 'n_layers'. Did you mean n_layer"),
        ("block_size = 64", "For block_size use --context"),
        ("lr = 'fast'", "my.toml: lr must be a number"),
        ("n_layer = true", "whole number"),
        ("lr = nan", "must be a number"),
        ("optimizer = 'sgd'", "one of muon, adamw"),
        ("lr = ", "not valid TOML"),
        ("steps = 1\nminutes = 1", "not both"),
    ],
)
def test_a_bad_config_is_named(content, message):
    Path("my.toml").write_text(content)
    with pytest.raises(gptlet.Error, match=message):
        gptlet.train(config="my.toml")


@pytest.mark.parametrize(("text", "noted"), [("my.toml", True), ("config/train_gpt2.py", True), ("main.py", False)])
def test_settings_that_are_given_as_a_text_are_noted(text, noted, capsys):
    given_settings({"text": text})
    assert ("--config" in capsys.readouterr().err) == noted


def test_a_plan_warns_of_steps_that_repeat_the_text_too_often(capsys):
    for steps, warned in ((10, False), (10_000, True)):
        train(steps=steps, dry_run=True)
        assert ("by heart" in capsys.readouterr().out) == warned


def test_run_toml_as_a_config_repeats_the_run():
    first = train(dropout=0.1)
    assert_same_weights(first, gptlet.train(config=first / "run.toml", out="again"))


def test_training_leaves_the_callers_random_state_alone():
    before = torch.get_rng_state()
    train(dropout=0.1)
    assert torch.equal(before, torch.get_rng_state())


def test_fine_tuning_starts_from_the_model_and_keeps_its_context(trained, capsys):
    Path("new.txt").write_text("Hey diddle diddle, the cat and the fiddle.\n" * 200)
    run = gptlet.train("new.txt", init=trained, context=8, steps=30, device="cpu")
    first, last = rows(run)[0], min(rows(run), key=lambda row: row.get("val_loss", math.inf))
    assert first["step"] == 0 and last["val_loss"] < first["val_loss"] - 0.5
    assert f"was {first['val_loss']:.3f} before fine-tuning, and is {last['val_loss']:.3f}" in capsys.readouterr().err
    assert gptlet.load(run).model.config.context == 32
    assert gptlet.train("new.txt", init=trained, steps=35) == run


def test_fine_tuning_that_only_harms_keeps_the_original(trained, capsys):
    run = gptlet.train("book.txt", init=trained, lr=0.3, steps=3, device="cpu")
    assert torch.equal(logits_of(run), logits_of(trained)) and "Nothing improved" in capsys.readouterr().err


@pytest.mark.parametrize("clash", [{"n_layer": 5}, {"context": 64}, {"tokenizer": "bytes"}, {"vocab_size": 300}])
def test_fine_tuning_cannot_change_shape_or_tokenizer(trained, clash):
    with pytest.raises(gptlet.Error, match=next(iter(clash)).replace("_", ".")):
        gptlet.train("book.txt", init=trained, **clash)


def test_tokens_that_keep_the_same_company_start_close_together():
    rng = random.Random(0)
    Path("pairs.txt").write_text("".join(rng.choice(["<a>", "<b>", "[x]", "[y]"]) for _ in range(3000)))
    corpus = corpus_of("pairs.txt")
    a, b, x = embeddings_from_text(corpus.train, 257, 16)[corpus.tokenizer.encode("abx")]
    assert a @ b > 0.9 and a @ x < 0.5 and a.norm() == pytest.approx(1, abs=1e-5)


def test_positions_start_so_that_one_linear_map_gives_the_position_before():
    rows = sinusoids(200, 32).double()
    assert_close(rows.norm(dim=1), torch.ones(200, dtype=torch.float64), atol=1e-6, rtol=0)
    step_back = torch.linalg.lstsq(rows[1:], rows[:-1]).solution
    assert_close(rows[1:] @ step_back, rows[:-1], atol=1e-4, rtol=0)


def test_the_embeddings_decay_faster_on_a_text_that_repeats_unless_a_decay_is_given():
    cases = ({"out": "a"}, {"out": "b", "weight_decay": 0})
    chosen, given = (settings_of(train(steps=30, max_tokens=900, **each)) for each in cases)
    assert chosen["embedding_decay"] > chosen["weight_decay"] and "embedding_decay" not in given
    options = {"steps": 1, "lr": 0.01, "warmup": 0, "val_fraction": 0}
    none, some, more = (load_file(train(embedding_decay=n, **options) / "model.safetensors") for n in (0, 10, 20))
    wte = "transformer.wte.weight"
    assert [name for name in none if not none[name].equal(some[name])] == [wte]
    assert_close(none[wte] - some[wte], some[wte] - more[wte])


def test_positions_learn_at_their_own_rate():
    options = {"steps": 1, "lr": 0.01, "warmup": 0, "weight_decay": 0, "val_fraction": 0}
    runs = [train(out=str(rate), position_lr=rate, **options) for rate in (0, None, 0.01)]
    still, *moved = (load_file(run / "model.safetensors")["transformer.wpe.weight"] for run in runs)
    # Adam's first step moves every weight by its rate.
    assert [(each - still).abs().median().item() for each in moved] == pytest.approx([0.002, 0.01], rel=0.01)


def test_a_wide_model_does_not_start_so_badly_that_it_seems_to_diverge():
    run = train(n_layer=1, n_embd=1024, tokenizer="bytes", optimizer="adamw", steps=1, eval_tokens=16)
    assert rows(run)[0]["train_loss"] < 17
