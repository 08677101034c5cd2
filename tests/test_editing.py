"""An edit does what it says, and a folder never lies. Each test edits a copy of the repository."""

import os
import re
from pathlib import Path

import pytest
import torch
from clones import Clone
from helpers import (
    ROOT,
    RUN,
    TEXT,
    assert_same_weights,
    config_of,
    files_of,
    flags,
    hub_model,
    is_finished,
    logits_of,
    model_of,
    rows,
    script,
    train,
    write,
)
from model_edits import (
    DECODING_AGREES,
    GELU,
    HEAD,
    ON_LOGITS,
    RELU_SQUARED,
    VAL,
    WINDOW,
    fit,
    losses_by_hand,
    with_experiment,
)
from safetensors.torch import load_file
from torch.testing import assert_close

import gptlet
from gptlet import edits

LOSS = "F.cross_entropy(logits, targets.flatten())"
OPTIMIZER = "make_optimizer(model, settings, runtime.dtype)"
# With STOP_AT in the environment, this line presses Ctrl-C in that step.
STOPPING = (
    *("train.py", "import sys\n", "import os, signal, sys\n", "        batch = get_batch("),
    "        if str(run.step) == os.environ.get('STOP_AT'): signal.raise_signal(signal.SIGINT)\n"
    "        batch = get_batch(",
)


@pytest.fixture
def clone():
    return Clone()


def stop(clone, monkeypatch, **settings):
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "5")
        fit(clone, status=130, **settings)


SWIGLU = (
    *("gpt.py", "self.c_fc = nn.Linear(config.n_embd, 4 *", "self.c_fc = nn.Linear(config.n_embd, 8 *"),
    *(GELU, "F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]"),
)
ONE_KV_HEAD = (
    "model/attention.py",
    "        if cache is not None:",
    "        k, v = k[:, :1], v[:, :1]\n        if cache is not None:",
)
HOME_MADE = """
class HomeMade(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        group["count"] = group.get("count", 0) + 1
        for weight in group["params"]:
            state = self.state[weight]
            state["step"] = state.get("step", 0) + 1
            state["mean"] = (0.9 * state.get("mean", 0) + weight.grad).bfloat16()
            state["signs"] = [weight.grad.sign().to(torch.int8), *state.get("signs", [])][:2]
            weight -= group["lr"] * (state["mean"] / state["step"] + sum(state["signs"]) / (9 + group["count"]))


def train_step("""
ATTEND = "        if q.shape[2] == k.shape[2]:  # no earlier"
# The line that attend's docstring gives.
EQUATIONS = ("model/attention.py", ATTEND, "        return self.attention_weights(q, k, positions) @ v\n" + ATTEND)
UNTIED = (
    *("gpt.py", HEAD, "self.lm_head(x)", "        self.ln_f ="),
    "        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)\n        self.ln_f =",
)
A_QUARTER_LOCAL = (
    "((j > i) | (j <= i - 4) & (torch.arange(q.shape[1], device=q.device) < self.config.n_head // 4)[:, None, None],"
)
PRINTING = ("model/attention.py", ATTEND, "        print(tuple(q.shape))\n" + ATTEND)


@ON_LOGITS
def test_an_edit_acts_in_training_evaluation_and_sampling(clone, edit, by_hand):
    fit(clone.edit(*edit), val=write("val.txt", VAL))
    expected = losses_by_hand(RUN, by_hand)
    assert rows(RUN)[-1]["val_loss"] == pytest.approx(expected, rel=1e-4)
    assert rows(RUN)[-1]["train_loss"] == pytest.approx(expected, abs=0.7)
    clone.python(DECODING_AGREES)


@pytest.mark.parametrize(
    "loss", [f"{LOSS} + 9 * logits.logsumexp(-1).square().mean()", LOSS[:-1] + ", label_smoothing=0.2)"]
)
def test_an_edited_loss_leaves_validation_figures_true(clone, loss):
    write("val.txt", VAL)
    fit(clone.edit("gpt.py", LOSS, loss), val="val.txt")
    assert abs(rows(RUN)[-1]["train_loss"] - rows(train(out="plain", val="val.txt"))[-1]["train_loss"]) > 0.05
    assert rows(RUN)[-1]["val_loss"] == pytest.approx(losses_by_hand(RUN, lambda logits: logits), rel=1e-4)
    assert config_of(RUN)["model_type"] == "gpt2" and model_of(RUN)


