"""A simulated CUDA card: CPU tensors that say they are on cuda:0. Nothing in the package knows of it.

A tensor's storage carries a mark. Every operator passes the mark on, and refuses to mix marked tensors with others,
as CUDA does. The card also counts its memory, its kernels, and each time that the host has to wait for it.

It shows mistakes of placement, and not of arithmetic: the kernels, autocast's lists and the random generator are
the CPU's. It cannot compile, record CUDA graphs or run NCCL.
"""

import sys
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
# What torch's own Python code is told instead, so that it takes its CPU paths. Tensors that it makes there are marked.
STAND_IN = torch.device("cpu", 1)
PROFILES = {"T4": ((7, 5), 15e9), "H100": ((9, 0), 80e9)}  # compute capability, and bytes of memory
READING = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select}
NO_KERNEL = {aten._unsafe_view, aten.empty, aten.empty_like, aten.empty_strided}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


@dataclass
class Card:
    name: str
    capability: tuple[int, int]
    memory: float
    allocated: int = 0
    peak: int = 0
    reads: int = 0  # of values on the card, by the host
    uploads: int = 0  # that were not queued from pinned memory, and so make the host wait too
    kernels: int = 0  # that were launched
    traffic: int = 0  # the bytes that those read and wrote
    generators: dict = field(default_factory=dict)
    making: bool = False  # whether a call that named the card is running

    def mark(self, tensor):
        if tensor.dtype == torch.bfloat16 and self.capability < (8, 0):
            raise RuntimeError(f"a {self.name} has no native bfloat16")
        if not on_card(tensor):
            storage = tensor.untyped_storage()
            if self.allocated + storage.nbytes() > self.memory:
                raise torch.OutOfMemoryError("CUDA out of memory")
            self.allocate(storage.nbytes())
            storage.on_card = weakref.finalize(storage, self.allocate, -storage.nbytes())
        return tensor

    def allocate(self, byte_count):
        self.allocated += byte_count
        self.peak = max(self.peak, self.allocated)


def on_card(tensor):
    return hasattr(tensor.untyped_storage(), "on_card")


def names_the_card(device):
    return isinstance(device, str | torch.device) and (str(device).startswith("cuda") or device == STAND_IN)


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def calling_module():
    """That of the code which made the call that is being intercepted."""
    frame = sys._getframe(1)
    while frame.f_globals.get("__name__") == __name__ or frame.f_code.co_name.endswith("torch_function__"):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


def called_by_torch():
    return calling_module().partition(".")[0] == "torch"


