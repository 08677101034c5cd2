"""From text to tokens: sources, the tokenizer, token shards and their order. Internal."""
