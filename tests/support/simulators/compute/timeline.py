"""The simulator's clock, its one lock, and the thread that runs what falls due."""

import heapq
import itertools
import threading
import time
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

# The service writes Pacific time, so code that compares its timestamps as UTC text goes wrong here too.
PACIFIC = timezone(timedelta(hours=-8))


@dataclass
class Timings:
    """Seconds that each step takes. They can be changed at any time."""

    create: float = 0.05
    between_vms: float = 0.002
    start: float = 0.05
    stop: float = 0.1  # From the soft-off until the guest is killed; also for deletions and preemptions.
    update: float = 0.01
    wait: float = 2.0  # The longest that zoneOperations.wait blocks.
    scale: float = 1.0  # Real seconds for each second of maxRunDuration or preemptionNoticeDuration.


def timestamp(moment):
    return datetime.fromtimestamp(moment, PACIFIC).isoformat(timespec="milliseconds")


class Timeline:
    def __init__(self):
        self.lock = threading.RLock()
        self._changed = threading.Condition(self.lock)
        self._offset = 0.0
        self._due = []
        self._order = itertools.count()
        self._closed = False
        self._failures = []
        self._thread = threading.Thread(target=self._run, name="compute-timeline", daemon=True)
        self._thread.start()

    def now(self):
        return time.time() + self._offset

    def after(self, seconds, action, *arguments):
        with self.lock:
            heapq.heappush(self._due, (self.now() + seconds, next(self._order), action, arguments))
            self._changed.notify_all()

    def advance(self, seconds):
        """Jump forward, and run in order everything that falls due on the way."""
        with self.lock:
            final_offset = self._offset + seconds
            while self._due and self._due[0][0] <= time.time() + final_offset:
                self._offset = max(self._offset, self._due[0][0] - time.time())
                self._run_next()
            self._offset = final_offset
            self._changed.notify_all()

    def wait_for(self, condition, timeout):
        with self.lock:
            self._changed.wait_for(lambda: self._closed or condition(), timeout)
            return condition()

    def guarded(self, action, *arguments):
        """Run `action` for a background thread, and keep any error for `close` to raise."""
        try:
            action(*arguments)
        except Exception as error:
            self._failures.append(error)

    def close(self):
        with self.lock:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()

    def raise_failures(self):
        if self._failures:
            raise self._failures[0]

    def _run_next(self):
        _, _, action, arguments = heapq.heappop(self._due)
        self.guarded(action, *arguments)
        self._changed.notify_all()

    def _run(self):
        while not self._closed:
            with self.lock:
                delay = self._due[0][0] - self.now() if self._due else 60
                if self._closed:
                    return
                if delay <= 0:
                    self._run_next()
                else:
                    self._changed.wait(delay)
