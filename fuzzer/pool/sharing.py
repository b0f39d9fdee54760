"""Lets one thread have a device to itself, because a GPU reset kills its neighbours too."""

import contextlib
import threading
from collections.abc import Iterator

_LONGEST_WAIT = 1  # A neighbour may be hung, and all the others wait as long.


class DeviceLock:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._sharers, self._exclusive = 0, False

    @contextlib.contextmanager
    def take(self, alone: bool) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._exclusive)
            if alone:
                self._exclusive = True
                self._changed.wait_for(lambda: not self._sharers, _LONGEST_WAIT)
            self._sharers += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharers -= 1
                self._exclusive &= not alone
                self._changed.notify_all()

    def wait_until_idle(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._sharers, seconds)
