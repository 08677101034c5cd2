"""Models for others to use: a folder with a card, a GGUF file, and wandb's artifacts."""
