"""The budget's clock, and whether to stop. All processes must agree on both, or one would wait for ever."""

import time

from gptlet.runtime import Runtime
from gptlet.training.signals import StopRequest
from gptlet.training.state import State


class Clock:
    """It runs from the moment that it is made, and keeps its time in `state.seconds`."""

    def __init__(self, state: State, runtime: Runtime, request: StopRequest) -> None:
        self.state, self.runtime, self.request = state, runtime, request
        self.origin = time.perf_counter() - state.seconds
        self.signal = 0  # that any process had been sent by the last tick

    def tick(self) -> float:
        """Agree on the first process's time and on any one's signal. Return the seconds since the last tick."""
        before, now = self.state.seconds, time.perf_counter() - self.origin if self.runtime.rank == 0 else 0
        self.state.seconds, signal = self.runtime.combine([now, self.request.signal], "MAX")
        self.signal = int(signal)
        return self.state.seconds - before
