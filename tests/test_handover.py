"""The trainer stands alone. toolbox/test_handover.py deletes the toolbox, and compares."""

from pathlib import Path

from clones import Script
from helpers import saved_step


def test_the_jobs_on_the_trainers_list_import_neither_the_toolbox_nor_its_libraries():
    result = Script("tests/trainer_jobs.py").finish()
    assert result.status == 0, result.err
    assert [saved_step(run) for run in ("base", "tuned", "from-python")] == [12, 3, 3]
    modules = Path("modules.txt").read_text().split()
    assert "gptlet.model.gpt" in modules
    assert [name for name in modules if name.startswith(("gptlet.toolbox", "transformers", "datasets", "wandb"))] == []
