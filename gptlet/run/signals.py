"""Turn Ctrl-C and SIGTERM into a request to save the run and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class StepAbandoned(BaseException):
    """Until the optimizer moves the weights, a step can be dropped and taken again later with the same result."""


@dataclass
class StopRequest:
    signal: int = 0
    may_abandon: bool = False  # the step that is running

    def abandon_step_if_asked(self) -> None:
        if self.signal and self.may_abandon:
            self.may_abandon = False
            raise StepAbandoned


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()

    def handle(number: int, frame: object) -> None:
        # Only Ctrl-C can insist: Slurm and torchrun may each send a SIGTERM of their own.
        if number == request.signal == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = number if number == signal.SIGINT else request.signal or number
        request.abandon_step_if_asked()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def exit_as_signalled(number: int) -> None:
    """End as the signal would have, now that the run is saved."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
