"""An edit does what it says, and a folder never lies. Each test edits a copy of the repository."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from clones import Clone
from helpers import (
    EOT,
    ROOT,
    RUN,
    TEXT,
    assert_same_weights,
    config_of,
    files_of,
    flags,
    is_finished,
    logits_of,
    rows,
    script,
    train,
    write,
)
from safetensors.torch import load_file
from torch.testing import assert_close

import gptlet

LOSS = "F.cross_entropy(logits, targets.flatten())"
GELU = 'F.gelu(x, approximate="none" if self.config.exact_gelu else "tanh")'
OPTIMIZER = "make_optimizer(model, settings, runtime.dtype)"
RELU_SQUARED = ("gpt.py", GELU, "F.relu(x).square()")
# With STOP_AT in the environment, this line presses Ctrl-C in that step.
STOPPING = (
    *("train.py", "import sys\n", "import os, signal, sys\n", "        batch = get_batch("),
    "        if str(run.step) == os.environ.get('STOP_AT'): signal.raise_signal(signal.SIGINT)\n"
    "        batch = get_batch(",
)
# Greedy text from the cache, in a ragged batch and past the context, is that of plain passes over each text alone.
DECODING_AGREES = """
import torch, gptlet
lm = gptlet.load(device="cpu")
torch.manual_seed(0)
for weight in lm.model.parameters():
    weight.data += 0.2 * torch.randn_like(weight)  # so that the text depends on its context
for sample in lm.generate(["The", "A longer one"], max_new_tokens=24, temperature=0):
    text = lm.tokenizer.encode(sample.prompt)
    for token in sample.token_ids:
        assert lm.model(torch.tensor([text]))[0, -1].argmax() == token
        text = [*(text[-8:] if len(text) == 16 else text), token]
