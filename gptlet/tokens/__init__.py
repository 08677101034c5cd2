"""From a text to token ids. Read text.py first: it calls reading.py, split.py, tokenizer.py and tokenizing.py."""
