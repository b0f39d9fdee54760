"""Lets other threads have things done on the loop's thread."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import TypeVar

_Result = TypeVar("_Result")


class Inbox:
    def __init__(self) -> None:
        self._events: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def post(self, event: Callable[[], object]) -> None:
        self._events.put(event)

    def call(self, event: Callable[[], _Result]) -> _Result:
        """Waits for the result. An exception is raised here, and not in the loop."""
        future: Future[_Result] = Future()

        def answer() -> None:
            try:
                future.set_result(event())
            except Exception as error:
                future.set_exception(error)

        self.post(answer)
        return future.result()

    def serve(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with contextlib.suppress(Empty):
            while (left := deadline - time.monotonic()) > 0:
                self._events.get(timeout=left)()
