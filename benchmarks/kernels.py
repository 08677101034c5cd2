"""Where the time of a training step goes, by torch's profiler."""

from collections import Counter

import torch
from torch.profiler import profile

from benchmarks.common import GPT2, print_table
from benchmarks.training import shape
from gptlet.commands import keep_freed_memory
from gptlet.model.gpt import GPT
from gptlet.runtime import Runtime, choose_dtype

KINDS = {  # and what the names of their operators hold
    "Attention": ("attention",),
    "Matrix products": ("::mm", "::addmm"),
    "Filling new memory": ("fill_", "copy_"),
    "The loss": ("softmax", "nll_loss"),
    "GELU": ("gelu",),
    "AdamW": ("adamw",),
}


def report(device: torch.device) -> None:
    keep_freed_memory()  # as train.py does
    (batch, context, _), runtime = shape(device), Runtime(device, choose_dtype("auto", device))
    model, ids = GPT(GPT2).to(device), torch.randint(GPT2.vocab_size, (batch, context), device=device)
    adamw = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for _ in range(2):  # the first step also makes the optimizer's tensors
        with profile() as profiler:
            with runtime.autocast:
                loss = model(ids, targets=ids)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            adamw.step()
            adamw.zero_grad()
            runtime.synchronize()

    times: Counter[str] = Counter()
    for event in profiler.key_averages():
        if event.key.startswith("aten::"):
            kind = next((kind for kind, parts in KINDS.items() if any(part in event.key for part in parts)), "The rest")
            times[kind] += event.self_cpu_time_total if device.type == "cpu" else event.self_device_time_total
    kinds, shares = zip(*((kind, f"{time / times.total():.0%}") for kind, time in times.most_common()), strict=True)
    print_table(f"An eager training step of {batch} x {context} tokens", kinds, [shares])
