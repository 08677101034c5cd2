"""How far a run has come. There is no random state or loader position: a step follows from the seed and its number."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gptlet.errors import Error, brief
from gptlet.formats.tensors import read_metadata

CHECKPOINT = "state.safetensors"
WAY_OUT = "The model beside it is untouched: to train on from that, give its folder to --init."
STORED_AS = {"pending_eval": "owed_row"}  # in run folder format 1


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
    pending_eval: dict[str, Any] | None = None  # this step's row of metrics, until it has its validation loss

    def as_metadata(self) -> dict[str, str]:
        return {STORED_AS.get(key, key): json.dumps(value) for key, value in asdict(self).items()}


def read_state(folder: Path) -> State:
    metadata = read_metadata(folder / CHECKPOINT, WAY_OUT)
    try:
        return State(**{key: json.loads(metadata[STORED_AS.get(key, key)]) for key in asdict(State())})
    except (KeyError, ValueError) as error:
        raise Error(f"{folder / CHECKPOINT} is damaged ({brief(error)}). {WAY_OUT}") from error
