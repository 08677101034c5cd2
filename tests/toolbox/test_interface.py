"""What has been released keeps working."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import pytest
import torch
from helpers import settings_of, train

import gptlet

READING = "--encoding=utf-8 --field=text --split=train --max-tokens=9000"
TOKENIZING = f"{READING} --val=other.txt --val-fraction=0.1 --tokenizer=auto --vocab-size=300"
MODEL = "--model=MODEL --device=cpu --precision=float32"
# Each of these lines is run, so a flag must be accepted as well as listed.
LINES = [
    f"train book.txt {TOKENIZING} --out=run --config=gpu-small --steps=2 --n-layer=1 --n-head=2 --n-embd=16 "
    "--context=8 --dropout=0.1 --initial-weights=classic --batch-size=4 --micro-batch-size=2 --optimizer=muon "
    "--lr=0.01 --position-lr=0.01 --muon-lr=0.01 --muon-momentum=0.9 --beta1=0.9 --beta2=0.9 --weight-decay=0.1 "
    "--embedding-decay=0.1 --warmup=1 --grad-clip=1 --seed=1 --eval-tokens=64 --eval-every=1 --save-every=1 "
    "--device=cpu --precision=float32 --no-compile --activation-checkpointing --no-dry-run "
    "--exact-gelu --form=text --keep-every=1 --no-freeze-embeddings --cpu-matmul=blas",
    "train book.txt --init=MODEL --minutes=1 --wandb=demo --compile --no-activation-checkpointing --dry-run "
    "--optimizer=adamw --initial-weights=quick --precision=bfloat16 --freeze-embeddings",
    f"sample a b {MODEL} --max-new-tokens=2 --num-samples=2 --seed=1 --temperature=1 --top-k=5 --top-p=0.9 "
    "--min-p=0.1 --repetition-penalty=1.1 --stop=x --stop=y "
    "--raw --min-new-tokens=1 --compile --no-compile --json --no-json",
    f"eval book.txt {MODEL} {READING} --task=text --limit=2 --json --no-json",
    f"attention word {MODEL} --layer=0 --head=0 --out=map.svg --json --no-json",
    f"prepare book.txt {TOKENIZING} --out=tokens",
    "runs MODEL --plot=runs.png --json --no-json",
    "score a --model=MODEL --device=cpu --precision=float32 --json --no-json",
    "export MODEL --out=a.gguf --precision=float32 --tokenizer=MODEL",
    "cache --no-clear --clear",
]


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.split()[0])
def test_every_released_flag_is_listed_and_accepted(line, trained, cli, capsys):
    Path("other.txt").write_text("Some text to hold out. " * 20)
    command, *arguments = line.split()
    status, _, err = cli(command, *(argument.replace("MODEL", str(trained)) for argument in arguments))
    assert status == 0, err
    with pytest.raises(SystemExit, match="0"):
        cli(command, "--help")
    assert set(re.findall(r"--[\w-]+", line)) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_public_names_and_signatures(trained):
    def arguments(function):
        return str(inspect.signature(function).replace(return_annotation=inspect.Signature.empty))

    def defaults(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values() if p.default != p.empty]

    lm = gptlet.load(trained)
    assert all(getattr(gptlet, name) for name in gptlet.__all__)
    assert isinstance(lm, gptlet.LanguageModel) and issubclass(gptlet.Error, Exception)
    assert defaults(gptlet.train)[:1] == [("text", ())] and "**" in arguments(gptlet.train)
    assert defaults(gptlet.load)[:4] == [("model", None), ("device", "auto"), ("precision", "auto"), ("compile", False)]
    assert defaults(lm.generate)[:1] == [("prompts", "")] and defaults(lm.stream)[:1] == [("prompt", "")]
    assert [each.name for each in dataclasses.fields(gptlet.Sample)] == ["prompt", "text", "token_ids", "finish"]
    assert lm.tokenizer.decode(ids=lm.tokenizer.encode(text="naïve")) == "naïve"
    assert isinstance(lm.model, torch.nn.Module) and lm.model(ids=torch.tensor([[1, 2, 3]])).shape == (1, 3, 601)


def test_the_defaults_of_sampling(trained):
    lm = gptlet.load(trained)
    released = {"max_new_tokens": 200, "num_samples": 1, "temperature": 0.8, "top_k": 0, "top_p": 1, "min_p": 0}
    assert lm.generate("a", seed=3) == lm.generate("a", seed=3, repetition_penalty=1, stop=[], **released)


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("sample a", "prompt text token_ids finish"),
        ("attention a", "tokens weights"),
        ("eval book.txt", "loss perplexity bits_per_byte token_count byte_count"),
        ("eval tasks.jsonl --task=lambada", "accuracy perplexity examples"),
        ("eval tasks.jsonl --task=hellaswag", "accuracy examples"),
    ],
)
def test_the_keys_of_json_output(line, keys, trained, cli):
    Path("tasks.jsonl").write_text('{"text": "the last word", "ctx": "a", "endings": ["b", "c"], "label": 1}')
    assert json.loads(cli(*line.split(), "--model", trained, "--json")[1]).keys() == set(keys.split())


def test_what_commands_print_for_scripts(cli):
    assert cli("prepare", "book.txt")[1] == f"{Path('data/book')}\n"
    assert Path(cli("cache")[1].strip()).is_dir()
    assert cli("--version")[1] == f"gptlet {gptlet.__version__}\n"


def test_run_toml_still_has_every_setting_of_the_first_release(formats):
    assert settings_of(formats / "1/run").keys() <= settings_of(train()).keys()
