"""Our models elsewhere: a folder to publish, and a GGUF file."""

import itertools
import json
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import torch
from clones import Script
from helpers import POSIX, TEXT, UNICODE, config_of, files_of, hub_model, rows, train, write
from toolbox_helpers import logits_of
from torch.testing import assert_close

import gptlet

TEXTS = ["The class", "naïve café 🙂", "a   b    c", "It's 2024:\n\n  x = 1"]
PUBLISHED = {"README.md", "config.json", "generation_config.json", "model.safetensors"}
PUBLISHED |= {"tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"}
PAIRS = [{"question": f"Is {n} odd?", "answer": ["No", "Yes"][n % 2]} for n in range(60)]


def llama(program, *arguments):
    """On a busy machine llama-completion may exit before it has printed everything. Its timings come after the text."""
    for _ in range(20):
        command = [program, "-m", "a.gguf", *arguments]
        done = subprocess.run(command, capture_output=True, check=True, stdin=subprocess.DEVNULL)
        if program != "llama-completion" or b"sampling time" in done.stderr:
            return done.stdout.decode(errors="replace")
    pytest.fail(f"{program} never printed its timings:\n{done.stderr.decode(errors='replace')}")


@pytest.fixture
def exported(trained, cli):
    """A fine-tune, which has been exported to out/."""
    run = gptlet.train("book.txt", init=shutil.copytree(trained, "secret-base"), steps=3, lr=0.00123)
    assert cli("export", "--out=out")[:2] == (0, "out\n")
    return run


def test_an_export_is_the_runs_model(exported):
    assert {file.name for file in Path("out").iterdir()} == PUBLISHED and logits_of("out").equal(logits_of(exported))


def test_an_export_holds_nothing_private(exported):
    everything = b"".join(file.read_bytes() for file in Path("out").iterdir())
    private = (str(Path.cwd()), "secret", "book.txt", TEXT[:40], "exp_avg")
    assert not any(each.encode() in everything for each in private)


def test_the_card_has_the_runs_figures(exported):
    best = min(row["val_bits_per_byte"] for row in rows(exported) if "val_loss" in row)
    card = Path("out/README.md").read_text("utf-8")
    assert all(fact in card for fact in (f"{best:.3f}", "0.00123", "| n_layer | 2 |"))


def test_tokenizer_json_alone_gives_our_ids(trained):
    theirs, lm = (
        pytest.importorskip("tokenizers").Tokenizer.from_file(str(trained / "tokenizer.json")),
        gptlet.load(trained),
    )
    assert [theirs.encode(text).ids for text in UNICODE] == [lm.tokenizer.encode(text) for text in UNICODE]


def test_an_export_in_float16_is_close(trained, cli):
    cli("export", trained, "--out=half", "--precision=float16")
    assert 0 < (logits_of("half") - logits_of(trained)).abs().max() < 0.05


@pytest.mark.parametrize("form", ["text", "lines", "pairs"])
def test_the_cards_own_example_runs(form, cli, capsys):
    pytest.importorskip("transformers")
    train((), documents=PAIRS if form == "pairs" else ["one", "two"] * 30, form=form, tokenizer="bytes", context=64)
    cli("export", "--out=MODEL")
    exec(re.search(r"```python\n(.*?)```", Path("MODEL/README.md").read_text("utf-8"), re.DOTALL)[1], {})
    assert re.search({"text": "Once upon", "lines": r"^(?!<\|)", "pairs": "'assistant'"}[form], capsys.readouterr().out)


@POSIX
def test_a_name_in_the_card_stays_text(trained, cli):
    name = "<img src=x onerror=alert(1)> [a](b) `c`\n---\n# d"
    cli("export", trained, "--out", name)
    card = Path(name, "README.md").read_text("utf-8")
    assert "<img" not in card and "[a]" not in card and "`c`" not in card and card.count("\n---\n") == 1


