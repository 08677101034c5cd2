"""The optimizer: Muon for the blocks' matrices and AdamW for the other weights, or AdamW for all."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from gptlet.settings import Settings


def make_optimizer(model: nn.Module, settings: Settings, dtype: torch.dtype) -> Optimizer:
    """Sort the weights into parameter groups. Each gets its peak learning rate, which `train_step` scales."""
    tokens, positions, matrices, vectors, with_own_lr = [], [], [], [], []
    for_muon = defaultdict(list)  # by shape, and by the number of matrices stacked in the weight
    for name, weight in model.named_parameters():
        if hasattr(weight, "lr"):  # give a weight this attribute, and it has a learning rate of its own
            with_own_lr.append({"params": [weight], "lr": weight.lr, "weight_decay": 0.0})
        elif weight.ndim < 2:
            vectors.append(weight)
        elif name == "wte.weight":
            tokens.append(weight.requires_grad_(False) if settings.freeze_embeddings else weight)
        elif name == "wpe.weight":
            positions.append(weight)
        elif name.startswith("h.") and weight.ndim == 2 and settings.optimizer == "muon":
            holds_qkv = "c_attn" in name and len(weight) == 3 * weight.shape[1]
            for_muon[weight.shape, 3 if holds_qkv else 1].append(weight)
        else:
            matrices.append(weight)

    token_decay = settings.weight_decay if settings.embedding_decay is None else settings.embedding_decay
    position_lr = settings.lr if settings.position_lr is None else settings.position_lr
    groups: list[dict[str, Any]] = [
        {"params": tokens, "weight_decay": token_decay},
        {"params": positions, "lr": position_lr},
        {"params": matrices},
        {"params": vectors, "weight_decay": 0.0},
        *with_own_lr,
    ]
    betas = (settings.beta1, settings.beta2)
    adamw = AdamW(groups, lr=settings.lr, betas=betas, weight_decay=settings.weight_decay, fused=True)
    if not for_muon:
        return adamw
    matrices_are_on_a_cpu = next(model.parameters()).is_cpu  # a CPU only emulates float16, which is slow
    muon = Muon(
        [{"params": weights, "parts": parts} for (_, parts), weights in for_muon.items()],
        dtype=torch.float32 if dtype == torch.float16 and matrices_are_on_a_cpu else dtype,
        lr=settings.muon_lr,
        momentum=settings.muon_momentum,
        weight_decay=settings.weight_decay,
    )
    return Combined(adamw, muon)


def orthogonalize(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Bring every singular value of (matrices, rows, columns) near 1, by Newton-Schulz steps in `dtype`."""
    tall = x.shape[1] > x.shape[2]
    if tall:
        x = x.mT  # so that x @ x.mT is as small as possible
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    x = x.to(dtype)  # only now, since a small gradient would be zero in float16
    a, b, c = 3.4445, -4.775, 2.0315
    for _ in range(5):  # fewer iterations are quicker, but lose as much in learning as they save in time
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b gram + c gram²
        x = torch.baddbmm(x, polynomial, x, beta=a)  # a x + polynomial x
    return x.mT if tall else x


class Muon(Optimizer):
    """Muon (Jordan et al., 2024): Nesterov momentum, with each matrix's update orthogonalized.

    A few singular values dominate a gradient matrix. Orthogonalizing makes them all about 1, and learning is faster.
    torch's own Muon takes one matrix at a time and always uses bfloat16, which most CPUs only emulate.
    Here a group is one batch of equally shaped weights, each cut into `parts` matrices (3 for Q, K and V).
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **defaults: float) -> None:
        super().__init__(groups, defaults)
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            for weight in weights:
                if "momentum" not in self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
            momenta = [self.state[weight]["momentum"] for weight in weights]
            grads = [weight.grad for weight in weights]
            lr, beta = group["lr"], group["momentum"]
            torch._foreach_lerp_(momenta, grads, 1 - beta)  # momentum = beta * momentum + (1 - beta) * grad
            nesterov = torch.stack(torch._foreach_lerp(grads, momenta, beta))  # (weights, out, in)

            n_out, n_in = nesterov.shape[1] // group["parts"], nesterov.shape[2]
            updates = orthogonalize(nesterov.view(-1, n_out, n_in), self.dtype)
            updates = updates.reshape(nesterov.shape).to(nesterov.dtype).contiguous()
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
            scale = math.sqrt(max(1, n_out / n_in))
            torch._foreach_add_(weights, updates.unbind(), alpha=-lr * scale)


class Combined(Optimizer):
    """Several optimizers, each with its own weights, that step as one."""

    def __init__(self, *optimizers: Optimizer) -> None:
        super().__init__([group for each in optimizers for group in each.param_groups], defaults={})
        self.optimizers = optimizers

    def step(self) -> None:  # type: ignore[override]
        for optimizer in self.optimizers:
            optimizer.step()
