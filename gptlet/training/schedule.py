"""What the budget calls for now: the learning rate, an evaluation, a save, or the end.

Every answer follows from the state, whose clock all processes share, so they always agree.
"""

import math
from dataclasses import dataclass

from gptlet.training.settings import Settings
from gptlet.training.sizing import most_epochs
from gptlet.training.state import State

DECAY = 0.7  # the share of the budget over which the rate falls to zero


@dataclass
class Schedule:
    settings: Settings
    state: State
    text_tokens: int
    eval_tokens: int
    save_seconds: float = 0.0
    eval_seconds: float | None = None  # None until one has been timed

    def __post_init__(self) -> None:
        self.evaluated_at = self.saved_at = self.state.seconds
        # A stretch has at most this many steps: with --minutes, those that use the text up.
        self.step_limit = math.ceil(most_epochs(self.settings) * self.text_tokens / self.settings.step_tokens)
        if self.settings.steps:
            self.step_limit = self.settings.steps - self.state.stretch_step

    @property
    def steps_done(self) -> int:
        return self.state.step - self.state.stretch_step

    @property
    def step_seconds(self) -> float:
        return (self.state.seconds - self.state.stretch_seconds) / max(1, self.steps_done)

    @property
    def evaluation_cost(self) -> float:
        """In seconds. A forward pass takes a little over a quarter as long as a training pass."""
        return self.eval_seconds or self.step_seconds * self.eval_tokens / self.settings.step_tokens / 3.6

    def progress(self) -> float:
        """From 0 to 1 over the stretch. Time is kept back for the last evaluation and save."""
        by_steps = self.steps_done / self.step_limit
        if self.settings.steps:
            return by_steps
        span = max(1e-6, 60 * self.settings.minutes - self.state.stretch_seconds)  # it may be spent already
        span -= min(span / 2, self.evaluation_cost + self.save_seconds)
        return max(by_steps, (self.state.seconds - self.state.stretch_seconds) / span)

    def stride(self) -> float:
        """The progress that one step makes."""
        return self.progress() / self.steps_done if self.steps_done else 1 / self.step_limit

    def lr_scale(self) -> float:
        """A linear rise, a plateau, and a linear fall."""
        progress, warmup = self.progress(), self.settings.warmup
        done = self.steps_done + 1 if warmup >= 1 else progress + self.stride()  # in the warm-up's unit
        rise = done / warmup if warmup else 1
        return max(0, min(1, rise, (1 - progress) / DECAY))

    def is_over(self) -> bool:
        return self.steps_done > 0 and self.progress() + self.stride() / 2 >= 1

    def text_is_used_up(self) -> bool:
        return not self.settings.steps and self.steps_done >= self.step_limit

    def evaluation_due(self) -> bool:
        if self.settings.eval_every:
            return self.state.step % self.settings.eval_every == 0
        tenth = min(1000, math.ceil(self.step_limit / 10))
        cheap = math.ceil(10 * self.eval_tokens / 3 / self.settings.step_tokens)
        if self.settings.steps:  # never by the clock, or the best model would depend on it
            return self.steps_done % max(tenth, cheap) == 0
        stretch = self.step_seconds / self.stride()
        wait = max(min(stretch / 10, 600), 40 * self.evaluation_cost)
        return self.state.seconds - self.evaluated_at >= wait and (1 - self.progress()) * stretch > wait / 2

    def save_due(self) -> bool:
        if self.settings.save_every and self.state.step % self.settings.save_every == 0:
            return True
        return self.state.seconds - self.saved_at >= min(300, max(60, 50 * self.save_seconds))
