"""Sixteen-bit weights for a model from `gptlet.load`, whose user may change, train or copy it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gptlet.model.gpt import GPT
from gptlet.sampling.half_weights import HalfWeights, Mode


class LiveHalfWeights(HalfWeights):
    is_on = True

    def __init__(self, model: GPT, dtype: torch.dtype, mode: Mode) -> None:
        super().__init__(model, dtype, mode)
        model.register_forward_pre_hook(self._drop_if_changed, with_kwargs=True)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model converts its own weights."""
        return vars(self) | {"products": {}}

    def forward(self, layer: Any, x: Tensor) -> Tensor:
        if self.is_on and not torch.is_grad_enabled():
            return super().forward(layer, x)
        if self.mode == "stream" and not isinstance(layer, torch.nn.Linear):
            return type(layer).forward(layer, x)
        return F.linear(x, layer.weight.to(x.dtype), getattr(layer, "bias", None))

    def convert(self, one_row: bool) -> None:
        if not self.products:
            self.made_from = self._checksum()
        super().convert(one_row)

    @contextmanager
    def turned_off(self) -> Iterator[None]:
        self.is_on = False
        try:
            yield
        finally:
            self.is_on = True

    def _drop_if_changed(self, model: GPT, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Once for each text that is begun, and not for each token that is added to it."""
        cache = kwargs.get("cache")
        if not self.products or (cache is not None and cache.longest > 0):
            return
        if self.mode == "sampling" and cache is None:  # the copies will not be used
            return
        if not self.made_from.equal(self._checksum()):
            self.products = {}

    def _checksum(self) -> Tensor:
        """Each vector, and the sums of each matrix's rows, whose rounding shows even a change of order."""
        layers = dict.fromkeys([self.head, *self.layers])
        weights = [weight.detach() for layer in layers for weight in layer.parameters(recurse=False)]
        return torch.cat([each.sum(dim=1, dtype=torch.float32) if each.ndim == 2 else each.float() for each in weights])
