"""gptlet runs"""

import json
import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from gptlet.errors import require
from gptlet.files import RUNS, is_empty, user_path
from gptlet.settings import option
from gptlet.terminal import note, show

WORDS = "run"  # the field that takes the bare words


@dataclass(frozen=True)
class Flags:
    """Put runs side by side: what differs among them, their kept models' figures, and the mean of those over seeds."""

    run: tuple[str, ...] = ()
    """Run folders, or a folder that holds some. Unset: all under runs/."""
    plot: str = option()
    """Draw their loss curves into this picture (.png, .svg or .pdf)."""
    json: bool = False
    """Print a line of JSON for each run."""


def _runs_in(folder: Path) -> list[Path]:
    """The folder itself, unless it only holds runs. Of those, book-2 comes before book-10."""
    if (folder / "run.toml").exists() or not (folder == RUNS or any(folder.glob("*/run.toml"))):
        return [folder]
    children = [child for child in folder.glob("[!.]*") if child.is_dir() and not is_empty(child)]
    return sorted(children, key=lambda child: re.sub(r"\d+", lambda digits: digits[0].zfill(20), child.name))


def run(flags: Flags) -> None:
    require(
        flags.plot is None or Path(flags.plot).suffix.lower() in (".png", ".svg", ".pdf"),
        f"--plot must end in .png, .svg or .pdf, and {flags.plot} does not.",
    )
    named = [user_path(name) for name in flags.run] or [RUNS]
    folders = list(dict.fromkeys(each for folder in named for each in _runs_in(folder)))
    require(folders, "there is no run under runs/. Train one, or name the folders to compare.")
    from gptlet.run.compare import compare
    from gptlet.run.plot import plot_runs
    from gptlet.run.runs_table import as_table

    summaries = compare(folders)
    if flags.json:
        for summary in summaries:
            show(json.dumps(asdict(summary), default=str))
    else:
        show(as_table(summaries, shutil.get_terminal_size().columns))
    if flags.plot:
        readable = [Path(each.run) for each in summaries if not each.error]
        require(readable, "there is no run to draw. Name a run folder.")
        plot_runs(readable, user_path(flags.plot))
        note(f"Drew {flags.plot}.")
