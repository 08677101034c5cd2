"""From any texts to a corpus, through the trainer's split, tokenizer, shards and cache."""
