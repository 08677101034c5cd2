"""Log to Weights & Biases in a way that can never cost a run."""

import html
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gptlet.errors import brief
from gptlet.terminal import note
from gptlet.text.remote import without_secrets

TIMEOUT = 10  # seconds, to start and to finish


def in_sweep() -> bool:
    return bool(os.environ.get("WANDB_SWEEP_ID"))


@contextmanager
def _command_without_secrets() -> Iterator[None]:
    """wandb records the command line."""
    command = sys.argv
    sys.argv = [without_secrets(word) for word in command]
    try:
        yield
    finally:
        sys.argv = command


class WandbLog:
    def __init__(
        self, project: str | None, run_id: str, config: dict[str, Any], folder: Path, sample: Callable[[], str]
    ) -> None:
        self.run: Any = None
        self.working = False
        self.sample = sample
        self.logged_at = self.sampled_at = self.sample_seconds = 0.0
        self.row_count = 0
        with self._optional(), _command_without_secrets():
            self._start(project, run_id, config, folder)

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # wandb exits if its helper process has died
            note(f"wandb failed ({brief(error)}). The run is not affected, and metrics.jsonl has every step.")
            self.working = False

    def _start(self, project: str | None, run_id: str, config: dict[str, Any], folder: Path) -> None:
        import wandb

        def init(offline: bool) -> Any:
            mode: Any = {"mode": "offline"} if offline else {"resume": "allow"}
            if not in_sweep():  # whose agent names the project and the run
                mode |= {"project": project, "id": run_id}
            return wandb.init(
                name=os.environ.get("WANDB_NAME") or folder.name,
                dir=os.environ.get("WANDB_DIR") or folder,
                config=config,
                reinit="create_new",  # the calling program may have a run of its own
                settings=wandb.Settings(init_timeout=TIMEOUT, finish_timeout=TIMEOUT, console="off", silent=True),
                **mode,
            )

        settings = wandb.setup().settings
        if settings.mode == "disabled":
            return
        if settings.mode in ("offline", "dryrun"):
            why = "it is set to"
        elif wandb.run is None and not wandb.login(prompt=False, verify=False):  # it says no while a run is open
            why = "it has no key (see wandb login)"
        elif not _answers(settings.base_url):
            why = "the service does not answer"
        else:
            try:
                self.run = init(offline=False)
                note(f"wandb: {self.run.url}")
            except wandb.Error as error:
                why = f"it could not start online ({brief(error)})"
                # The id stays taken until a teardown, which would also end the calling program's runs.
                if wandb.run or getattr(wandb.setup(), "most_recent_active_run", None):
                    run_id += "-offline"
                else:
                    with suppress(SystemExit):
                        wandb.teardown()
        if self.run is None:
            self.run = init(offline=True)
            note(f"wandb logs offline, as {why}. To upload: wandb sync {shlex.quote(str(Path(self.run.dir).parent))}")
        # wandb drops rows whose own step goes back, as ours can on resume. So ours is a field.
        self.run.define_metric("*", step_metric="step")
        self.working = True

    def log(self, rows: list[dict[str, Any]]) -> None:
        """Send the first 100 rows, then one a second, and every evaluation."""
        for row in rows:
            self.row_count += 1
            if self.working and (self.row_count <= 100 or "val_loss" in row or row["seconds"] >= self.logged_at + 1):
                self.logged_at = row["seconds"]
                with self._optional():
                    self.run.log(row)
        row = rows[-1]
        due = "val_loss" in row or row["seconds"] >= self.sampled_at + 60
        if self.working and due and row["seconds"] >= self.sampled_at + 50 * self.sample_seconds:
            started = time.perf_counter()
            self.log_sample(row["step"])
            self.sampled_at, self.sample_seconds = row["seconds"], time.perf_counter() - started

    def log_sample(self, step: int) -> None:
        if self.working:
            with self._optional():
                import wandb

                # Not a Table, which blocks when the service is away.
                page = f'<pre style="white-space: pre-wrap">{html.escape(self.sample())}</pre>'
                self.run.log({"step": step, "sample": wandb.Html(page, data_is_not_path=True)})

    def finish(self, exit_code: int) -> None:
        if self.run:
            with self._optional():
                self.run.finish(exit_code)


def _answers(url: str) -> bool:
    """wandb would go on trying for longer than its own time limit."""
    import requests

    try:
        return requests.post(f"{url}/graphql", json={"query": "{__typename}"}, timeout=3).status_code < 500
    except requests.RequestException:
        return False
