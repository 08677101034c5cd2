"""Pairs, chats and lines: corpora whose rows are whole examples, and the template that they are put in."""