def test_the_equations_become_the_live_path_with_the_line_that_attend_gives(clone):
    assert EQUATIONS[2].splitlines()[0].strip() in (ROOT / "model/attention.py").read_text("utf-8")
    fit(clone.edit(*EQUATIONS))
    assert config_of(RUN)["model_type"] == "gpt2"
    assert_close(logits_of(RUN), logits_of(train(out="fused")), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "edits",
    [
        pytest.param([RELU_SQUARED], id="relu squared"),
        pytest.param([SWIGLU], id="swiglu"),
        pytest.param([UNTIED], id="untied head"),
        pytest.param([ONE_KV_HEAD], id="multi-query"),
        pytest.param([("gpt.py", "nn.LayerNorm", "nn.RMSNorm")], id="rmsnorm"),
        pytest.param(
            [EQUATIONS, ("model/attention.py", "(j > i,", A_QUARTER_LOCAL)], id="a quarter of the heads local"
        ),
    ],
)
def test_another_architecture_runs_with_its_own_code_alone(clone, edits):
    for edit in edits:
        clone.edit(*edit)
    err = fit(clone, tokenizer="bytes", n_head=4).err
    parameters = sum(weight.numel() for weight in load_file(RUN / "model.safetensors").values())
    assert f"{parameters / 1000:.3g}k parameters" in err and "not GPT-2" in err
    assert "KV cache" not in clone.python(DECODING_AGREES).err
    with pytest.raises(gptlet.Error, match="edited"):
        model_of(RUN)
    transformers = pytest.importorskip("transformers")
    for loader in (transformers.AutoModelForCausalLM, transformers.GPT2LMHeadModel):
        with pytest.raises((ValueError, KeyError), match="gptlet-edited"):
            loader.from_pretrained(RUN)


def test_an_edit_that_acts_only_at_the_end_of_the_context_is_not_gpt2(clone):
    fit(clone.edit(*EQUATIONS).edit("model/attention.py", "(j > i,", "((j > i) | (j < i - 200),"), context=256, steps=2)
    assert config_of(RUN)["model_type"] == "gptlet-edited"


@pytest.mark.parametrize(
    "edit",
    [RELU_SQUARED, SWIGLU, ("gpt.py", GELU, f"F.relu(x).square() if self.config.n_embd == 32 else {GELU}")],
    ids=["arithmetic", "weights", "at one size"],
)
def test_edited_code_refuses_a_plain_model(clone, edit, trained):
    assert "model/" in clone.edit(*edit).run("sample.py", "a", "--model", trained, status=2).err


def test_edited_code_fine_tunes_a_plain_model_from_the_weights_that_fit(clone, trained):
    clone.edit(*SWIGLU).edit(*UNTIED)
    err = clone.run("train.py", "book.txt", "--init", trained, "--steps=20", "--lr=0.01", "--device=cpu").err
    assert "model/" in err and rows(RUN)[-1]["val_loss"] < rows(RUN)[0]["val_loss"]


def test_the_users_batch_is_the_first_thing_that_the_model_sees(clone, monkeypatch):
    clone.edit(*STOPPING)
    stop(clone, monkeypatch)
    clone.edit(*PRINTING)
    for out in ("new", RUN):
        assert fit(clone, out=out).out.splitlines()[0] == "(8, 2, 16, 16)"


def test_an_option_is_judged_at_the_models_own_size(clone):
    clone.edit(
        "config.py", "    exact_gelu:", "    # Heads for keys and values.\n    kv_heads: int = 0\n    exact_gelu:"
    )
    shared = "k, v = (t[:, : n].repeat_interleave(len(t[0]) // n, 1) for t in (k, v))"
    clone.edit(
        "model/attention.py",
        "        if cache is",
        f"        if n := self.config.kv_heads: {shared}\n        if cache is",
    )
    for heads in (2, 4):
        fit(clone, n_head=4, kv_heads=heads, out=heads)
    assert [config_of(run)["model_type"] for run in "24"] == ["gptlet-edited", "gpt2"]
    assert model_of("4")
    with pytest.raises(gptlet.Error, match="edited"):
        model_of("2")


def test_a_refactoring_that_changes_no_result_triggers_nothing(clone, trained, cli):
    by_formula = "0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))"
    clone.edit("gpt.py", GELU, by_formula, HEAD, "x @ self.wte.weight.T")
    arguments = ("The", "--model", trained, "--temperature=0", "--precision=float32")
    sampled = clone.run("sample.py", *arguments)
    assert sampled.err == "" and sampled.out == cli("sample", *arguments)[1]
    assert not re.search("edited|GPT-2", fit(clone).err) and config_of(RUN)["model_type"] == "gpt2"


