"""The shape of a GPT-2, and the sizes that follow from it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GPTConfig:
    vocab_size: int
    context: int
    n_layer: int
    n_head: int
    n_embd: int
    dropout: float = 0.0

    @property
    def parameter_count(self) -> int:
        d = self.n_embd
        return (self.vocab_size + self.context + 2) * d + self.n_layer * (12 * d * d + 13 * d)

    @property
    def flops_per_token(self) -> int:
        """For training: 6 for each weight in a matrix product, plus attention (PaLM's count)."""
        d = self.n_embd
        return 6 * (12 * self.n_layer * d + self.vocab_size) * d + 12 * self.n_layer * d * self.context
