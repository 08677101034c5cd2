"""The built-in text, and work without a network."""

from helpers import documents, hub_model, train


def test_local_work_needs_no_network(attempts, cli):
    assert cli("sample", "a", "--model", train(), "--max-new-tokens=2")[0] == 0 and not attempts


def test_a_tokenizer_that_was_downloaded_needs_no_network(request, cli):
    hub_model("distilgpt2")
    cli("prepare", "book.txt", "--tokenizer=distilgpt2", "--out=first")
    attempts = request.getfixturevalue("attempts")
    assert "50,257" in cli("prepare", "book.txt", "--tokenizer=distilgpt2")[2] and not attempts


def test_the_built_in_corpus_repeats_no_paragraph():
    [text] = documents()
    paragraphs = text.strip().split("\n\n")
    assert len(paragraphs) == len(set(paragraphs)) > 1000
