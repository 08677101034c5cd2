"""state.safetensors: all that a run needs to go on. There is no random state or loader position,
since a step is a pure function of the seed and its number."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from gptlet.errors import Error, brief
from gptlet.model.folder import open_tensors, save_tensors
from gptlet.model.gpt import GPT

STATE = "state.safetensors"
WAY_OUT = "The model beside it is untouched: to train on from that, give its folder to --init."


@dataclass
class State:
    step: int = 0
    seconds: float = 0.0  # the budget's clock
    finished: bool = False
    # The schedule runs over a stretch: from this step and time to the end of this budget.
    stretch_step: int = 0
    stretch_seconds: float = 0.0
    budget: dict[str, float] = field(default_factory=dict)
    loss_scale: dict[str, Any] = field(default_factory=dict)
    # This step's row of metrics, for as long as it waits for its evaluation.
    owed_row: dict[str, Any] | None = None


def save_state(folder: Path, state: State, model: GPT, optimizers: Sequence[Optimizer]) -> None:
    tensors = {f"model/{name}": weight for name, weight in model.state_dict().items()}
    for name, weight in model.named_parameters():
        for optimizer in optimizers:
            tensors |= {f"optimizer/{name}/{k}": v for k, v in optimizer.state.get(weight, {}).items()}
    tensors = {key: tensor.cpu() for key, tensor in tensors.items()}
    metadata = asdict(state) | {"checksum": sum(zlib.crc32(tensor.numpy()) for tensor in tensors.values())}
    save_tensors(tensors, folder / STATE, {key: json.dumps(value) for key, value in metadata.items()})


def read_state(folder: Path) -> State:
    with open_tensors(folder / STATE, WAY_OUT) as file:
        metadata = file.metadata() or {}
    try:
        return State(**{key: json.loads(metadata[key]) for key in asdict(State())})
    except (KeyError, ValueError) as error:
        raise Error(f"{folder / STATE} is damaged ({brief(error)}). {WAY_OUT}") from error


@torch.no_grad()
def load_state(folder: Path, model: GPT, optimizers: Sequence[Optimizer]) -> None:
    checksums = []

    def tensor(key: str) -> torch.Tensor:
        # The file is mapped anew for each tensor, so that no more than one is in memory twice.
        with open_tensors(folder / STATE, WAY_OUT) as file:
            stored = file.get_tensor(key)
        checksums.append(zlib.crc32(stored.numpy()))
        return stored

    with open_tensors(folder / STATE, WAY_OUT) as file:
        keys, checksum = file.keys(), file.metadata().get("checksum")
        shapes = {key: tuple(file.get_slice(key).get_shape()) for key in keys if key.startswith("model/")}
    if shapes != {f"model/{name}": tuple(weight.shape) for name, weight in model.state_dict().items()}:
        raise Error(f"{folder / STATE} does not fit the model's code. Restore that code, or use a new --out.")
    for name, weight in model.state_dict().items():
        weight.copy_(tensor(f"model/{name}"))
    owner = {weight: each for each in optimizers for group in each.param_groups for weight in group["params"]}
    for name, weight in model.named_parameters():
        for key in keys:
            if key.startswith(f"optimizer/{name}/"):
                owner[weight].state[weight][key.rpartition("/")[2]] = tensor(key).to(weight.device, copy=True)
    if str(sum(checksums)) != checksum:
        raise Error(f"{folder / STATE} is damaged (its checksum is wrong). {WAY_OUT}")
