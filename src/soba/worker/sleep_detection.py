"""Detects that this process has slept: the machine was suspended, or the process was stopped."""

import functools
import signal
import threading
import time

_TICK_SECONDS = 0.5
_GAP_SECONDS = 2


class SleepDetector:
    """Counts the gaps between readings of the clocks, which must be read more often than that."""

    def __init__(self) -> None:
        self._count = 0
        self._monotonic, self._wall = time.monotonic(), time.time()
        self._lock = threading.RLock()  # a signal handler may interrupt its holder

    def read(self) -> int:
        """Read the clocks, and return the number of sleeps so far."""
        with self._lock:
            monotonic, wall = time.monotonic(), time.time()
            # The monotonic clock stands still during a suspend, and the wall clock can be set back.
            if max(monotonic - self._monotonic, abs(wall - self._wall)) > _GAP_SECONDS:
                self._count += 1
            self._monotonic, self._wall = monotonic, wall
            return self._count

    def on_continue(self, *_: object) -> None:
        """Count a SIGCONT, which reveals a stop of any length."""
        with self._lock:
            self._count += 1


def sleep_count() -> int:
    """Return a number that differs from an earlier one if the process has slept in between.

    Each call reads the clocks itself, so the first code to run after a wake already knows of it.
    A jump of the wall clock also counts. The first call must come from the main thread.
    """
    return _detector().read()


@functools.cache
def _detector() -> SleepDetector:
    detector = SleepDetector()

    def tick() -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            detector.read()

    # Not the event loop's handler, which would run after the callbacks that are already waiting.
    signal.signal(signal.SIGCONT, detector.on_continue)
    # A thread, so that a busy event loop is not taken for a sleep.
    threading.Thread(target=tick, name="sleep-detection", daemon=True).start()
    return detector
