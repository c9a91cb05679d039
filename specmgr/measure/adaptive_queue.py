"""The queue between builders and runners."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

_Job = TypeVar("_Job")

# The queue halves once runners have taken this many jobs in a row without waiting.
_TAKES_BEFORE_SHRINKING = 4


class AdaptiveQueue(Generic[_Job]):
    """A bounded queue that grows when a runner finds it empty, and shrinks while none does.

    Any more capacity would only hold memory, and make the search decide on older results.
    """

    def __init__(self, most: int) -> None:
        self.capacity, self._most = 1, most
        self.changed = threading.Condition()
        self.closed = False
        self._jobs: list[_Job] = []
        self._takes_without_waiting = 0

    def put(self, job: _Job, wait: bool = True) -> None:
        with self.changed:
            self.changed.wait_for(lambda: not wait or self.closed or len(self._jobs) < self.capacity)
            self._jobs.append(job)
            self.changed.notify_all()

    def take(self, suits: Callable[[_Job], bool] = lambda job: True) -> _Job | None:
        """Wait for the oldest job that suits. Return None once the queue is closed."""
        with self.changed:
            self._takes_without_waiting += 1
            if not any(map(suits, self._jobs)):
                self.capacity, self._takes_without_waiting = min(self.capacity + 1, self._most), 0
            elif self._takes_without_waiting == _TAKES_BEFORE_SHRINKING:
                self.capacity, self._takes_without_waiting = max(self.capacity // 2, 1), 0
            self.changed.notify_all()
            self.changed.wait_for(lambda: self.closed or any(map(suits, self._jobs)))
            if self.closed:
                return None
            self._jobs.remove(job := next(filter(suits, self._jobs)))
            self.changed.notify_all()
            return job