def test_nothing_but_an_earlier_export_is_written_over(trained, cli):
    Path("theirs").mkdir(), Path("notes.gguf").write_text("mine")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(trained / name, "theirs")
    before = files_of(trained), files_of(".")
    for out, message in (
        (trained, "is a run"),
        ("theirs", "something else"),
        (".", "something else"),
        ("notes.gguf", "not an export"),
    ):
        status, _, err = cli("export", trained, "--out", out)
        assert status == 2 and message in err
    assert before == (files_of(trained), files_of("."))


@pytest.mark.parametrize("name", ["README.md", "generation_config.json"])
def test_what_was_edited_stays_when_the_model_is_exported_again(name, cli):
    cli("export", run := train(), "--out=out")
    write(f"out/{name}", "{}"), write("out/LICENSE", "mine")
    assert "stays as it is" in cli("export", train(out=run, steps=40), "--out=out")[2]
    assert (
        logits_of("out").equal(logits_of(run))
        and Path("out", name).read_text() == "{}"
        and Path("out/LICENSE").exists()
    )


@pytest.mark.parametrize("out", ["out", "out.gguf"])
@pytest.mark.parametrize("there", ["another model", "a changed export", "someone else's"])
def test_anything_but_this_models_own_export_takes_force(out, there, trained, cli):
    file = Path(out if out.endswith(".gguf") else "out/config.json")
    if there == "someone else's":
        write(file, "GGUF of a Llama")
    else:
        assert cli("export", train() if there == "another model" else trained, "--out", out)[0] == 0
        if there == "a changed export":
            write(file, file.read_bytes() + b" ")
    before = files_of(".")
    status, _, err = cli("export", trained, "--out", out)
    assert status == 2 and "--force" in err and files_of(".") == before
    assert cli("export", trained, "--out", out, "--force")[0] == 0 and files_of(".") != before
    assert cli("export", trained, "--out", out)[0] == 0


@pytest.mark.parametrize("moves", [0, 3, 7])
def test_an_export_that_is_stopped_half_way_needs_no_force(moves, cli, monkeypatch):
    cli("export", run := train(), "--out=out")
    train(out=run, steps=20), write("out/LICENSE", "mine")
    move, calls = shutil.move, itertools.count()

    def stopping(*paths):
        if next(calls) == moves:
            raise KeyboardInterrupt
        move(*paths)

    monkeypatch.setattr(shutil, "move", stopping)
    assert cli("export", run, "--out=out")[0] == 130 and not Path("out/config.json").exists()
    assert cli("export", run, "--out=out")[0] == 0 and logits_of("out").equal(logits_of(run))


def test_the_card_of_a_model_that_is_replaced_goes_with_it(trained, cli):
    cli("export", train(), "--out=out")
    gptlet.load(trained).save("out", force=True)
    assert {file.name for file in Path("out").iterdir()} == PUBLISHED - {"README.md"}


def test_a_model_is_not_exported_onto_itself(trained, cli):
    cli("export", trained, "--out=out")
    before = files_of("out")
    assert cli("export", "out", "--out=out", "--precision=float16")[0] == 2 and files_of("out") == before


@pytest.mark.parametrize("part", ["", "checkpoints/step-6", "code"])
def test_force_never_touches_a_run(part, cli):
    run = train(keep_every=6)
    before = files_of(run)
    status, _, err = cli("export", run, "--out", run / part, "--force")
    assert status == 2 and "is a run" in err and files_of(run) == before


def test_of_two_exports_at_once_one_is_refused(trained):
    models = [trained, train()]
    export = "import sys; from gptlet.commands import main; sys.exit(main(['export', *sys.argv[1:]]))"
    write("export.py", export)
    scripts = [Script(Path("export.py").absolute(), model, "--out=out") for model in models]
    statuses = [script.finish().status for script in scripts]
    assert sorted(statuses) == [0, 2] and logits_of("out").equal(logits_of(models[statuses.index(0)]))


