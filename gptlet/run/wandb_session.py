"""A connection to Weights & Biases that can never cost a run: it goes offline, gives up or waits a bounded time."""

import os
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gptlet.errors import brief
from gptlet.terminal import note
from gptlet.text.remote import without_secrets

TIMEOUT = 10  # seconds, to start and to finish, unless wandb's own settings say otherwise
UPLOAD_SPEED = 1e6  # bytes a second, for which finishing allows time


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


def _answers(url: str, timeout: float) -> bool:
    """wandb would go on trying for longer than its own time limit."""
    import requests

    try:
        return requests.post(f"{url}/graphql", json={"query": "{__typename}"}, timeout=timeout).status_code < 500
    except requests.RequestException:
        return False


class WandbSession:
    def __init__(self) -> None:
        self.run: Any = None
        self.working = False
        self.is_borrowed = False  # from the calling program, which will finish it
        self.uploads: list[threading.Thread] = []

    @contextmanager
    def optional(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # wandb exits if its helper process has died
            note(f"wandb failed ({brief(error)}). The run is not affected, and metrics.jsonl has every step.")
            self.working = False

    def start(self, project: str | None, run_id: str, config: dict[str, Any], folder: Path, upload_bytes: int) -> None:
        import wandb

        theirs = wandb.setup().settings
        if theirs.mode == "disabled":
            return
        timeouts = {"init_timeout": TIMEOUT, "finish_timeout": TIMEOUT + upload_bytes / UPLOAD_SPEED}
        timeouts |= {name: getattr(theirs, name) for name in timeouts if name in theirs.model_fields_set}
        self.finish_timeout = timeouts["finish_timeout"] or None  # to wandb, 0 is no limit

        open_run = wandb.run or wandb.setup().most_recent_active_run
        if open_run and open_run.id == run_id:  # a sweep's trial, whose own values are locked
            open_run.config.update({name: value for name, value in config.items() if name not in open_run.config})
            self.run, self.is_borrowed = open_run, True
        else:
            options: dict[str, Any] = {
                "name": os.environ.get("WANDB_NAME") or folder.name,
                "dir": os.environ.get("WANDB_DIR") or folder,
                "config": config,
                "resume": "allow",  # offline too, or a second part's rows would be numbered from 0 again
                "reinit": "create_new",  # the calling program may have a run of its own
                "settings": {**timeouts, "finish_timeout_raises": True, "console": "off", "silent": True},
            }
            if project and not in_sweep():  # whose agent names the project and the run
                entity, _, name = project.rpartition("/")
                options |= {"entity": entity or None, "project": name, "id": run_id}
            with _command_without_secrets():
                self._init(options, has_other_runs=bool(open_run))
        # wandb drops rows whose own step goes back, as ours can on resume. So ours is a field.
        self.run.define_metric("*", step_metric="step")
        self.working = True

    def _init(self, options: dict[str, Any], has_other_runs: bool) -> None:
        import wandb

        theirs = wandb.setup().settings
        if theirs.mode in ("offline", "dryrun"):
            why = "it is set to"
        elif wandb.run is None and not wandb.login(prompt=False, verify=False):  # it says no while a run is open
            why = "it has no key (see wandb login)"
        elif not _answers(theirs.base_url, options["settings"]["init_timeout"]):
            why = "the service does not answer"
        else:
            try:
                self.run = wandb.init(**options)
                note(f"wandb: {self.run.url}")
                return
            except wandb.Error as error:
                why = f"it could not start online ({brief(error)})"
            # The id stays taken until a teardown, which would also end the calling program's runs.
            if not has_other_runs:
                with suppress(SystemExit):
                    wandb.teardown()
            elif "id" in options:
                options["id"] += "-offline"
        self.run = wandb.init(**options, mode="offline")
        parts = Path(self.run.dir).parents[1]  # one for each time that the run was resumed
        note(f"wandb logs offline, as {why}. To upload: wandb sync {shlex.quote(str(parts))}")

    def in_background(self, upload: Callable[[], object]) -> None:
        """For tables, code and models. Before wandb takes one it asks the service, and waits while that is away."""

        def work() -> None:
            with self.optional():
                upload()

        self.uploads.append(threading.Thread(target=work, daemon=True))
        self.uploads[-1].start()

    def is_uploading(self) -> bool:
        self.uploads = [thread for thread in self.uploads if thread.is_alive()]
        return bool(self.uploads)

    def wait_for_uploads(self) -> bool:
        """Return whether wandb has taken them all."""
        for thread in self.uploads:
            thread.join(self.finish_timeout)
        return not self.is_uploading()

    def finish(self, exit_code: int) -> None:
        if not self.run or self.is_borrowed:
            return
        part = Path(self.run.dir).parent
        with self.optional():
            try:
                self.run.finish(exit_code)
            except TimeoutError:
                note(f"wandb did not finish in time. To upload the rest: wandb sync {shlex.quote(str(part))}")
