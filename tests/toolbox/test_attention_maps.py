"""gptlet attention"""

import json
from pathlib import Path

import pytest
import torch

PROMPT = "the $x_{ 🙂\x1b [b]$"


def test_the_table_shows_any_prompt_as_text(cli, trained):
    status, out, _ = cli("attention", PROMPT, "--model", trained)
    assert status == 0 and "1.00" in out and "\x1b" not in out


def test_a_picture_is_drawn_of_any_prompt(cli, trained):
    cli("attention", PROMPT, "--model", trained, "--out", "maps/all.png")
    assert Path("maps/all.png").read_bytes().startswith(b"\x89PNG")


def test_one_head_is_that_part_of_the_whole(cli, trained):
    whole = json.loads(cli("attention", PROMPT, "--model", trained, "--json")[1])
    one = json.loads(cli("attention", PROMPT, "--model", trained, "--json", "--layer=1", "--head=0")[1])
    assert "".join(whole["tokens"]) == PROMPT and one["weights"] == [[whole["weights"][1][0]]]


@pytest.mark.parametrize(
    ("arguments", "message"), [(["a", "--head=2"], "0 to 1"), (["word " * 99], "give 1 to 32"), ([""], "0 tokens")]
)
def test_what_is_out_of_range_is_refused(cli, trained, arguments, message):
    status, _, err = cli("attention", *arguments, "--model", trained)
    assert status == 2 and message in err


def test_a_card_gives_the_cpus_weights(gpu, cli, trained):
    line = ["attention", "a b", "--model", trained, "--json", "--device"]
    on_gpu, on_cpu = (torch.tensor(json.loads(cli(*line, each)[1])["weights"]) for each in (gpu, "cpu"))
    torch.testing.assert_close(on_gpu, on_cpu, atol=1e-3, rtol=0)
    assert on_gpu.triu(1).eq(0).all()
