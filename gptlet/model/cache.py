"""The key-value cache: what attention keeps of earlier tokens, so each is computed only once."""

import torch
from torch import Tensor

from gptlet.model.config import GPTConfig


class KVCache:
    """Room for `capacity` tokens in each of `batch` rows, allocated once and owned by the caller.

    A token's slot is its position, and each row has its own length. So texts of different lengths
    share a batch: whatever lies past a row's length is never visible.
    """

    def __init__(self, config: GPTConfig, batch: int, capacity: int, device: torch.device, dtype: torch.dtype) -> None:
        shape = (batch, config.n_head, capacity, config.n_embd // config.n_head)
        self.keys = [torch.zeros(shape, device=device, dtype=dtype) for _ in range(config.n_layer)]
        self.values = [torch.zeros_like(keys) for keys in self.keys]
        self.capacity = capacity
        self.rows = torch.arange(batch, device=device)[:, None]
        self.lengths = torch.zeros(batch, dtype=torch.long, device=device)
        self.longest = 0  # max(lengths), known without waiting for the device
        self.ragged = False  # whether rows differ in length
        self.static = False

    def make_static(self) -> None:
        """Attend over every slot, masked, so that no shape changes and one CUDA graph serves all steps."""
        self.static = self.ragged = True
        for tensor in (*self.keys, *self.values, self.rows, self.lengths):
            torch._dynamo.mark_static_address(tensor, guard=False)

    def advance(self, time: int) -> Tensor:
        """Make way for `time` more tokens in every row, and return their positions."""
        if not self.static:
            if self.longest + time > self.capacity:
                raise ValueError(f"{self.longest + time} tokens overflow a cache of {self.capacity}")
            self.longest += time
        slots = torch.arange(self.capacity if self.static else self.longest, device=self.lengths.device)
        self.positions = self.lengths[:, None] + slots[:time]  # (batch, time)
        # One new token in rows of one length sees every slot, and needs no mask.
        masked = self.ragged or time > 1
        self.visible = slots <= self.positions[:, None, :, None] if masked else None  # (batch, 1, query, key)
        self.lengths += time
        return self.positions

    def store(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Keep a layer's new keys and values, and return all that it has so far."""
        keys, values = self.keys[layer], self.values[layer]
        if not self.static:
            keys, values = keys[:, :, : self.longest], values[:, :, : self.longest]
        if self.ragged:
            keys[self.rows, :, self.positions] = k.transpose(1, 2)  # (batch, time, head, d)
            values[self.rows, :, self.positions] = v.transpose(1, 2)
        else:
            keys[:, :, -k.shape[2] :], values[:, :, -k.shape[2] :] = k, v
        return keys, values

    def copy_rows(self, rows: list[int], source: "KVCache", source_rows: list[int]) -> None:
        for mine, theirs in zip(self.keys + self.values, source.keys + source.values, strict=True):
            mine[rows, :, : source.capacity] = theirs[source_rows]

    def set_lengths(self, lengths: list[int]) -> None:
        self.lengths.copy_(torch.tensor(lengths))
        self.longest, self.ragged = max(lengths), self.static or len(set(lengths)) > 1
