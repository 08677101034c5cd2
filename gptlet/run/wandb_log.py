"""Log to Weights & Biases (wandb). If that fails or is out of reach, it logs offline or stops. Training goes on."""

import os
import shlex
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gptlet.edits import Code, code_hash
from gptlet.errors import brief
from gptlet.files import write_json
from gptlet.run.folder import (
    SAMPLES,
    WANDB_PROJECTS,
    Row,
    RunFolder,
    in_sweep,
    model_metadata,
    read_rows,
    wandb_projects,
)
from gptlet.settings import DEFAULTS, NOT_STORED
from gptlet.terminal import note

TIMEOUT = 10  # seconds, to start and to finish, unless wandb's own settings say otherwise


def wandb_config(stored: dict[str, Any], metadata: dict[str, Any], code: Code, parameter_count: int) -> dict[str, Any]:
    """wandb's config, from run.toml. A local path is cut to its file name, so that machines compare."""

    def short(path: str) -> str:
        return Path(path).name if os.path.isabs(path) else path

    values = DEFAULTS | stored
    config = {name: value for name, value in values.items() if value is not None and name not in NOT_STORED}
    config |= {name: [short(path) for path in config[name]] for name in ("text", "val")}
    config |= {name: short(config[name]) for name in ("init", "tokenizer") if name in config}
    config |= {name: metadata[name] for name in ("text_hash", "val_hash") if metadata.get(name)}
    return config | {"parameter_count": parameter_count, "code_hash": code_hash(code)}


class WandbLog:
    """A wandb run. A project that is new to this run is first sent all the metrics recorded so far."""

    def __init__(self, folder: RunFolder, project: str | None, id: str, config: dict[str, Any], wait: float) -> None:
        self.folder, self.config = folder, config
        self.run: Any = None  # wandb's
        self.is_working = False
        self.is_borrowed = False  # whether the calling program opened the wandb run, and will finish it
        with self.optional():
            self._start(project, id, {"init_timeout": TIMEOUT, "finish_timeout": wait})
            if self.is_working and project not in (projects := wandb_projects(folder.path)):
                self.log(read_rows(folder.path))
                write_json(folder.path / WANDB_PROJECTS, {"projects": [*projects, project]})

    @contextmanager
    def optional(self) -> Iterator[None]:
        """Turn any failure of wandb into a note."""
        try:
            yield
        except (Exception, SystemExit) as error:  # wandb exits if its helper process has died
            note(f"wandb failed ({brief(error)}), but the run is not affected. wandb sync uploads what was logged.")
            self.is_working = False

    def _start(self, project: str | None, run_id: str, timeouts: dict[str, float]) -> None:
        import wandb

        theirs = wandb.setup().settings
        if theirs.mode == "disabled":
            return
        timeouts |= {name: getattr(theirs, name) for name in timeouts if name in theirs.model_fields_set}
        self.wait = timeouts["finish_timeout"] or None  # to wandb, 0 is no limit
        open_run = wandb.run or wandb.setup().most_recent_active_run
        if open_run and open_run.id == run_id:  # a sweep's trial, whose own values are locked
            open_run.config.update({key: value for key, value in self.config.items() if key not in open_run.config})
            self.run, self.is_borrowed = open_run, True
        else:
            options: dict[str, Any] = {
                "name": os.environ.get("WANDB_NAME") or self.folder.path.name,
                "dir": os.environ.get("WANDB_DIR") or self.folder.path,
                "config": self.config,
                "resume": "allow",  # offline too, or a second part's rows would be numbered from 0 again
                "reinit": "create_new",  # the calling program may have a run of its own
                "settings": {**timeouts, "finish_timeout_raises": True, "console": "off", "silent": True},
            }
            if project and not in_sweep():  # whose agent names the project and the run
                entity, _, name = project.rpartition("/")
                options |= {"entity": entity or None, "project": name, "id": run_id}
            self.run = _online_or_offline(options, has_other_runs=bool(open_run))
        self.run.define_metric("*", step_metric="step")  # wandb drops rows whose own step goes back, as on resume
        self.is_working = True

    def log(self, rows: Iterable[Row]) -> None:
        """Send every evaluation, and every step up to 1,000. Then every tenth, and from 10,000 every hundredth."""
        with self.optional():
            for row in rows if self.is_working else ():
                every = 10 if row["step"] < 10_000 else 100
                if "val_loss" in row or row["step"] < 1000 or row["step"] % every == 0:
                    self.run.log(row)

    def in_background(self, send: Callable[[], object]) -> threading.Thread:
        """Call `send` in a thread, since an upload to wandb can block while the service is down."""
        thread = threading.Thread(target=self.optional()(send), daemon=True)
        thread.start()
        return thread

    def upload(self, send: Callable[[], object]) -> bool:
        """Call `send` in a thread, wait up to the timeout, and return whether it ended in time."""
        thread = self.in_background(send)
        thread.join(self.wait)
        return not thread.is_alive()

    def send_samples(self) -> None:
        import wandb

        if samples := deque(read_rows(self.folder.path, SAMPLES), 10_000):  # wandb shows no more
            self.run.log({"samples": wandb.Table(list(samples[0]), [list(row.values()) for row in samples])})

    def _send_results(self) -> None:
        folder = self.folder.path
        kept = model_metadata(folder)  # left to itself the summary has the last figures, and not the kept model's
        self.run.summary.update({key: float(kept[key]) for key in ("val_loss", "val_bits_per_byte") if key in kept})
        if "step" in kept:
            self.run.summary["best_step"] = int(kept["step"])
        self.send_samples()
        if self.run.settings.save_code and (folder / "code").is_dir():
            self.run.log_code(str(folder / "code"), f"code-{self.config['code_hash']}")

    def finish(self, exit_code: int = 0) -> None:
        if self.is_working:
            self.upload(self._send_results)
        if self.run and not self.is_borrowed:
            with self.optional():
                self.run.finish(exit_code)


def _online_or_offline(options: dict[str, Any], has_other_runs: bool) -> Any:
    import requests
    import wandb

    theirs = wandb.setup().settings
    if theirs.mode in ("offline", "dryrun"):
        why = "it is set to"
    elif wandb.run is None and not wandb.login(prompt=False, verify=False):  # it says no while a run is open
        why = "it has no key (see wandb login)"
    else:
        try:
            timeout = options["settings"]["init_timeout"]  # which wandb itself would overrun, so we ask first
            reply = requests.post(f"{theirs.base_url}/graphql", json={"query": "{__typename}"}, timeout=timeout)
            if reply.status_code >= 500:
                reply.raise_for_status()
            run = wandb.init(**options)
            note(f"wandb: {run.url}")
            return run
        except requests.RequestException:
            why = "the service does not answer"
        except wandb.Error as error:
            why = f"it could not start online ({brief(error)})"
            if not has_other_runs:  # The id stays taken until a teardown, which would end the caller's runs too.
                with suppress(SystemExit):
                    wandb.teardown()
            elif "id" in options:
                options["id"] += "-offline"
    run = wandb.init(**options, mode="offline")
    note(f"wandb logs offline, as {why}. To upload: wandb sync {shlex.quote(str(Path(run.dir).parents[1]))}")
    return run