@pytest.mark.parametrize(
    "change", [torch.compile, torch.nn.Module.bfloat16, torch.nn.Module.half, torch.nn.Module.double]
)
def test_a_model_that_was_compiled_or_converted_is_saved_so_that_it_loads(change, trained):
    lm = gptlet.load(trained, precision="float32")
    lm.model = change(lm.model)
    assert config_of(lm.save("mine"))["model_type"] == "gpt2"
    assert_close(logits_of("mine"), logits_of(trained), atol=0.2, rtol=0)


def test_a_model_that_would_not_load_is_not_saved(trained):
    lm = gptlet.load(trained, precision="float32")
    lm.model.h[0].mlp = torch.nn.Identity()
    with pytest.raises(gptlet.Error, match="could not be loaded again"):
        lm.save("mine")
    assert not Path("mine").exists()


@pytest.mark.parametrize("out", ["out", "out.gguf"])
def test_a_weight_too_large_for_float16_is_refused(out, trained, cli):
    lm = gptlet.load(trained, precision="float32")
    lm.model.h[0].mlp.c_fc.weight.data[0, 0] = 1e5
    status, _, err = cli("export", lm.save("mine"), "--out", out, "--precision=float16")
    assert status == 2 and "c_fc.weight" in err and "--precision float32" in err and not Path(out).exists()


@pytest.fixture
def lines_model():
    return train(write("names.txt", "anna\n" * 30 + "jonathan\n" * 30), form="lines", tokenizer="bytes", steps=80)


def test_transformers_begins_an_item_as_we_do(lines_model):
    transformers, lm = pytest.importorskip("transformers"), gptlet.load(lines_model)
    generate = transformers.pipeline("text-generation", str(lines_model))
    assert generate.tokenizer("an").input_ids == lm.tokenizer.encode("an") == [256, 64, 77]
    assert generate("an", max_new_tokens=9, do_sample=False)[0]["generated_text"] == "anna"
    assert lm.generate("an", temperature=0)[0].text == "na"


def test_a_gguf_file_of_lines_begins_with_end_of_text(lines_model, cli):
    cli("export", lines_model, "--out=a.gguf")
    fields = gguf.GGUFReader("a.gguf").fields
    assert [fields[f"tokenizer.ggml.{key}"].contents() for key in ("add_bos_token", "bos_token_id")] == [True, 256]


def test_a_model_of_lines_that_is_trained_on_text_has_no_start_token(lines_model):
    assert gptlet.load(gptlet.train("book.txt", init=lines_model, steps=1)).tokenizer.encode("an") == [64, 77]


@torch.no_grad()
def test_transformers_reads_our_logits_from_a_gguf_file(trained, cli):
    transformers = pytest.importorskip("transformers")
    cli("export", trained, "--out=out/a.gguf", "--precision=float32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained("out", gguf_file="a.gguf", n_positions=256).eval()
    assert_close(theirs(torch.arange(64).view(4, 16)).logits, logits_of(trained), atol=1e-4, rtol=0)
    assert theirs(torch.arange(256)[None]).logits.isfinite().all()  # all the positions that llama.cpp may read


def test_save_writes_a_model_with_what_was_done_to_it(trained):
    lm, ids = gptlet.load(trained, precision="float16"), torch.arange(64).view(4, 16)
    with torch.no_grad():
        lm.model.h[0].mlp.c_proj.weight.mul_(3)
        assert lm.save("a/mine") == lm.save("a/mine") == Path("a/mine")
        assert (
            (logits_of("a/mine") - lm.model(ids)).abs().max() < 0.05 < (logits_of(trained) - lm.model(ids)).abs().max()
        )
    assert gptlet.load("a/mine").model.h[0].mlp.c_proj.weight.equal(lm.model.h[0].mlp.c_proj.weight)


def test_save_writes_over_nothing_else(trained):
    lm, before = gptlet.load(trained), files_of(trained)
    for folder, message in ((trained, "is a run"), (".", "holds something else"), ("book.txt", "holds something else")):
        with pytest.raises(gptlet.Error, match=message):
            lm.save(folder)
    assert files_of(trained) == before


@pytest.mark.parametrize("precision", [None, "float32"])
def test_a_gguf_file_reads_back(precision, cli):
    run = train((), documents=PAIRS, context=32, exact_gelu=True)
    status, _, _ = cli("export", run, "--out=a/b.gguf", *[f"--precision={precision}"] * bool(precision))
    assert status == 0
    reader, lm = gguf.GGUFReader("a/b.gguf"), gptlet.load(run)
    fields = {name: field.contents() for name, field in reader.fields.items()}
    assert [fields[f"gpt2.{key}"] for key in ("block_count", "context_length", "attention.head_count")] == [2, 256, 2]
    assert fields["tokenizer.ggml.tokens"] == sorted(lm.tokenizer.vocab, key=lm.tokenizer.vocab.get)
    assert fields["tokenizer.ggml.token_type"][fields["tokenizer.ggml.eos_token_id"]] == gguf.TokenType.CONTROL
    assert fields["tokenizer.chat_template"] == json.loads((run / "tokenizer_config.json").read_text())["chat_template"]
    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}
    expected = lm.model.h[1].mlp.c_fc.weight.to(torch.float32 if precision else torch.float16)
    assert len(tensors) == 28 and tensors["position_embd.weight"].dtype == torch.float32
    assert_close(tensors["blk.1.ffn_up.weight"], expected, atol=0, rtol=0)


