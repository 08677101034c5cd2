"""The key-value cache: what attention keeps of earlier tokens, so each is computed only once.

docs/decoding-step.md follows one token through it.
"""

import torch
from torch import Tensor


class KVCache:
    """Room for `capacity` tokens in each of `batch` rows, allocated once and owned by the caller.

    A token's slot is its position. Texts of different lengths can share a batch, so each row has its own length:

        slot    0    1    2    3
        row 0   the  dog  bar  *     length 3
        row 1   Hi   *    .    .     length 1

    The next tokens go to the slots marked *. Attention then reads slots 0 to 3 of both rows, and the causal mask
    hides those marked . as it hides any later position.
    """

    def __init__(self, batch: int, capacity: int, device: torch.device) -> None:
        self.keys: dict[int, Tensor] = {}  # by layer, each (batch, head, capacity, d)
        self.values: dict[int, Tensor] = {}
        self.capacity = capacity
        self.rows = torch.arange(batch, device=device)[:, None]  # (batch, 1): each row's number
        self.lengths = torch.zeros(batch, dtype=torch.long, device=device)
        self.longest = 0  # max(lengths), known without a GPU sync
        self.lengths_differ = False

    def advance(self, time: int) -> Tensor:
        """Lengthen every row by `time` tokens, and return the positions of those."""
        if self.longest + time > self.capacity:
            raise ValueError(f"{self.longest + time} tokens overflow a cache of {self.capacity}")
        positions = self.lengths[:, None] + torch.arange(time, device=self.lengths.device)  # (batch, time)
        self.lengths += time
        self.longest += time
        return positions if self.lengths_differ else positions[0]  # (time,) if it is the same for every row

    def store(self, layer: int, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Keep a layer's new keys and values, and return all that it has so far."""
        self.allocate(layer, k, v)
        keys = self.keys[layer][:, :, : self.longest]
        values = self.values[layer][:, :, : self.longest]
        if self.lengths_differ:  # each row writes at its own positions
            keys[self.rows, :, positions] = k.transpose(1, 2)  # (batch, time, head, d)
            values[self.rows, :, positions] = v.transpose(1, 2)
        else:  # every row writes at the end, which is quicker
            time = k.shape[2]
            keys[:, :, -time:] = k
            values[:, :, -time:] = v
        return keys, values

    def allocate(self, layer: int, k: Tensor, v: Tensor) -> None:
        """Shapes are taken from the first keys and values, so attention is free to change them."""
        for kept, new in ((self.keys, k), (self.values, v)):
            if layer not in kept:
                kept[layer] = new.new_zeros(len(self.rows), new.shape[1], self.capacity, new.shape[3])

    def copy_rows(self, rows: list[int], source: "KVCache", source_rows: list[int]) -> None:
        """Fill some rows from another cache, as prefill does with the one in which it read the prompts."""
        for layer in source.keys:
            self.allocate(layer, source.keys[layer], source.values[layer])
            self.keys[layer][rows, :, : source.capacity] = source.keys[layer][source_rows]
            self.values[layer][rows, :, : source.capacity] = source.values[layer][source_rows]

    def set_lengths(self, lengths: list[int]) -> None:
        """Say how many slots of each row hold its text. What lies past them, such as padding, is written over."""
        self.lengths.copy_(torch.tensor(lengths, device=self.lengths.device))
        self.longest = max(lengths)
        self.lengths_differ = len(set(lengths)) > 1
