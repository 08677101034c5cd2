"""The training budget: when to evaluate, when to save a checkpoint and when to stop, by the clock, steps and signals.

Every process uses rank 0's clock, so all of them give the same answers. If they differed, an all-reduce would hang.
"""

import math
import signal
import threading
import time
from contextlib import ExitStack

from gptlet.run.folder import State
from gptlet.runtime import Runtime
from gptlet.settings import Settings
from gptlet.tokens.corpus import Corpus
from gptlet.training.recipe import step_budget

BEAT = 0.1  # seconds


class Clock:
    """Training time, without time spent suspended. A long gap with no CPU time used is taken for Ctrl-Z or sleep."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.wall, self.cpu = seconds, time.perf_counter(), time.process_time()
        self.lock, self.stopped = threading.Lock(), threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def now(self) -> float:
        with self.lock:
            wall, cpu = time.perf_counter(), time.process_time()
            gap = wall - self.wall
            if gap >= 5 * BEAT:
                gap = min(gap, cpu - self.cpu + BEAT)
            self.seconds += gap
            self.wall, self.cpu = wall, cpu
            return self.seconds

    def _beat(self) -> None:
        while not self.stopped.wait(BEAT):
            self.now()


class Budget:
    """Tracks how much of the run's --minutes or steps is spent."""

    def __init__(self, settings: Settings, corpus: Corpus, state: State, runtime: Runtime) -> None:
        self.settings, self.state, self.runtime = settings, state, runtime
        if settings.budget != state.budget:  # a new budget starts the learning rate schedule again
            state.budget, state.finished = settings.budget, False
            state.start_step, state.start_seconds = state.step, state.seconds
        self.step_tokens = round(settings.batch_size * corpus.train.row_length(settings.context))
        self.eval_tokens = min(settings.eval_tokens, corpus.val.epoch_tokens)
        self.steps = step_budget(settings, corpus.train)  # in all, or None for a budget in minutes
        until_used_up = math.ceil((settings.max_epochs or 0) * corpus.train.epoch_tokens / self.step_tokens)
        self.step_limit = self.steps - state.start_step if self.steps else until_used_up
        self.evaluated_at = self.saved_at = state.seconds
        self.eval_seconds = self.save_seconds = 0.0  # how long the last evaluation and the last save took
        self.own_signal = 0  # the number of the signal that this process has received, or 0
        self.signal = 0  # the same for any process, as of the last tick

    def start(self, cleanup: ExitStack) -> None:
        """Start the clock, and turn Ctrl-C, SIGTERM and a closed terminal into a request to save and stop."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                earlier = signal.signal(number, self._ask_to_stop)
                cleanup.callback(signal.signal, number, earlier or signal.SIG_DFL)
        self.clock = Clock(self.state.seconds)
        cleanup.callback(self.clock.stopped.set)

    def _ask_to_stop(self, number: int, frame: object) -> None:
        """The signal handler. Only a second Ctrl-C exits at once: Slurm and torchrun may each send a SIGTERM."""
        if number == self.own_signal == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGINT or not self.own_signal:
            self.own_signal = number

    def tick(self, counts: bool = True) -> float:
        """All-reduce the time and any signal, so that the processes agree. Return the seconds since the last tick."""
        before, now = self.state.seconds, self.clock.now()
        if not counts:
            now = self.clock.seconds = before
        self.state.seconds, number = self.runtime.all_reduce([0 if self.runtime.rank else now, self.own_signal], "MAX")
        self.signal = int(number)
        return self.state.seconds - before

    @property
    def steps_done(self) -> int:
        return self.state.step - self.state.start_step

    @property
    def step_seconds(self) -> float:
        return (self.state.seconds - self.state.start_seconds) / max(1, self.steps_done)

    @property
    def evaluation_cost(self) -> float:
        """An evaluation's seconds. Until one is timed, a forward pass counts as about a quarter of a step."""
        return self.eval_seconds or self.step_seconds * self.eval_tokens / self.step_tokens / 3.6

    def progress(self) -> float:
        """The share of the budget that is spent, from 0 to 1. Time is reserved for the last evaluation and save."""
        by_steps = self.steps_done / self.step_limit
        if self.steps:
            return by_steps
        span = 60 * self.settings.minutes - self.state.start_seconds
        if span <= 0:  # the time ran out before the first step, which is taken all the same
            return float(self.steps_done > 0)
        span -= min(span / 2, self.evaluation_cost + self.save_seconds)
        return max(by_steps, (self.state.seconds - self.state.start_seconds) / span)

    def step_progress(self) -> float:
        """The progress that one step makes."""
        return self.progress() / self.steps_done if self.steps_done else 1 / self.step_limit

    def is_spent(self) -> bool:
        return self.steps_done > 0 and self.progress() + self.step_progress() / 2 >= 1

    def calls_for_evaluation(self) -> bool:
        if self.settings.eval_every:
            return self.state.step % self.settings.eval_every == 0
        if self.steps:  # never by the clock, or the best model would depend on it
            tenth = min(1000, math.ceil(self.step_limit / 10))
            cheap_enough = math.ceil(10 * self.eval_tokens / 3 / self.step_tokens)
            return self.steps_done % max(tenth, cheap_enough) == 0
        total_seconds = self.step_seconds / self.step_progress()
        affordable = max(40 * self.evaluation_cost, 20 * self.save_seconds)  # a save can follow each evaluation
        interval = max(min(total_seconds / 10, 600), affordable)
        seconds_left = (1 - self.progress()) * total_seconds
        return self.state.seconds - self.evaluated_at >= interval and seconds_left > interval / 2

    def save_due(self) -> bool:
        if self.state.step == 1:  # so that a run can be sampled from the start, and a failure to save shows at once
            return True
        if self.settings.save_every and self.state.step % self.settings.save_every == 0:
            return True
        interval = max(60, 20 * self.save_seconds)  # so saving takes at most 5% of the time
        return self.state.seconds - self.saved_at >= interval