def test_sampling_a_gguf_file_names_the_way_out(trained, cli):
    assert cli("export", trained, "--out=a.gguf")[0] == 0
    status, _, err = cli("sample", "a", "--model=a.gguf")
    assert status == 2 and "a.gguf is a file" in err


@pytest.mark.skipif(not shutil.which("llama-completion"), reason="llama.cpp is absent: put its programs on the PATH")
@pytest.mark.parametrize("which", ["gpt2", "learned", "bytes", "added tokens", "pairs"])
def test_llama_cpp_gives_our_ids_and_our_greedy_text(which, trained, cli):
    name, texts = trained, TEXTS
    if which == "gpt2":
        name = hub_model("gpt2")
    elif which == "bytes":
        name = train(tokenizer="bytes", context=64, steps=60)
    elif which == "pairs":
        name, texts = train((), documents=PAIRS, context=32, steps=100), ["Is 7 odd?", "Is 12 odd?"]
    elif which == "added tokens":
        transformers, name, texts = pytest.importorskip("transformers"), "theirs", [*TEXTS, "a néw wörd<|pad|> b"]
        tokenizer, model = (
            transformers.AutoTokenizer.from_pretrained(trained, add_bos_token=True),
            transformers.AutoModelForCausalLM.from_pretrained(trained),
        )
        tokenizer.add_tokens("néw wörd"), tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        model.save_pretrained(name), tokenizer.save_pretrained(name)
    assert cli("export", name, "--out=a.gguf", "--precision=float32")[0] == 0
    lm = gptlet.load(name, "cpu", "float32")
    greedy = ["-n", "8", "--temp", "0", "--no-display-prompt", "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    for text in texts:
        assert json.loads(llama("llama-tokenize", "--ids", "--no-escape", "-p", text)) == lm.tokenizer.encode(text)
        mode = ["--jinja", "--single-turn"] if which == "pairs" else ["-no-cnv"]
        written = llama("llama-completion", *greedy, *mode, "--no-escape", "-p", text).replace("[end of text]", "")
        assert written.strip() == lm.generate(text, max_new_tokens=8, temperature=0)[0].text.strip()


@pytest.mark.parametrize("folder", ["runs/book", "runs/book/checkpoints/step-2", "exported"])
def test_transformers_pipeline_ends_within_the_context(folder, cli):
    cli("export", train(context=64, steps=2, keep_every=2, tokenizer="bytes"), "--out=exported")
    write_on = pytest.importorskip("transformers").pipeline("text-generation", folder, device="cpu")
    for prompt in ("a", "b" * 50):
        [result] = write_on(prompt, return_tensors=True, suppress_tokens=[256])
        assert len(result["generated_token_ids"]) == 64
