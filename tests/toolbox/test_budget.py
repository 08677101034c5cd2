"""Budgets for examples."""

from helpers import (
    saved_step,
    train,
    write,
)


def test_epochs_and_tokens_are_the_fewest_steps_that_cover_the_lines():
    write("a.txt", "".join(f"line {i:04}\n" for i in range(120)))
    options = {"text": "a.txt", "steps": None, "form": "lines", "tokenizer": "bytes", "val_fraction": 0}
    # A line has 10 tokens, and a step 8 lines.
    assert saved_step(train(epochs=2, **options)) == 30
    assert saved_step(train(tokens=641, **options)) == 9