def test_the_exact_gelu_is_still_gpt2_by_edit_or_by_flag(clone):
    fit(clone.edit("gpt.py", GELU, "F.gelu(x)"))
    assert (config_of(RUN)["model_type"], config_of(RUN)["activation_function"]) == ("gpt2", "gelu")
    assert model_of(RUN).config.exact_gelu
    assert_same_weights(RUN, train(out="flag", exact_gelu=True))


def test_a_model_that_mixes_tokens_behind_the_caches_back_samples_without_it(clone):
    shift = "x = x + F.pad(x, (0, 0, 1, 0))[:, :-1]\n        x = self.drop(x)"
    fit(clone.edit("gpt.py", "x = self.drop(x)", shift), tokenizer="bytes")
    assert "KV cache" in clone.python(DECODING_AGREES).err


def test_a_model_that_train_py_changes_does_not_claim_to_be_gpt2(clone):
    hook = "    model.ln_f.register_forward_hook(lambda module, x, out: 2 * out)\n    optimizer = make"
    fit(clone.edit("train.py", "    optimizer = make", hook))
    assert config_of(RUN)["model_type"] != "gpt2"
    clone.run("sample.py", "a", status=2)


def test_a_field_of_any_plain_type_is_a_stored_flag(clone):
    fields = (
        "    cap: float | None = None  # 50% of it\n    kind: Literal['a', 'B'] = 'a'\n"
        "    skip: tuple[int, ...] = ()\n    on: bool = True\n    exact_gelu:"
    )
    clone.edit(
        "config.py", "    exact_gelu:", fields, "import dataclass\n", "import dataclass\nfrom typing import Literal\n"
    )
    assert re.search(r"--cap \S+\s+50% of it", clone.run("train.py", "--help").out)
    assert "--kind" in fit(clone, "--kind=c", status=2).err
    fit(clone, "--cap=3", "--kind=b", "--skip=1", "--skip=2", "--no-on")
    assert [config_of(RUN)[name] for name in ("cap", "kind", "skip", "on")] == [3, "B", [1, 2], False]
    code = "import helpers; c = helpers.model_of('runs/book').config; print((c.cap, c.kind, c.skip, c.on))"
    assert clone.python(code).out == "(3.0, 'B', (1, 2), False)\n"

    fit(clone)  # with no flags it is the baseline, and not the run before
    assert config_of("runs/book-2")["on"] is True
    with pytest.raises(gptlet.Error, match="--cap"):
        train(out=RUN)


@pytest.mark.parametrize(
    "edits",
    [
        pytest.param((OPTIMIZER, "torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)"), id="SGD"),
        pytest.param((OPTIMIZER, "torch.optim.RAdam(model.parameters(), 0.05)"), id="RAdam"),
        pytest.param((OPTIMIZER, "HomeMade(model.parameters(), {'lr': 0.05})", "def train_step(", HOME_MADE), id="own"),
        pytest.param(
            ("    optimizer = make", "    model.h[0].requires_grad_(False)\n    optimizer = make"), id="frozen"
        ),
    ],
)
def test_any_optimizer_resumes_exactly(clone, edits, monkeypatch):
    clone.edit(*STOPPING).edit("train.py", *edits)
    stop(clone, monkeypatch)
    assert "at step 6" in fit(clone).err
    fit(clone, out="unbroken")
    assert_same_weights(RUN, "unbroken")
    assert rows(RUN)[-1]["train_loss"] < rows(RUN)[0]["train_loss"] - 0.2


def test_state_that_another_optimizer_saved_is_refused(clone, monkeypatch):
    stop(clone.edit(*STOPPING), monkeypatch, optimizer="adamw")
    before = files_of(RUN)
    clone.edit("train.py", OPTIMIZER, "torch.optim.RAdam(model.parameters(), 0.007)")
    assert "AdamW" in fit(clone, out=RUN, status=2).err and files_of(RUN) == before


def test_with_out_edited_code_resumes_a_run_that_keeps_both_copies(clone, monkeypatch):
    stop(clone.edit(*STOPPING), monkeypatch, eval_every=2)
    before = (clone.root / "train.py").read_text("utf-8")
    err = fit(clone.edit("train.py", '{"train_loss"', '{"mark": 1, "train_loss"'), out=RUN).err
    assert "train.py" in err and "dropped" not in err
    assert (RUN / "code-until-step-6" / "train.py").read_text("utf-8") == before
    assert '"mark"' in (RUN / "code" / "train.py").read_text("utf-8")
    fit(clone)  # which must not take a run that other code began
    assert is_finished("runs/book-2")


