"""Does a fast path still compute what the plain code does? People edit the plain code, and it is the truth."""

from collections.abc import Callable, Collection, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gptlet.runtime import device_of, exact_float32

# torch calls that only rearrange a tensor, or ask about it.
RESHAPING = {"view", "reshape", "flatten", "transpose", "t", "T", "mT", "contiguous", "float"}
ASKING = {"shape", "size", "__len__", "ndim", "device", "dtype"}


class _Watch(TorchFunctionMode):
    """Record the names of torch calls, their results, and whether one takes a tensor from elsewhere than `inputs`."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.inputs = {id(tensor) for tensor in inputs}
        self.results: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # those that are still alive
        self.calls: set[str] = set()
        self.other_tensor = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.calls.add((func.__self__ if func.__name__ == "__get__" else func).__name__)
        tensors = {id(each) for each in (*args, *kwargs.values()) if isinstance(each, Tensor)}
        self.other_tensor |= bool(tensors - self.inputs - set(self.results))
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and id(result) not in self.inputs:
            self.results[id(result)] = result
        return result


def agrees(
    module: nn.Module,
    methods: Sequence[str],
    fast: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    calls: Collection[str],
    weights: Sequence[Tensor] = (),
) -> bool:
    """Whether the first of `methods`, which calls the others, gives `fast(module, *inputs)`, and does no more.

    One input cannot show every edit: a sliding window, say, or a term for one token. So the plain code
    must also make no torch call outside `calls`, use no weight outside `weights`, keep nothing and print nothing.
    """
    was_training = module.training
    try:
        if any({"print", "breakpoint"} & set(getattr(module, name).__code__.co_names) for name in methods):
            return False
        with exact_float32(device_of(module)):
            expected = fast(module, *inputs)
            for module.training in (False, True):
                attributes = {name: id(value) for name, value in vars(module).items()}
                with _Watch([*inputs, *weights]) as watch:
                    result = getattr(module, methods[0])(*inputs)
                same = close(result, expected, 1e-5)
                del result
                keeps = watch.results or attributes != {name: id(value) for name, value in vars(module).items()}
                if not same or keeps or watch.other_tensor or watch.calls - RESHAPING - ASKING - set(calls):
                    return False
        return True
    except Exception:  # it wants other inputs. If it is simply broken, its real use will show that.
        return False
    finally:
        module.training = was_training


def close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    """Equal, within a share of the largest value."""
    return a.shape == b.shape and bool((a - b).abs().max() <= tolerance * b.abs().max())


def probe(*shape: int, device: torch.device) -> Tensor:
    """Random numbers that are the same every time."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
