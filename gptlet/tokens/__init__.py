"""From documents to token ids: the tokenizer, the validation split, shards and their order. Internal."""