def test_a_run_that_resumes_with_another_model_keeps_no_weights_of_the_old_one(clone, monkeypatch):
    stop(clone.edit(*STOPPING), monkeypatch, eval_every=2)
    assert "dropped" in fit(clone.edit(*RELU_SQUARED), out=RUN).err
    assert config_of(RUN)["model_type"] != "gpt2"
    clone.run("sample.py", "a", "--max-new-tokens=2")


def test_comments_and_formatting_are_no_edit(clone):
    train()
    clone.edit("optimizer.py", "Nesterov momentum, with", "Momentum, with", "a, b, c = 3.4445,", "a,b,c=3.44450,")
    assert "finished" in fit(clone).err and not Path("runs/book-2").exists()


@pytest.mark.parametrize(
    ("edit", "makes_tokens"),
    [
        (("optimizer.py", "range(5)", "range(3)"), False),
        (("order.py", 'hashed("order"', 'hashed("another order"'), False),
        (("tokenizer.py", "= text.split(END_OF_TEXT)", "= text.lower().split(END_OF_TEXT)"), True),
        (("tokenizing.py", "parts += block.lines", "parts += reversed(block.lines)"), True),
    ],
    ids=["optimizer", "order", "tokenizer", "tokenizing"],
)
def test_an_edit_acts_and_starts_a_new_run_and_tokenizes_only_if_it_must(clone, edit, makes_tokens):
    cache = Path(os.environ["GPTLET_CACHE"], "tokens")
    before, tokens = files_of(train()), files_of(cache)
    fit(clone.edit(*edit), out="new")
    assert rows("new")[-1]["train_loss"] != rows(RUN)[-1]["train_loss"]
    fit(clone)
    assert_same_weights("runs/book-2", "new")
    assert tokens and (files_of(cache) != tokens) == makes_tokens
    assert files_of(RUN) == before and train() == RUN


def test_minutes_work_with_a_model_that_returns_more_than_its_loss(clone):
    clone.edit("gpt.py", "else self.loss(logits, targets)", "else (self.loss(logits, targets), x.square().mean())")
    clone.edit("train.py", "loss = model(", "loss, aux = model(", "= loss * micro", "= (loss + 0.01 * aux) * micro")
    clone.run("train.py", "book.txt", *flags(minutes=0.01))
    assert is_finished(RUN)


def test_with_out_a_finished_run_refuses_an_edit(clone):
    train()
    assert "model/gpt.py" in fit(clone.edit(*RELU_SQUARED), out=RUN, status=2).err


def test_the_code_of_another_version_is_not_compared(clone):
    train()
    clone.edit("gptlet/__init__.py", gptlet.__version__, "99.0").edit("optimizer.py", "range(5)", "range(4)")
    assert "finished" in fit(clone, out=RUN).err


def test_an_edit_that_crashes_leaves_no_run_behind(clone):
    assert "NameError" in fit(clone.edit("train.py", "optimizer.zero_grad()", "optimiser.zero_grad()"), status=1).err
    fit(clone.edit("train.py", "optimiser.", "optimizer.").edit(*SWIGLU))
    assert list(Path("runs").glob("[!.]*")) == [RUN] and is_finished(RUN)


def test_a_loop_that_never_evaluates_still_ends(clone):
    fit(clone.edit("train.py", "if run.evaluation_due():", "if False:"), eval_every=5)
    assert [row["step"] for row in rows(RUN)] == list(range(1, 13)) and is_finished(RUN)


def test_every_way_in_runs_the_script_as_it_is_in_the_clone(clone):
    clone.edit("train.py", '{"train_loss"', '{"mark": 1, "train_loss"').edit("sample.py", 'show("")', 'show("!")')
    clone.gptlet("train", "book.txt", *flags(steps=1, out="command"))
    clone.python("import gptlet; gptlet.train('book.txt', steps=1, out='function', device='cpu')")
    (clone.root / "mine.py").write_text((clone.root / "train.py").read_text("utf-8").replace('k": 1', 'k": 2'), "utf-8")
    clone.run("mine.py", "book.txt", *flags(steps=1, out="copy"))
    assert [rows(run)[0]["mark"] for run in ("command", "function", "copy")] == [1, 1, 2]
    assert clone.gptlet("sample", "a", "--model=command", "--max-new-tokens=0").out == "a!\n"


def test_gptlet_prepare_runs_the_script_in_data(clone):
    assert (
        clone.edit("prepare.py", "show(str(corpus.folder))", "show('mine')").gptlet("prepare", "book.txt").out
        == "mine\n"
    )


