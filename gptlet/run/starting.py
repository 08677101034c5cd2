"""What a run writes before its first step, whether it is new or resumed."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gptlet import __version__
from gptlet.files import replacing
from gptlet.formats.hub import is_local
from gptlet.formats.tokenizer_files import save_tokenizer
from gptlet.run.code import Code, write_copy
from gptlet.run.folder import METRICS, SAMPLES, State, remember_as_last, truncate_rows, write_run
from gptlet.run.plan import Plan
from gptlet.settings import Settings
from gptlet.text.in_memory import DOCUMENTS, is_from_memory
from gptlet.text.sources import absolute


def write_start(folder: Path, plan: Plan, state: State, code: Code, device: str) -> None:
    if not plan.state:  # of a run that never took a step
        for name in ("config.json", "model.safetensors", "state.safetensors", METRICS, SAMPLES):
            (folder / name).unlink(missing_ok=True)
    settings = _with_absolute_paths(plan.settings)
    if any(map(is_from_memory, plan.settings.text)):
        with replacing(folder / DOCUMENTS) as draft:
            shutil.copyfile(plan.settings.text[0], draft)
            draft.chmod(0o600)
        settings["text"] = (absolute(str(folder / DOCUMENTS)),)
    write_run(folder, settings, plan.metadata | {"device": device, "version": __version__})
    write_copy(code, folder, state.step)
    truncate_rows(folder, METRICS, state.step - 1 if state.pending_eval else state.step)
    if (folder / SAMPLES).exists():
        truncate_rows(folder, SAMPLES, state.step)
    save_tokenizer(plan.tokenizer, folder)
    remember_as_last(folder)


def _with_absolute_paths(settings: Settings) -> dict[str, Any]:
    values = asdict(settings)
    for name in ("text", "val"):
        values[name] = tuple(map(absolute, values[name]))
    for name in ("init", "tokenizer"):
        if values[name] not in (None, "auto", "bytes") and is_local(values[name]):
            values[name] = absolute(values[name])
    return values
