"""The key-value cache: what attention keeps of earlier tokens, so each is computed only once."""

import torch
from torch import Tensor


class KVCache:
    """Room for `capacity` tokens in each of `batch` rows, allocated once and owned by the caller.

    A token's slot is its position, and each row has its own length. So texts of different lengths
    share a batch: the causal mask hides whatever lies past a row's length.
    """

    def __init__(self, batch: int, capacity: int, device: torch.device) -> None:
        self.keys: dict[int, Tensor] = {}  # by layer, each (batch, head, capacity, d)
        self.values: dict[int, Tensor] = {}
        self.capacity = capacity
        self.rows = torch.arange(batch, device=device)[:, None]
        self.lengths = torch.zeros(batch, dtype=torch.long, device=device)
        self.longest = 0  # max(lengths), known without a GPU sync
        self.ragged = False  # whether rows differ in length

    def advance(self, time: int) -> Tensor:
        """Lengthen every row by `time` tokens, and return the positions of those."""
        if self.longest + time > self.capacity:
            raise ValueError(f"{self.longest + time} tokens overflow a cache of {self.capacity}")
        positions = self.lengths[:, None] + torch.arange(time, device=self.lengths.device)  # (batch, time)
        self.lengths += time
        self.longest += time
        return positions if self.ragged else positions[0]

    def store(self, layer: int, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Keep a layer's new keys and values, and return all that it has so far."""
        self.allocate(layer, k, v)
        keys = self.keys[layer][:, :, : self.longest]
        values = self.values[layer][:, :, : self.longest]
        for kept, new in ((keys, k), (values, v)):
            if self.ragged:
                kept[self.rows, :, positions] = new.transpose(1, 2)  # (batch, time, head, d)
            else:
                kept[:, :, -new.shape[2] :] = new
        return keys, values

    def allocate(self, layer: int, k: Tensor, v: Tensor) -> None:
        """Shapes are taken from the first keys and values, so attention is free to change them."""
        for kept, new in ((self.keys, k), (self.values, v)):
            if layer not in kept:
                kept[layer] = new.new_zeros(len(self.rows), new.shape[1], self.capacity, new.shape[3])

    def copy_rows(self, rows: list[int], source: "KVCache", source_rows: list[int]) -> None:
        for layer in source.keys:
            self.allocate(layer, source.keys[layer], source.values[layer])
            self.keys[layer][rows, :, : source.capacity] = source.keys[layer][source_rows]
            self.values[layer][rows, :, : source.capacity] = source.values[layer][source_rows]

    def set_lengths(self, lengths: list[int]) -> None:
        self.lengths.copy_(torch.tensor(lengths, device=self.lengths.device))
        self.longest = max(lengths)
        self.ragged = len(set(lengths)) > 1