"""


@pytest.fixture
def clone():
    return Clone()


def fit(clone, *more, status=0, **settings):
    return clone.run("train.py", "book.txt", *flags(**{"steps": 12} | settings), *more, status=status)


def stop(clone, monkeypatch, **settings):
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "5")
        fit(clone, status=130, **settings)


def losses_by_hand(run, logits_of):
    """The validation loss of a run's weights, in transformers' GPT-2 with our own change to its logits."""
    transformers = pytest.importorskip("transformers")
    shape = {key: value for key, value in config_of(run).items() if key.startswith(("n_", "vocab_"))}
    config = transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.load_state_dict(load_file(run / "model.safetensors"), strict=False)
    ids = torch.tensor(transformers.GPT2Tokenizer.from_pretrained(run)(EOT + Path("val.txt").read_text()).input_ids)
    logits = torch.cat([logits_of(model(window[None]).logits[0]) for window in ids[:-1].split(16)])
    return F.cross_entropy(logits, ids[1:]).item()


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
GUIDE = (ROOT / "docs" / "changing.md").read_text("utf-8")
HEAD = "self.head_linear(x, self.wte.weight)"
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


@pytest.mark.parametrize(
    ("edit", "by_hand"),
    [
        pytest.param((HEAD, f"5 * torch.tanh({HEAD} / 5)"), lambda logits: 5 * torch.tanh(logits / 5), id="a cap"),
        pytest.param(("x = self.hidden_states(", "x = -self.hidden_states("), torch.neg, id="a sign in forward"),
    ],
)
def test_an_edit_acts_in_training_evaluation_scoring_and_sampling(clone, edit, by_hand):
    write("val.txt", TEXT[-600:])
    fit(clone.edit("gpt.py", *edit), val="val.txt")
    expected = losses_by_hand(RUN, by_hand)
    assert rows(RUN)[-1]["val_loss"] == pytest.approx(expected, rel=1e-4)
    assert rows(RUN)[-1]["train_loss"] == pytest.approx(expected, abs=0.7)
    assert json.loads(clone.gptlet("eval", "val.txt", "--json").out)["loss"] == pytest.approx(expected, rel=1e-4)
    clone.python(DECODING_AGREES + ALSO_SCORED_AND_IN_16_BITS)


ALSO_SCORED_AND_IN_16_BITS = """
lm, half = gptlet.load(device="cpu"), gptlet.load(device="cpu", precision="float16")
[score] = half.score("a")
logits = lm.model(torch.tensor([[lm.tokenizer.eot]]))[0, 0]
assert abs(score.logprob - logits.log_softmax(-1)[score.token_ids[0]]) < 0.02
"""


@pytest.mark.parametrize(
    "loss", [f"{LOSS} + 9 * logits.logsumexp(-1).square().mean()", LOSS[:-1] + ", label_smoothing=0.2)"]
)
def test_an_edited_loss_leaves_validation_figures_true(clone, loss):
    Path("val.txt").write_text(TEXT[-600:])
    fit(clone.edit("gpt.py", LOSS, loss), val="val.txt")
    assert abs(rows(RUN)[-1]["train_loss"] - rows(train(out="plain", val="val.txt"))[-1]["train_loss"]) > 0.05
    assert rows(RUN)[-1]["val_loss"] == pytest.approx(losses_by_hand(RUN, lambda logits: logits), rel=1e-4)
    assert config_of(RUN)["model_type"] == "gpt2" and gptlet.load(RUN).generate("a", max_new_tokens=1)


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
def test_another_architecture_runs_with_its_own_code_alone(clone, edits, trained):
    for edit in edits:
        clone.edit(*edit)
    err = fit(clone, tokenizer="bytes", n_head=4).err
    parameters = sum(weight.numel() for weight in load_file(RUN / "model.safetensors").values())
    assert f"{parameters / 1000:.3g}k parameters" in err and "not GPT-2 any more" in err
    assert "KV cache" not in clone.python(DECODING_AGREES).err
    with pytest.raises(gptlet.Error, match="trained with an edited model"):
        gptlet.load(RUN)
    transformers = pytest.importorskip("transformers")
    for loader in (transformers.AutoModelForCausalLM, transformers.GPT2LMHeadModel):
        with pytest.raises((ValueError, KeyError), match="gptlet-edited"):
            loader.from_pretrained(RUN)


def test_attention_maps_never_show_weights_that_the_model_does_not_use(clone):
    fit(clone.edit("model/attention.py", "is_causal=True)", "is_causal=True, scale=3.0)"), steps=1)
    assert "would not be the model's weights" in clone.gptlet("attention", "a few words", status=2).err


def test_an_edit_that_acts_only_at_the_end_of_the_context_is_not_gpt2(clone):
    fit(clone.edit(*EQUATIONS).edit("model/attention.py", "(j > i,", "((j > i) | (j < i - 200),"), context=256, steps=2)
    assert config_of(RUN)["model_type"] == "gptlet-edited"


@pytest.mark.parametrize(
    "edit",
    [RELU_SQUARED, SWIGLU, ("gpt.py", GELU, f"F.relu(x).square() if self.config.n_embd == 32 else {GELU}")],
    ids=["arithmetic", "weights", "at one size"],
)
def test_edited_code_refuses_a_plain_model(clone, edit, trained):
    assert "is plain GPT-2, but the code" in clone.edit(*edit).run("sample.py", "a", "--model", trained, status=2).err


def test_edited_code_fine_tunes_a_plain_model_from_the_weights_that_fit(clone, trained):
    clone.edit(*SWIGLU).edit(*UNTIED)
    err = clone.run("train.py", "book.txt", "--init", trained, "--steps=20", "--lr=0.01", "--device=cpu").err
    assert "goes on from the weights that fit" in err and rows(RUN)[-1]["val_loss"] < rows(RUN)[0]["val_loss"]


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
    assert gptlet.load("4").generate("a", max_new_tokens=1)
    with pytest.raises(gptlet.Error, match="cp -r"):
        gptlet.load("2")


def test_a_refactoring_that_changes_no_result_triggers_nothing(clone, trained):
    by_formula = "0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))"
    clone.edit("gpt.py", GELU, by_formula, HEAD, "x @ self.wte.weight.T")
    sampled = clone.run("sample.py", "The", "--model", trained, "--temperature=0", "--precision=float32")
    assert sampled.err == "" and sampled.out == f"The{gptlet.load(trained).generate('The', temperature=0)[0].text}\n"
    assert not re.search("edited|GPT-2", fit(clone).err) and config_of(RUN)["model_type"] == "gpt2"


def test_the_exact_gelu_is_still_gpt2_by_edit_or_by_flag(clone):
    Path("val.txt").write_text(TEXT[-600:])
    fit(clone.edit("gpt.py", GELU, "F.gelu(x)"))
    assert (config_of(RUN)["model_type"], config_of(RUN)["activation_function"]) == ("gpt2", "gelu")
    assert gptlet.load(RUN).model.config.exact_gelu
    assert_same_weights(RUN, train(out="flag", exact_gelu=True))


def test_a_model_that_mixes_tokens_behind_the_caches_back_samples_without_it(clone):
    shift = "x = x + F.pad(x, (0, 0, 1, 0))[:, :-1]\n        x = self.drop(x)"
    fit(clone.edit("gpt.py", "x = self.drop(x)", shift), tokenizer="bytes")
    assert "samples without one" in clone.python(DECODING_AGREES).err


def test_a_model_that_train_py_changes_does_not_claim_to_be_gpt2(clone):
    hook = "    model.ln_f.register_forward_hook(lambda module, x, out: 2 * out)\n    optimizer = make"
    assert "There is no sample" in fit(clone.edit("train.py", "    optimizer = make", hook)).err
    assert config_of(RUN)["model_type"] != "gpt2"
    clone.run("sample.py", "a", status=2)


def test_an_edited_model_is_exported_as_what_it_is_in_any_precision(clone):
    fit(clone.edit("gpt.py", "nn.LayerNorm", "nn.RMSNorm"), steps=1)
    clone.gptlet("export", "--out=out", "--precision=float16")
    assert "An edited GPT-2" in Path("out/README.md").read_text("utf-8")
    clone.run("sample.py", "a", "--model=out", "--max-new-tokens=1")


def test_an_edited_model_has_no_gguf(clone):
    fit(clone.edit(*RELU_SQUARED), steps=1)
    assert "edited model" in clone.gptlet("export", "--out=a.gguf", status=2).err and not Path("a.gguf").exists()


def test_a_field_of_any_plain_type_is_a_stored_flag(clone, trained, cli):
    fields = (
        "    cap: float | None = None  # 50% of it\n    kind: Literal['a', 'B'] = 'a'\n"
        "    skip: tuple[int, ...] = ()\n    on: bool = True\n    exact_gelu:"
    )
    clone.edit(
        "config.py", "    exact_gelu:", fields, "import dataclass\n", "import dataclass\nfrom typing import Literal\n"
    )
    assert re.search(r"--cap FLOAT +50% of it", clone.run("train.py", "--help").out)
    assert "--kind must be one of a, b" in fit(clone, "--kind=c", status=2).err
    fit(clone, "--cap=3", "--kind=b", "--skip=1", "--skip=2", "--no-on")
    assert [config_of(RUN)[name] for name in ("cap", "kind", "skip", "on")] == [3, "B", [1, 2], False]
    code = "import gptlet; c = gptlet.load('runs/book').model.config; print((c.cap, c.kind, c.skip, c.on))"
    assert clone.python(code).out == "(3.0, 'B', (1, 2), False)\n"

    fit(clone)  # with no flags it is the baseline, and not the run before
    assert config_of("runs/book-2")["on"] is True
    assert "cap=3.0 kind=B" in cli("runs")[1]
    with pytest.raises(gptlet.Error, match="it has --cap, which this code lacks"):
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
    assert "resumed at step 6" in fit(clone).err
    fit(clone, out="unbroken")
    assert_same_weights(RUN, "unbroken")
    assert rows(RUN)[-1]["train_loss"] < rows(RUN)[0]["train_loss"] - 0.2


def test_state_that_another_optimizer_saved_is_refused(clone, monkeypatch):
    stop(clone.edit(*STOPPING), monkeypatch, optimizer="adamw")
    before = files_of(RUN)
    clone.edit("train.py", OPTIMIZER, "torch.optim.RAdam(model.parameters(), 0.007)")
    assert "has the state of AdamW" in fit(clone, out=RUN, status=2).err and files_of(RUN) == before


def test_with_out_edited_code_resumes_a_run_that_keeps_both_copies(clone, monkeypatch):
    stop(clone.edit(*STOPPING), monkeypatch, eval_every=2)
    before = (clone.root / "train.py").read_text("utf-8")
    err = fit(clone.edit("train.py", '{"train_loss"', '{"mark": 1, "train_loss"'), out=RUN).err
    assert "edited since: train.py" in err and "is dropped" not in err
    assert (RUN / "code-until-step-6" / "train.py").read_text("utf-8") == before
    assert '"mark"' in (RUN / "code" / "train.py").read_text("utf-8")
    assert "by another version of the code" in fit(clone).err


def test_a_run_that_resumes_with_another_model_keeps_no_weights_of_the_old_one(clone, monkeypatch):
    stop(clone.edit(*STOPPING), monkeypatch, eval_every=2)
    assert "best validation loss so far is dropped" in fit(clone.edit(*RELU_SQUARED), out=RUN).err
    assert config_of(RUN)["model_type"] != "gpt2"
    clone.run("sample.py", "a", "--max-new-tokens=2")


def test_comments_and_formatting_are_no_edit(clone):
    train()
    clone.edit("optimizer.py", "Nesterov momentum whose", "Momentum whose", "a, b, c = 3.4445,", "a,b,c=3.44450,")
    assert "is finished" in fit(clone).err


def test_an_edit_starts_a_new_run_with_the_reason(clone):
    before = files_of(train())
    err = fit(clone.edit("optimizer.py", "range(5)", "range(3)")).err
    assert "the code has been edited: gptlet/training/optimizer.py" in err
    assert rows("runs/book-2")[-1]["val_loss"] != rows(RUN)[-1]["val_loss"]
    assert files_of(RUN) == before and train() == RUN


def test_with_out_a_finished_run_refuses_an_edit(clone):
    train()
    assert "is finished, and the code has been edited" in fit(clone.edit(*RELU_SQUARED), out=RUN, status=2).err


def test_the_code_of_another_version_is_not_compared(clone):
    train()
    clone.edit("gptlet/__init__.py", gptlet.__version__, "99.0").edit("optimizer.py", "range(5)", "range(4)")
    assert "is finished, and is left" in fit(clone, out=RUN).err


def test_an_edit_that_crashes_leaves_no_run_behind(clone):
    assert "NameError" in fit(clone.edit("train.py", "optimizer.zero_grad()", "optimiser.zero_grad()"), status=1).err
    fit(clone.edit("train.py", "optimiser.", "optimizer.").edit(*SWIGLU))
    assert list(Path("runs").glob("[!.]*")) == [RUN] and is_finished(RUN)


def test_a_loop_that_never_evaluates_still_ends(clone):
    fit(clone.edit("train.py", "if run.evaluation_due():", "if False:"), eval_every=5)
    assert [row["step"] for row in rows(RUN)] == list(range(1, 13)) and is_finished(RUN)


def test_every_way_in_runs_the_script_as_it_is_in_the_clone(clone):
    clone.edit("train.py", '{"train_loss"', '{"mark": 1, "train_loss"').edit(
        "sample.py", '\n        show("")', '\n        show("!")'
    )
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


def test_an_edit_after_the_import_is_noted(clone):
    code = "import gptlet\nfor _ in range(2):\n    gptlet.train('book.txt', steps=1, device='cpu')\n"
    assert "restart Python" in clone.python(code + "    open('clone/train.py', 'a').write('x = 1\\n')").err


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


def test_a_figure_that_is_no_number_is_named(monkeypatch):
    train_step = script().train_step
    monkeypatch.setattr(script(), "train_step", lambda *arguments: train_step(*arguments) | {"wide": torch.ones(2)})
    with pytest.raises(gptlet.Error, match="'wide' is not a single number"):
        train()


def test_anything_else_that_is_tracked_resumes_too(clone, monkeypatch):
    average = "torch.optim.swa_utils.AveragedModel(model)"
    clone.edit(*STOPPING).edit(
        "train.py", "    run.track(", f"    average = {average}\n    run.track(average=average, "
    )
    clone.edit("train.py", "grad_clip, runtime))\n", "grad_clip, runtime))\n        average.update_parameters(model)\n")
    stop(clone, monkeypatch)
    fit(clone), fit(clone, out="unbroken")
    assert_same_weights(RUN, "unbroken")
    assert 12 in [
        tensor.item()
        for key, tensor in load_file(RUN / "state.safetensors").items()
        if "nested" in key and not tensor.ndim
    ]


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
@pytest.mark.parametrize("number", range(3))
def test_the_experiments_of_the_guide(clone, number):
    experiments = re.findall(r"```diff\n(.*?)```\n\n```sh\n(.*?)```", GUIDE, re.DOTALL)
    assert len(experiments) == GUIDE.count("```diff") == 3
    diff, commands = experiments[number]
    baseline = train(tokenizer="bytes")
    in_clone = re.sub(r"(?m)^(... [ab]/)model/", r"\1gptlet/model/", diff)
    subprocess.run(["git", "apply", "-"], input=in_clone.encode(), cwd=clone.root, check=True)
    for line in commands.splitlines():
        program, *arguments = re.sub(r'"A function"', "A", line).split()
        if arguments[0] == "train.py":
            arguments += ["book.txt", *flags(steps=12, tokenizer="bytes")]
        result = clone.run(*arguments) if program == "python" else clone.gptlet(*arguments)

    variant = Path("runs/book-2")
    assert rows(baseline)[-1]["val_loss"] != rows(variant)[-1]["val_loss"] < rows(variant)[0]["train_loss"]
    assert re.search(r"book +A +12 .*\n.*book-2 +B +12 ", result.out)
    assert ("weight_norm" in rows(variant)[0]) == (number == 2)
    if number == 1:
        assert not any("wpe" in key for key in load_file(variant / "model.safetensors"))
        assert set(re.findall(r"^--- a/(.*)/", diff, re.MULTILINE)) == {"model"}
        assert "KV cache" not in clone.python(DECODING_AGREES).err
        clone.gptlet("attention", "A word")
        clone.run("sample.py", "a", "--model", baseline, "--max-new-tokens=2")
