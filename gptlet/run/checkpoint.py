"""The checkpoint, state.safetensors: the latest weights, the optimizer's state, and whatever else train.py tracks."""

import json
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from gptlet.errors import Error, brief, require
from gptlet.files import replacing
from gptlet.run.folder import CHECKPOINT, RUN_FORMAT, WAY_OUT, State, unless_damaged
from gptlet.run.weights import named_weights
from gptlet.runtime import device_of
from gptlet.terminal import note

CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict}


class Checkpoint:
    """Saves and restores training. Optimizer state is stored by weight name, so the weights may be reordered."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, others: dict[str, Any]) -> None:
        self.model, self.others = model, others
        self.optimizers: list[Optimizer] = list(getattr(optimizer, "optimizers", [optimizer]))  # a Combined has several
        self.groups = [group for each in self.optimizers for group in each.param_groups]
        self.groups_as_made = [dict(group) for group in self.groups]

    def _owners(self) -> dict[str, tuple[Optimizer, dict[str, Any], Tensor]]:
        """Each trained weight by name, with its optimizer and its group."""
        names = {weight: name for name, weight in self.model.named_parameters()}
        owners: dict[str, tuple[Optimizer, dict[str, Any], Tensor]] = {}
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for weight in group["params"]:
                    owners[names.get(weight, f"#{len(owners)}")] = (optimizer, group, weight)
        return owners

    def save(self, folder: Path, state: State) -> None:
        tensors = {f"model/{name}": weight for name, weight in named_weights(self.model).items()}
        weights: dict[str, Any] = {}  # for each weight: its optimizer's class, and any state that is not a tensor
        for name, (optimizer, _, weight) in self._owners().items():
            values = optimizer.state.get(weight, {}).items()
            tensors |= {f"optimizer/{name}/{key}": value for key, value in values if isinstance(value, Tensor)}
            weights[name] = [type(optimizer).__name__, {k: v for k, v in values if not isinstance(v, Tensor)}]
        # Some optimizers keep counts in their groups. Only values that training changed are saved, so edits apply.
        groups = [
            {key: value for key, value in now.items() if key not in ("lr", "peak_lr") and value is not made.get(key)}
            for now, made in zip(self.groups, self.groups_as_made, strict=True)
        ]
        shared = [{key: value for key, value in each.state.items() if isinstance(key, str)} for each in self.optimizers]
        others = {name: other.state_dict() for name, other in self.others.items()}
        rest = to_json({"weights": weights, "groups": groups, "shared": shared, "others": others}, tensors)

        tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        metadata = {"checksum": str(sum(map(_crc, tensors.values()))), "format_version": str(RUN_FORMAT)}
        metadata |= {key: json.dumps(value) for key, value in (asdict(state) | {"rest": rest}).items()}
        save_tensors(tensors, folder / CHECKPOINT, metadata)

    @torch.no_grad()
    def restore(self, folder: Path, metadata: dict[str, str]) -> None:
        path = folder / CHECKPOINT
        weights = {f"model/{name}": weight for name, weight in named_weights(self.model).items()}
        tensors, checksum, device = {}, 0, device_of(self.model)
        # With pread, unlike mmap, what has been read does not stay in memory twice.
        with unless_damaged(path, WAY_OUT), safe_open(path, "pt", backend="pread") as file:
            shapes = {key: file.get_slice(key).get_shape() for key in file.keys() if key.startswith("model/")}
            if shapes != {key: list(weight.shape) for key, weight in weights.items()}:
                raise Error(f"{path} has other weights than the model's code makes. Restore that, or use a new --out.")
            for key in file.keys():
                tensor = file.get_tensor(key)
                checksum += _crc(tensor)
                if key in weights:
                    weights[key].copy_(tensor)
                else:
                    tensors[key] = tensor.to(device, copy=True)
            require(str(checksum) == metadata["checksum"], f"{path} is damaged (its checksum is wrong). {WAY_OUT}")
            rest = from_json(json.loads(metadata["rest"]), tensors)
        self._restore_optimizers(tensors, rest)
        for name, other in self.others.items():
            if name in rest["others"]:
                other.load_state_dict(rest["others"][name])
            else:
                note(f"The checkpoint has no {name}, so that starts afresh.")

    def _restore_optimizers(self, tensors: dict[str, Tensor], rest: dict[str, Any]) -> None:
        states = {name: values for name, (_, values) in rest["weights"].items()}
        for key, tensor in tensors.items():
            if key.startswith("optimizer/"):
                _, name, entry = key.split("/", 2)
                states[name][entry] = tensor
        for name, (optimizer, group, weight) in self._owners().items():
            if not (state := states.get(name)):
                continue
            theirs, ours = rest["weights"][name][0], type(optimizer).__name__
            require(theirs == ours, f"{theirs} trained {name} so far, not {ours}. Restore that, or use --init.")
            if isinstance(state.get("step"), Tensor) and not (group.get("fused") or group.get("capturable")):
                state["step"] = state["step"].cpu()  # as torch keeps it
            optimizer.state[weight] = state
        if (len(rest["groups"]), len(rest["shared"])) == (len(self.groups), len(self.optimizers)):
            for group, values in zip(self.groups, rest["groups"], strict=True):
                group.update(values)
            for optimizer, values in zip(self.optimizers, rest["shared"], strict=True):
                optimizer.state.update(values)


def _crc(tensor: Tensor) -> int:
    return zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data)  # as bytes, since numpy has no bfloat16


def to_json(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Convert a state dict to JSON, with no pickling. Each tensor moves to `tensors`, and is replaced by its key."""
    if isinstance(value, Tensor):
        key = f"nested/{len(tensors)}"
        tensors[key] = value.clone()  # it may share memory with another
        return {"tensor": key}
    for name, kind in CONTAINERS.items():
        if isinstance(value, kind):
            return {name: [to_json(each, tensors) for each in (value.items() if kind is dict else value)]}
    return value.item() if hasattr(value, "item") else value  # numpy's numbers are not JSON's


def from_json(value: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    [(name, content)] = value.items()
    return tensors[content] if name == "tensor" else CONTAINERS[name](from_json(each, tensors) for each in content)


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            save_file({k: v.detach().cpu().contiguous() for k, v in tensors.items()}, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"could not be written: {brief(error)}") from error
        draft.chmod(mode)  # safetensors leaves its files readable by their owner alone
