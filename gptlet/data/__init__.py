"""From text to batches: sources, the tokenizer, token shards and their order. Internal."""
