"""Muon for the blocks' matrices and AdamW for the rest, or AdamW for all."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gptlet.model.gpt import GPT
from gptlet.training.settings import Settings


def orthogonalize(x: Tensor) -> Tensor:
    """Bring every singular value of (matrices, rows, columns) near 1, by Newton-Schulz steps."""
    tall = x.shape[1] > x.shape[2]
    if tall:
        x = x.mT  # so that the Gram matrix is the small one
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    a, b, c = 3.4445, -4.775, 2.0315
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(Optimizer):
    """Nesterov momentum whose update is orthogonalized (Jordan et al., 2024).

    torch's own Muon takes one matrix at a time and always uses bfloat16, which most CPUs only
    emulate. A group here is one batch of equal shapes, each weight cut into `parts` matrices.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **defaults: float) -> None:
        super().__init__(groups, defaults)
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, lr, beta = group["params"], group["lr"], group["momentum"]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
            momenta = [self.state[weight]["momentum"] for weight in weights]
            grads = [weight.grad for weight in weights]
            torch._foreach_lerp_(momenta, grads, 1 - beta)
            ahead = torch.stack(torch._foreach_lerp(grads, momenta, beta))  # (weights, out, in)

            n_out, n_in = ahead.shape[1] // group["parts"], ahead.shape[2]
            updates = orthogonalize(ahead.view(-1, n_out, n_in).to(self.dtype))
            updates = updates.reshape(ahead.shape).to(ahead.dtype).contiguous()
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
            scale = math.sqrt(max(1, n_out / n_in))
            torch._foreach_add_(weights, updates.unbind(), alpha=-lr * scale)


def make_optimizers(model: GPT, settings: Settings, dtype: torch.dtype) -> list[Optimizer]:
    """Each group's `peak_lr` is the rate that the schedule scales."""
    by_role: dict[str, list[Tensor]] = defaultdict(list)
    matrices, vectors = [], []
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            vectors.append(weight)
        elif name.startswith("h.") and settings.optimizer == "muon":
            by_role[name.split(".", 2)[2]].append(weight)
        elif name not in ("wte.weight", "wpe.weight"):  # these have groups of their own
            matrices.append(weight)

    position_lr = settings.lr if settings.position_lr is None else settings.position_lr
    token_decay = settings.weight_decay if settings.embedding_decay is None else settings.embedding_decay
    adamw = torch.optim.AdamW(
        [
            {"params": [model.wte.weight], "peak_lr": settings.lr, "weight_decay": token_decay},
            {"params": [model.wpe.weight], "peak_lr": position_lr, "weight_decay": settings.weight_decay},
            {"params": matrices, "peak_lr": settings.lr, "weight_decay": settings.weight_decay},
            {"params": vectors, "peak_lr": settings.lr, "weight_decay": 0.0},
        ],
        betas=(settings.beta1, settings.beta2),
        fused=True,
    )
    if not by_role:
        return [adamw]
    muon = Muon(
        # c_attn holds three matrices, those of q, k and v.
        [{"params": same, "parts": 3 if "c_attn" in role else 1} for role, same in by_role.items()],
        dtype=torch.bfloat16 if dtype == torch.bfloat16 else torch.float32,
        lr=settings.muon_lr,
        peak_lr=settings.muon_lr,
        momentum=settings.muon_momentum,
        weight_decay=settings.weight_decay,
    )
    return [adamw, muon]
