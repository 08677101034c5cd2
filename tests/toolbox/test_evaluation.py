"""gptlet eval"""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import TEXT, rows
from toolbox_helpers import random_lm

from gptlet.toolbox.scoring.sentences import score_endings


def figures(cli, *arguments):
    status, out, err = cli("eval", *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def test_a_text_is_scored_whole_or_up_to_a_limit(cli, trained, device):
    whole = figures(cli, "book.txt", "--model", trained, "--device", device)
    assert whole["byte_count"] == len(TEXT.encode())
    assert figures(cli, "book.txt", "--model", trained, "--limit=3")["token_count"] == 3 * 32


def test_a_prepared_folder_gives_the_runs_own_held_out_figure(cli, trained):
    cli("prepare", "book.txt", "--tokenizer", trained)
    best = min(row["val_loss"] for row in rows(trained) if "val_loss" in row)
    assert figures(cli, "data/book", "--model", trained)["loss"] == pytest.approx(best, rel=1e-4)
    cli("prepare", "book.txt", "--tokenizer=bytes", "--out=other")
    status, _, err = cli("eval", "other", "--model", trained)
    assert status == 2 and "another tokenizer" in err


@torch.no_grad()
def test_endings_in_a_batch_score_as_they_do_alone(device):
    lm = random_lm(device)
    pairs = [(list(range(length)), [7] * ending) for length, ending in ((1, 1), (30, 5), (200, 3), (9, 9))]
    for (context, ending), scored in zip(pairs, score_endings(lm.model, lm.tokenizer, pairs), strict=True):
        loss, length = -sum(logprob for logprob, _ in scored), len(scored)
        ids = torch.tensor((context + ending)[-49:], device=device)
        alone = F.cross_entropy(lm.model(ids[None, :-1])[0, -length:], ids[-length:], reduction="sum")
        assert length == len(ending) and loss == pytest.approx(alone.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("task", "folder", "split", "example"),
    [
        ("lambada", "EleutherAI/lambada_openai", "test", {"text": "the last word"}),
        ("hellaswag", "Rowan/hellaswag", "validation", {"ctx": "a", "endings": ["b", "c"], "label": "1"}),
    ],
)
def test_with_no_file_a_task_comes_through_datasets(cli, trained, task, folder, split, example):
    pytest.importorskip("datasets")
    Path(folder).mkdir(parents=True)  # a local folder of that name stands in for the hub's
    card = f"---\nconfigs:\n- config_name: en\n  data_files:\n  - split: {split}\n    path: a.jsonl\n---\n"
    Path(folder, "README.md").write_text(card)
    Path(folder, "a.jsonl").write_text((json.dumps(example) + "\n") * 3)
    assert figures(cli, "--task", task, "--model", trained)["examples"] == 3


@pytest.mark.parametrize("task", ["lambada", "hellaswag"])
def test_examples_of_the_wrong_kind_are_named(cli, trained, task):
    Path("a.jsonl").write_text('{"text": "oneword", "ctx": "a", "endings": ["b"], "label": ""}')
    for name, message in {"a.jsonl": "example 1 is not", "book.txt": "does not hold records"}.items():
        status, _, err = cli("eval", name, "--task", task, "--model", trained)
        assert status == 2 and message in err
