"""Sixteen-bit weights for a model from `gptlet.load`, whose user may change, train or copy it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gptlet.model.gpt import GPT
from gptlet.sampling.half_weights import HalfWeights


class LiveHalfWeights(HalfWeights):
    is_on = True

    def __init__(self, model: GPT, dtype: torch.dtype, decoding_only: bool) -> None:
        super().__init__(model, dtype, decoding_only)
        model.register_forward_pre_hook(self._drop_if_changed, with_kwargs=True)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model converts its own weights."""
        return vars(self) | {"products": {}}

    def linear(self, layer: Any, x: Tensor) -> Tensor:
        if self.is_on and not torch.is_grad_enabled():
            return super().linear(layer, x)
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
        if self.decoding_only and cache is None and args and args[0].shape[1] > 1:  # the copies will not be used
            return
        if not self.made_from.equal(self._checksum()):
            self.products = {}

    def _checksum(self) -> Tensor:
        """Each matrix times one fixed input, and each bias. It shows any change, at the cost of reading them once."""
        parts: list[Tensor] = [layer.bias for layer in self.layers if layer.bias is not None]
        with torch.no_grad(), torch.autocast(self.head.weight.device.type, enabled=False):
            for weight in (self.head.weight, *(layer.weight for layer in self.layers)):
                x = torch.arange(1, weight.shape[1] + 1, device=weight.device).float().sin()
                parts.append(F.linear(x.to(weight.dtype), weight).float())
            return torch.cat(parts)