def test_after_an_edit_that_python_has_not_imported_a_run_keeps_the_code_that_ran(clone):
    code = "import gptlet\nfor out in 'ab':\n    gptlet.train('book.txt', steps=1, device='cpu', out=out)\n"
    clone.python(code + "    open('clone/train.py', 'a').write('x = 1\\n')")
    assert Path("b/code/train.py").read_text("utf-8") == (ROOT / "train.py").read_text("utf-8")


def test_a_figure_that_train_step_or_evaluate_adds_is_logged(monkeypatch):
    train_step, evaluate, steps = script().train_step, script().evaluate, iter(range(12))

    def with_more(model, *rest):
        sometimes = {"odd": torch.tensor([3])} if next(steps) % 2 else {}
        return train_step(model, *rest) | {"gain": model.ln_f.weight[0], "plain": 7} | sometimes

    monkeypatch.setattr(script(), "train_step", with_more)
    monkeypatch.setattr(script(), "evaluate", lambda *arguments: evaluate(*arguments) | {"val_more": torch.ones(())})
    log = rows(train())
    assert [row.get("odd") for row in log] == [None, 3] * 6 and {row["plain"] for row in log} == {7}
    assert len({row["gain"] for row in log}) == 12 and log[-1]["val_more"] == 1


def test_anything_else_that_is_tracked_resumes_too(clone, monkeypatch):
    average = "torch.optim.swa_utils.AveragedModel(model)"
    clone.edit(*STOPPING).edit(
        "train.py", "    run.track(", f"    average = {average}\n    run.track(average=average, "
    )
    clone.edit("train.py", "end_step(figures)\n", "end_step(figures)\n        average.update_parameters(model)\n")
    stop(clone, monkeypatch)
    fit(clone), fit(clone, out="unbroken")
    assert_same_weights(RUN, "unbroken")
    assert 12 in [
        tensor.item()
        for key, tensor in load_file(RUN / "state.safetensors").items()
        if "nested" in key and not tensor.ndim
    ]


@pytest.mark.parametrize("number", range(3))
def test_the_experiments_of_the_guide(clone, number):
    baseline = train(tokenizer="bytes")
    for program, arguments in with_experiment(clone, number):
        if program == "python":  # the other commands are the toolbox's
            clone.run(*arguments)
    variant = Path("runs/book-2")
    assert rows(baseline)[-1]["val_loss"] != rows(variant)[-1]["val_loss"] < rows(variant)[0]["train_loss"]
    assert ("weight_norm" in rows(variant)[0]) == (number == 2)
    if number == 1:
        assert not any("wpe" in key for key in load_file(variant / "model.safetensors"))
        before, after = (
            {f.relative_to(run): f.read_bytes() for f in run.glob("code/**/*.py")} for run in (RUN, variant)
        )
        assert {file.parent.name for file in after if before[file] != after[file]} == {"model"}
        assert "KV cache" not in clone.python(DECODING_AGREES).err
        clone.run("sample.py", "a", "--model", baseline, "--max-new-tokens=2")


def test_the_released_model_is_known_as_unedited():
    assert edits.model_hash() == edits.RELEASED_MODEL, "If model/ is to be released as it is, update this hash."


# The same window, but only with the cache.
CACHED_WINDOW = ("attention.py", "attention(q, k, v)\n", "attention(q, k[:, :, -32:], v[:, :, -32:])\n")


@pytest.mark.parametrize("edit", [WINDOW, CACHED_WINDOW], ids=["uncached", "cached"])
def test_an_edit_that_acts_late_in_the_context_samples_rightly(clone, edit):
    assert "samples without one" in fit(clone.edit(*edit), context=64).err
    command = ["sample.py", TEXT[:150].strip(), "--seed=0", "--max-new-tokens=30"]
    cached, uncached = clone.run(*command), clone.run(*command, "--no-cache")
    assert cached.out == uncached.out and "samples without one" in cached.err


def test_an_edit_that_acts_late_in_the_context_does_not_run_gpt2(clone):
    assert "plain GPT-2" in clone.edit(*WINDOW).run("sample.py", "A", "--model", hub_model("distilgpt2"), status=2).err


def test_many_figures_of_ones_own_keep_to_a_line(clone):
    clone.edit("train.py", ": grad_norm}", ': grad_norm} | {f"norm_{n}": 1 / 7 for n in range(12)}')
    lines = [line for line in fit(clone).err.splitlines() if "training loss" in line]
    assert max(map(len, lines)) <= 160 and "norm_0 0.1429" in lines[0] and "norm_11" in rows(RUN)[0]
