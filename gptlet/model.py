"""gptlet/model is a link to model/. Python imports this file only in a clone that has no links, as on Windows."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[1] / "model")]  # where to find gptlet.model.gpt and the others
