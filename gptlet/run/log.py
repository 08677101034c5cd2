"""Logging: a row of metrics for every step, and samples during training. They go to files, stderr and wandb."""

import functools
import json
import math
import os
import sys
import textwrap
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import accumulate

from torch import Tensor
from torch.optim import Optimizer

from gptlet.errors import Error, brief
from gptlet.model.gpt import GPT, evaluating
from gptlet.run.budget import Budget
from gptlet.run.folder import METRICS, SAMPLES, Row, in_sweep, read_run
from gptlet.run.plan import Plan
from gptlet.run.plot import plot_losses
from gptlet.run.wandb_log import TIMEOUT, WandbLog, wandb_config
from gptlet.sampling.sampler import Sampler, cache_works
from gptlet.settings import DrawSettings
from gptlet.terminal import count, duration, note, printable

Figures = Mapping[str, Tensor | float]
# Any other figure is one that the user has added, and is shown by its name.
USUAL = {"step", "seconds", "token_count", "tokens_per_second", "lr", "muon_lr", "grad_norm"}
USUAL |= {"train_loss", "val_loss", "val_bits_per_byte"}


class Log:
    """A run's logger. A step's figures stay on the device until `read_steps`, to avoid a GPU sync in every step."""

    def __init__(self, plan: Plan, budget: Budget, model: GPT) -> None:
        self.plan, self.budget, self.model, self.state, self.runtime = plan, budget, model, budget.state, budget.runtime
        self.steps: list[tuple[Row, Figures]] = []
        self.unwritten = b""
        self.read_at = self.told_at = self.plotted_at = self.state.seconds
        self.recent_losses: list[float] = []
        self.wandb: WandbLog | None = None

        settings, corpus = plan.settings, plan.corpus
        tokens = corpus.val if corpus.val.epoch_tokens else corpus.train
        self.prompts = settings.prompt or (tokens.default_prompt(is_fine_tune=bool(settings.init)),)
        # Always the same seed, so that what changes from one sample to the next is the model.
        self.draw = DrawSettings(max_new_tokens=60, seed=settings.seed)
        Sampler(model, corpus.tokenizer).encode_prompts(settings.prompt, self.draw)  # to refuse a bad prompt now
        self.sampled_step, self.sampled_fifth = self.state.step, int(5 * budget.progress())

    def open(self, bar: Callable[..., None]) -> None:
        plan, self.bar, self.cell = self.plan, bar, None
        ipython = sys.modules.get("IPython")
        if ipython and hasattr(ipython.get_ipython(), "kernel"):  # in Jupyter, progress is a line that is written over
            self.cell = ipython.display.display({"text/plain": ""}, raw=True, display_id=True)
        if self.runtime.rank == 0 and (plan.settings.wandb or in_sweep()):
            stored, metadata = read_run(plan.folder.path)
            config = wandb_config(stored, metadata, plan.claim.code, plan.parameter_count)
            self.wandb = WandbLog(plan.folder, plan.settings.wandb, metadata["wandb_id"], config, TIMEOUT)

    def close(self, raised: type[BaseException] | None, *_: object) -> None:
        if self.runtime.rank or raised is KeyboardInterrupt:  # after a second Ctrl-C nothing is worth waiting for
            return
        with suppress(OSError):
            plot_losses(self.plan.folder.path)
        if self.wandb:
            number = self.budget.signal or self.budget.own_signal
            status = 128 + number if number else 0  # the exit status that the process will have
            if raised:
                status = 2 if issubclass(raised, Error) else 1
            self.wandb.finish(exit_code=status)

    def refresh(self) -> None:
        """So that a long run can be watched, draw loss.png and send wandb the samples every five minutes."""
        if self.runtime.rank or self.state.seconds - self.plotted_at < 300:
            return
        self.plotted_at = self.state.seconds
        with suppress(OSError):
            plot_losses(self.plan.folder.path)
        if self.wandb and self.wandb.is_working:
            self.wandb.in_background(self.wandb.send_samples)

    def new_row(self, figures: Figures) -> Row:
        step = self.state.step
        row = {"step": step, "seconds": self.state.seconds, "token_count": step * self.budget.step_tokens}
        return row | {key: float(value) for key, value in figures.items()}

    def add_step(self, optimizer: Optimizer, figures: Figures) -> None:
        rates = {"lr": optimizer.param_groups[0]["lr"]}
        if "parts" in optimizer.param_groups[-1]:  # only Muon has parts
            rates["muon_lr"] = optimizer.param_groups[-1]["lr"]
        copies = {key: value.detach().clone() if isinstance(value, Tensor) else value for key, value in figures.items()}
        self.steps.append((self.new_row(rates), copies))

    def is_due(self) -> bool:
        return self.state.seconds - self.read_at >= 0.5

    def read_steps(self) -> list[Row]:
        """The rows since the last call, with each figure averaged over the processes. This waits for a GPU."""
        steps, self.steps = self.steps, []
        speed = len(steps) * self.budget.step_tokens / max(1e-9, self.state.seconds - self.read_at)
        sums = iter(self.runtime.all_reduce([float(value) for _, figures in steps for value in figures.values()]))
        rows = []
        for row, figures in steps:
            means = {key: next(sums) / self.runtime.world_size for key in figures}
            rows.append(row | means | {"step": row["step"], "tokens_per_second": round(speed, 1)})
        return rows

    def write(self, rows: list[Row]) -> None:
        self.read_at = self.state.seconds
        if self.runtime.rank or not rows:
            return
        # JSON has no infinity, which is the norm of a step that float16 skipped.
        finite = [{key: value if math.isfinite(value) else None for key, value in row.items()} for row in rows]
        self.unwritten += "".join(json.dumps(row) + "\n" for row in finite).encode()
        with suppress(OSError):  # the next save tries again, and says so if it cannot
            self.flush(sync=False)
        if self.wandb:
            self.wandb.log(finite)
        self.recent_losses += [row["train_loss"] for row in rows if "train_loss" in row]
        self._tell(rows[-1])

    def flush(self, sync: bool = True) -> None:
        with open(self.plan.folder.path / METRICS, "ab", buffering=0) as file:
            while self.unwritten:
                written = file.write(self.unwritten)
                self.unwritten = self.unwritten[written:]
            if sync:
                os.fsync(file.fileno())

    def _tell(self, row: Row) -> None:
        line, pace, progress = f"step {row['step']:,}", "", self.budget.progress()
        if "train_loss" in row:
            # What is shown is a mean of up to 20 steps. Early on it is of fewer, or it would lag far behind.
            del self.recent_losses[: -min(20, 1 + row["step"] // 20)]
            line += f"  training loss {sum(self.recent_losses) / len(self.recent_losses):.3f}"
            left = (self.state.seconds - self.state.start_seconds) * max(0, 1 / max(progress, 1e-9) - 1)
            pace = f"  {count(row['tokens_per_second'])} tokens/s  {duration(left)} left"
        line += own_figures(row)
        self.bar(completed=progress, description=printable(line + pace))
        if "val_loss" in row:
            line += f"  validation loss {row['val_loss']:.3f} ({row.get('val_bits_per_byte', math.nan):.3f} bits/byte)"
        if self.cell:
            self.cell.update({"text/plain": f"{min(1, progress):4.0%}  {line}{pace}"}, raw=True)
        elif "val_loss" in row:
            note(line)
        elif not sys.stderr.isatty() and self.state.seconds - self.told_at >= 30:  # a log file has no bar
            note(line + pace)
            self.told_at = self.state.seconds

    def sample_due(self) -> bool:
        """Whether to draw a sample now. `Run.finish` draws the last step's, outside the time budget."""
        settings, step = self.plan.settings, self.state.step
        if self.budget.is_spent():
            return False
        if settings.sample_every:
            return step % settings.sample_every == 0
        is_next_fifth = int(5 * self.budget.progress()) > self.sampled_fifth
        return is_next_fifth and (bool(settings.prompt) or step - self.sampled_step >= 50)

    def write_samples(self) -> None:
        """Draw a sample for each prompt, print it, and add it to samples.jsonl. No weight changes."""
        self.sampled_step, self.sampled_fifth = self.state.step, int(5 * self.budget.progress())
        if self.runtime.rank:
            return
        try:
            with evaluating(self.model):  # once, and not for each token
                for prompt in self.prompts:
                    self._write_sample(prompt)
        except Exception as error:  # from an edited model, or a lack of memory or disk
            note(f"Training goes on without samples, since one failed ({brief(error)}).")
            self.prompts = ()

    @functools.cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.model, self.plan.corpus.tokenizer, cache_works(self.model), inference_mode=False)

    def _write_sample(self, prompt: str) -> None:
        [row] = self.sampler.encode_prompts([prompt], self.draw)
        for _ in self.sampler.extend([row], self.draw, self.sampler.randomness(self.draw.seed)):
            if self.budget.own_signal:
                break
        with open(self.plan.folder.path / SAMPLES, "a", encoding="utf-8", newline="\n") as file:
            file.write(json.dumps({"step": self.state.step, "prompt": prompt, "text": row.sample().text}) + "\n")
        note(f"step {self.state.step:,}  sample:\n" + textwrap.indent(row.with_prompt().strip("\n"), "  | "))


def own_figures(row: Row) -> str:
    """Format the figures that the user has added to `train_step`, as many as fit a line of 160 characters."""
    figures = [f"  {key} {value:.4g}" for key, value in row.items() if key not in USUAL]
    shown = sum(length <= 60 for length in accumulate(map(len, figures)))
    return "".join(figures[:shown]) + (f"  and {len(figures) - shown} more" if shown < len(figures) else "")
