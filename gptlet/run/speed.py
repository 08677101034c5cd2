"""How fast this machine trains a model of some shape and, on a CPU, with which matrix products."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from gptlet.fast.kernels import use_chunked_loss, use_fused_attention, use_onednn
from gptlet.fast.measuring import fastest
from gptlet.model.config import GPTConfig
from gptlet.model.gpt import GPT, initialize
from gptlet.runtime import Runtime, choose_dtype, matmul_flops, native_bfloat16, own_torch_state
from gptlet.settings import Settings
from gptlet.training.optimizer import make_optimizer
from gptlet.training.recipe import flops_per_token

CPU = torch.device("cpu")
ANY_RECIPE = Settings(lr=1e-4, muon_lr=1e-4, muon_momentum=0.9, beta1=0.9, beta2=0.9, weight_decay=0.1)


def peak_speed(settings: Settings, runtime: Runtime) -> float:
    """The FLOP/s that a wide model should reach: a share of what a large matrix product does."""
    on_cpu = runtime.device.type == "cpu"
    dtype = torch.float32 if on_cpu else choose_dtype(settings.precision, runtime.device)
    return (0.7 if on_cpu else 0.4) * matmul_flops(replace(runtime, dtype=dtype)) * runtime.world_size


def usual_matmul(settings: Settings) -> str:
    """Without a measurement. A narrow model's products are too small a part of its work to repay the casts."""
    return "bfloat16" if settings.precision == "auto" and settings.n_embd >= 256 and native_bfloat16(CPU) else "blas"


def _ways(settings: Settings) -> tuple[str, ...]:
    if settings.cpu_matmul:
        return (settings.cpu_matmul,)
    ways = [usual_matmul(settings), "blas"]
    ways += ["onednn"] * (torch.backends.mkldnn.is_available() and not settings.compile)
    ways += ["bfloat16"] * (settings.precision == "auto" and native_bfloat16(CPU))
    return tuple(dict.fromkeys(ways))


def _trial_step(config: GPTConfig, rows: int, optimizer_name: str, way: str) -> Callable[[], None]:
    runtime = Runtime(CPU, torch.bfloat16 if way == "bfloat16" else torch.float32)
    ids = torch.randint(config.vocab_size, (rows, config.context))

    @functools.cache  # so that nothing is built if the answer is known
    def built() -> tuple[GPT, torch.optim.Optimizer]:
        initialize(model := GPT(config))
        use_fused_attention(model)
        use_chunked_loss(model, onednn=way == "onednn")
        if way == "onednn":
            use_onednn(model)
        return model, make_optimizer(model, replace(ANY_RECIPE, optimizer=optimizer_name), runtime.dtype)  # type: ignore[arg-type]

    def step() -> None:
        model, optimizer = built()
        with runtime.autocast:
            loss = model(ids, ids)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


@dataclass
class Speedometer:
    """Call it with the settings of a shape, to get its FLOP/s."""

    runtime: Runtime
    vocab_size: int
    peak: float
    known: dict[str, tuple[str, float]] = field(default_factory=dict)

    def __call__(self, settings: Settings) -> float:
        return self.measure(settings)[1]

    def measure(self, settings: Settings) -> tuple[str | None, float]:
        """The fastest --cpu-matmul, and its FLOP/s."""
        guess = self.peak * settings.n_embd / (settings.n_embd + 96)  # a narrow model spends its time between products
        if self.runtime.device != CPU or not settings.minutes:
            return None, guess

        # One block of a bounded size stands for the model, so that the wait is short.
        width, context = min(settings.n_embd, 768), 32 if settings.n_embd < 128 else 64
        n_head = settings.n_head if width == settings.n_embd else 12
        config = settings.model_config(min(self.vocab_size, 4096))
        config = replace(config, n_layer=1, n_embd=width, n_head=n_head, context=context, dropout=0.0)
        rows = 16 if width <= 256 else 4
        # A wide model's real batches are large enough to hide Muon's work.
        optimizer = settings.optimizer or "muon" if width <= 256 and not settings.init else "adamw"
        question = f"training {config}, {rows} rows, {optimizer}"
        if question not in self.known:
            try:
                with own_torch_state(CPU):
                    steps = {way: _trial_step(config, rows, optimizer, way) for way in _ways(settings)}
                    way, seconds = fastest(question, steps)
            except Exception:  # an edited model may not run at that size. If it is broken, its real use will show that.
                return None, guess
            self.known[question] = way, self.runtime.world_size * rows * context * flops_per_token(config) / seconds
        return self.known[question]
