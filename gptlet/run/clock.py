"""What can end a run: the clock, which stands still while the process is suspended, and signals."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

BEAT = 0.1  # seconds


class Clock:
    """A thread looks at the time often. A long gap in which the process used no CPU time was Ctrl-Z or a closed lid."""

    def __init__(self, seconds: float = 0.0) -> None:
        self.seconds = seconds
        self.wall, self.cpu = time.perf_counter(), time.process_time()
        self.lock = threading.Lock()
        self.stopped = threading.Event()

    def now(self) -> float:
        with self.lock:
            wall, cpu = time.perf_counter(), time.process_time()
            gap = wall - self.wall
            if gap >= 5 * BEAT:
                gap = min(gap, cpu - self.cpu + BEAT)
            self.seconds += gap
            self.wall, self.cpu = wall, cpu
            return self.seconds

    def set_back(self, seconds: float) -> None:
        self.now()
        with self.lock:
            self.seconds = seconds

    def _beat(self) -> None:
        while not self.stopped.wait(BEAT):
            self.now()

    def __enter__(self) -> "Clock":
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stopped.set()


@dataclass
class StopRequest:
    signal: int = 0


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Turn Ctrl-C and SIGTERM into a request to finish the step, save and stop. A second Ctrl-C leaves at once."""
    request = StopRequest()

    def handle(number: int, frame: object) -> None:
        # Only Ctrl-C can insist: Slurm and torchrun may each send a SIGTERM of their own.
        if number == request.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGINT or not request.signal:
            request.signal = number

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
