"""What a calling program may have set in torch."""

from contextlib import contextmanager

import torch


def torch_state():
    def read(setting):
        try:
            return setting()
        except RuntimeError:  # torch refuses to read its older settings once the newer ones disagree with them
            return "refused"

    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    older = [read(torch.get_float32_matmul_precision), read(lambda: cuda.allow_tf32)]
    modes = [torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()]
    defaults = [torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads()]
    return [*older, cuda.fp32_precision, cpu.fp32_precision, *modes, *defaults, torch.get_rng_state().tolist()]


@contextmanager
def setting(change):
    change()
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
        for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
            backend.fp32_precision = "none"


CALLERS = {
    "nothing": lambda: setting(lambda: None),
    "medium": lambda: setting(lambda: torch.set_float32_matmul_precision("medium")),
    "allow_tf32": lambda: setting(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True)),
    "tf32": lambda: setting(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")),
    "tf32 everywhere": lambda: setting(lambda: setattr(torch.backends, "fp32_precision", "tf32")),
    "float64": lambda: setting(lambda: torch.set_default_dtype(torch.float64)),
    "a default device": lambda: torch.device("meta"),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
}