class Operators(TorchDispatchMode):
    """Sees every kernel, in the backward pass too."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = self.run(func, args, kwargs or {})
        outputs = list(tensors_in([result]))
        if not func.is_view and func.overloadpacket not in NO_KERNEL and any(map(on_card, outputs)):
            inputs = [] if func.overloadpacket is aten.embedding else tensors_in(args)
            self.card.kernels += 1
            self.card.traffic += sum(tensor.nbytes for tensor in (*inputs, *outputs))
        return result

    def run(self, func, args, kwargs):
        card, operator = self.card, func.overloadpacket
        inputs = list(tensors_in([*args, *kwargs.values()]))
        any_on_card = any(map(on_card, inputs))
        if operator is aten.copy_:
            card.reads += on_card(args[1]) and not on_card(args[0])
            card.uploads += on_card(args[0]) and not on_card(args[1])
            return func(*args, **kwargs)

        if operator in INDEXING and on_card(args[0]):  # indices may come from the host
            card.reads += any(index.dtype == torch.bool and on_card(index) for index in tensors_in(args[1]))
            card.uploads += not all(map(on_card, tensors_in(args[1])))
            inputs = list(tensors_in([args[0], *args[2:]]))
        if any_on_card:
            # A single number on the host may join in, but may not be written to.
            written = inputs[0] if func._schema.is_mutable else None
            if any(not on_card(each) and each.numel() and (each.ndim or each is written) for each in inputs):
                raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu: {func}")
            card.reads += operator in READING

        # In the backward pass torch makes new tensors without going through Python.
        stays = any_on_card or card.making or (not inputs and torch._C._current_graph_task_id() != -1)
        generator = kwargs.get("generator")
        if generator is not None and stays != (generator._cdata in card.generators):
            raise RuntimeError(f"Expected a generator on the same device as the tensor: {func}")
        result = func(*args, **kwargs)
        if stays:
            for tensor in tensors_in([result]):
                card.mark(tensor)
        return result


class Functions(TorchFunctionMode):
    """Sees calls from Python, which is where a device is named or asked for."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        marked = bool(args) and isinstance(args[0], torch.Tensor) and on_card(args[0])
        if name == "__get__" and marked:
            answers = {"device": STAND_IN} if called_by_torch() else {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if func.__self__.__name__ in answers:
                return answers[func.__self__.__name__]
        if name in ("numpy", "__array__") and marked:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "tolist":
            self.card.reads += marked
        if name == "pin_memory":
            pinned = args[0].clone()
            pinned.untyped_storage().pinned = True
            return pinned
        if name == "cpu":
            return self.move(args[0], "cpu")
        if name == "to":
            return self.move(*args, **kwargs)
        if names_the_card(kwargs.get("device")):
            self.card.uploads += name == "tensor"
            self.card.making = True
            try:
                return self.card.mark(func(*args, **kwargs | {"device": "cpu"}))
            finally:
                self.card.making = False
        return func(*args, **kwargs)

    def move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        to_card = names_the_card(device)
        # torch's C++ reports the true device, and its Python code may then "move" a tensor there.
        by_mistake = not to_card and called_by_torch() and calling_module() != "torch.nn.modules.module"
        if device is None or by_mistake or to_card == on_card(tensor):
            return tensor.to(None if to_card else device, dtype, copy=copy)
        moved = tensor.to(dtype or tensor.dtype, copy=True)
        if to_card:
            self.card.uploads += not (non_blocking and hasattr(tensor.untyped_storage(), "pinned"))
            return self.card.mark(moved)
        self.card.reads += 1
        moved.untyped_storage().on_card()  # which gives the card its memory back
        del moved.untyped_storage().on_card
        return moved


def torch_cuda(card):
    """What replaces torch's functions, by their path."""

    def on_cpu(function):
        return lambda device="cuda", *args, **kwargs: function(
            "cpu" if names_the_card(device) else device, *args, **kwargs
        )

    def generator(device="cpu", real=torch.Generator):
        made = real()
        if names_the_card(device):
            card.generators[made._cdata] = made
        return made

    def synchronize(device=None):
        card.reads += 1

    def cannot_compile(*args, **kwargs):
        raise RuntimeError("the simulated card cannot compile")

    return {
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.device": lambda device: nullcontext(),
        "torch.cuda.get_device_name": lambda device=None: f"simulated {card.name}",
        "torch.cuda.get_device_capability": lambda device=None: card.capability,
        "torch.cuda.is_bf16_supported": lambda including_emulation=True: (
            including_emulation or card.capability >= (8, 0)
        ),
        "torch.cuda.mem_get_info": lambda device=None: (int(card.memory - card.allocated), int(card.memory)),
        "torch.cuda.memory_allocated": lambda device=None: card.allocated,
        "torch.cuda.memory_reserved": lambda device=None: card.allocated,
        "torch.cuda.max_memory_allocated": lambda device=None: card.peak,
        "torch.cuda.manual_seed": torch.default_generator.manual_seed,
        "torch.accelerator.synchronize": synchronize,
        "torch.random.fork_rng": lambda devices=None, real=torch.random.fork_rng, **_: real(devices=[]),
        "torch.is_autocast_enabled": on_cpu(torch.is_autocast_enabled),
        "torch.get_autocast_dtype": on_cpu(torch.get_autocast_dtype),
        "torch.autocast": on_cpu(torch.autocast),
        "torch.amp.GradScaler": on_cpu(torch.amp.GradScaler),
        "torch.Generator": generator,
        "torch.compile": cannot_compile,
    }


def unless_called_by_torch(simulated, real):
    if not isinstance(real, type):
        return lambda *args, **kwargs: (real if called_by_torch() else simulated)(*args, **kwargs)

    class StandsForAClass(type):  # so that annotations and isinstance go on working
        def __call__(cls, *args, **kwargs):
            return (real if called_by_torch() else simulated)(*args, **kwargs)

        def __instancecheck__(cls, value):
            return isinstance(value, real)

    return StandsForAClass(real.__name__, (), {})


@contextmanager
def simulated_gpu(profile):
    import torch._dynamo  # noqa: F401 (optimizers import it, and it must not see the replacements)

    card = Card(profile, *PROFILES[profile])
    with ExitStack() as stack:
        for path, simulated in torch_cuda(card).items():
            module, _, name = path.rpartition(".")
            stack.enter_context(patch(path, unless_called_by_torch(simulated, getattr(sys.modules[module], name))))
        with Functions(card), Operators(card):
            yield card
