"""A clock that stands still while the process is suspended, by Ctrl-Z or a closed lid."""

import threading
import time

BEAT = 0.1  # seconds


class Clock:
    """A thread looks at the time often. A long gap in which the process used no CPU time was a suspension."""

    def __init__(self, seconds: float = 0.0) -> None:
        self.seconds, self.last = seconds, (time.perf_counter(), time.process_time())
        self.lock, self.stopped = threading.Lock(), threading.Event()

    def now(self) -> float:
        with self.lock:
            (wall_before, cpu_before), self.last = self.last, (time.perf_counter(), time.process_time())
            wall, cpu = self.last[0] - wall_before, self.last[1] - cpu_before
            self.seconds += wall if wall < 5 * BEAT else min(wall, cpu + BEAT)
            return self.seconds

    def _beat(self) -> None:
        while not self.stopped.wait(BEAT):
            self.now()

    def __enter__(self) -> "Clock":
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stopped.set()
