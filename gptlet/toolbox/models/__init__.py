"""Other people's models and tokenizers, and added tokens."""
