"""What the budget calls for now: the learning rate, an evaluation, a save, or the end.

Every answer follows from the state, whose clock is rank 0's. So all processes agree, as they must to avoid a hang.
"""

import math
from dataclasses import dataclass, field

from gptlet.run.clock import Clock, StopRequest
from gptlet.run.folder import State
from gptlet.runtime import Runtime
from gptlet.settings import Settings

MAX_SAVING_SHARE = 0.05  # of the time. A save can follow every evaluation too


@dataclass
class Budget:
    settings: Settings  # with a budget in steps or minutes
    given: dict[str, float]  # that budget in the user's own unit
    state: State
    runtime: Runtime
    step_tokens: int
    text_tokens: int
    eval_tokens: int
    save_seconds: float = 0.0
    eval_seconds: float | None = None  # None until one has been timed
    request: StopRequest = field(default_factory=StopRequest)
    signal: int = 0  # that any process had been sent by the last tick

    def __post_init__(self) -> None:
        state = self.state
        if self.given != state.budget:  # the schedule begins anew
            state.budget = self.given
            state.finished = False
            state.start_step, state.start_seconds = state.step, state.seconds
        self.evaluated_at = self.saved_at = state.seconds
        if self.settings.steps:
            self.step_limit = self.settings.steps - state.start_step
        else:  # the steps that use the text up
            self.step_limit = math.ceil(self.settings.max_epochs * self.text_tokens / self.step_tokens)

    def start(self, clock: Clock, request: StopRequest) -> None:
        self.clock, self.request = clock, request

    def tick(self) -> float:
        """Agree on the time, and on any process's signal. Return the seconds since the last tick."""
        before = self.state.seconds
        now = self.clock.now() if self.runtime.rank == 0 else 0
        self.state.seconds, signal = self.runtime.all_reduce([now, self.request.signal], "MAX")
        self.signal = int(signal)
        return self.state.seconds - before

    @property
    def steps_done(self) -> int:
        return self.state.step - self.state.start_step

    @property
    def step_seconds(self) -> float:
        return (self.state.seconds - self.state.start_seconds) / max(1, self.steps_done)

    @property
    def evaluation_cost(self) -> float:
        """In seconds. A forward pass takes a little over a quarter as long as a training pass."""
        return self.eval_seconds or self.step_seconds * self.eval_tokens / self.step_tokens / 3.6

    def progress(self) -> float:
        """From 0 to 1 over the schedule. Time is kept back for the last evaluation and save."""
        by_steps = self.steps_done / self.step_limit
        if self.settings.steps:
            return by_steps
        span = 60 * self.settings.minutes - self.state.start_seconds
        if span <= 0:  # spent before the first step, which is taken all the same
            return float(self.steps_done > 0)
        span -= min(span / 2, self.evaluation_cost + self.save_seconds)
        return max(by_steps, (self.state.seconds - self.state.start_seconds) / span)

    def step_progress(self) -> float:
        """The progress that one step makes."""
        return self.progress() / self.steps_done if self.steps_done else 1 / self.step_limit

    def is_spent(self) -> bool:
        return self.steps_done > 0 and self.progress() + self.step_progress() / 2 >= 1

    def text_is_used_up(self) -> bool:
        return not self.settings.steps and self.steps_done >= self.step_limit

    def evaluation_due(self) -> bool:
        if self.settings.eval_every:
            return self.state.step % self.settings.eval_every == 0
        if self.settings.steps:  # never by the clock, or the best model would depend on it
            tenth = min(1000, math.ceil(self.step_limit / 10))
            cheap_enough = math.ceil(10 * self.eval_tokens / 3 / self.step_tokens)
            return self.steps_done % max(tenth, cheap_enough) == 0
        total_seconds = self.step_seconds / self.step_progress()
        interval = max(min(total_seconds / 10, 600), 40 * self.evaluation_cost, self.save_seconds / MAX_SAVING_SHARE)
        seconds_left = (1 - self.progress()) * total_seconds
        return self.state.seconds - self.evaluated_at >= interval and seconds_left > interval / 2

    def save_due(self) -> bool:
        if self.settings.save_every and self.state.step % self.settings.save_every == 0:
            return True
        interval = max(min(300, max(60, 50 * self.save_seconds)), self.save_seconds / MAX_SAVING_SHARE)
        return self.state.seconds - self.saved_at >= interval
