"""Notices a worker that is about to use up the host's memory.

A case's need is only estimated, and a desktop can thrash for hours before the OOM killer acts.
"""

import psutil

from fuzzer import platforms

_MOST_OF_FREE = 0.8  # Above what `Pool.room` grants, so that only a misjudged case gets there.
_HARMLESS_BYTES = 2**27


class GrowthWatch:
    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._start: int | None = None

    def is_too_large(self) -> bool:
        try:
            size = self._process.memory_info().rss
        except psutil.Error:
            return False
        self._start = self._start or size
        grown = size - self._start
        if grown < _HARMLESS_BYTES:
            return False
        return grown > _MOST_OF_FREE * (grown + platforms.free_host_memory())
