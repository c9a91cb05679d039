"""The queue between the compilers and the devices."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

_Item = TypeVar("_Item")

_POPS_BEFORE_SHRINKING = 4


class Backlog(Generic[_Item]):
    """Its capacity follows the two sides' rates: enough that a device does not wait, and no more.

    Anything beyond that would only hold memory, and make the search decide on older results.
    """

    def __init__(self, most: int) -> None:
        self.capacity = 1
        self._most = most
        self._items: list[_Item] = []
        self._pops_without_waiting = 0
        self._closed = False
        self._changed = threading.Condition()

    def put(self, item: _Item, wait: bool = True) -> None:
        """Wait for room, which holds the compilers back."""
        with self._changed:
            self._changed.wait_for(lambda: not wait or self._closed or len(self._items) < self.capacity)
            self._items.append(item)
            self._changed.notify_all()

    def take(self, suits: Callable[[_Item], bool] = lambda item: True) -> _Item | None:
        """Wait for the oldest item that suits. None means that the queue has been closed."""
        with self._changed:
            self._adapt(waits=not any(map(suits, self._items)))
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._closed or any(map(suits, self._items)))
            if self._closed:
                return None
            item = next(filter(suits, self._items))
            self._items.remove(item)
            self._changed.notify_all()
            return item

    def wake(self) -> None:
        """Say that what suits whom has changed."""
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _adapt(self, waits: bool) -> None:
        self._pops_without_waiting = 0 if waits else self._pops_without_waiting + 1
        if waits:
            self.capacity = min(self.capacity + 1, self._most)
        elif self._pops_without_waiting == _POPS_BEFORE_SHRINKING:
            self.capacity, self._pops_without_waiting = max(self.capacity // 2, 1), 0
