"""Tells a hung worker from a slow one."""

import contextlib
import time
from dataclasses import dataclass

import psutil

from fuzzer import platforms
from fuzzer.program.progress import Position

_MOST_SECONDS = 1800  # Even for a worker whose memory keeps changing.
_LONGEST_TICK = 1.0  # A longer gap between looks means that the machine was suspended.


@dataclass(frozen=True)
class Patience:
    """The seconds that one device call may take."""

    idle: float  # While using no CPU.
    busy: float  # While using it, as both a compiler and a polling driver do.

    def covering(self, other: "Patience") -> "Patience":
        return Patience(max(self.idle, other.idle), max(self.busy, other.busy))


class StallWatch:
    def __init__(self, process: psutil.Process, patience: Patience) -> None:
        self._process, self._patience = process, patience
        self._ticks, self._looked = -1, time.monotonic()
        self._cpu, self._memory = 0.0, 0
        self._stalled = self._idle = self._unchanged = 0.0
        self._on_host = 0.0
        self.longest = Patience(0, 0)

    def is_stuck(self, position: Position) -> bool:
        now = time.monotonic()
        elapsed, self._looked = min(now - self._looked, _LONGEST_TICK), now
        if position.ticks != self._ticks:
            self._ticks = position.ticks
            self._stalled = self._idle = self._unchanged = 0.0
            return False
        self._stalled += elapsed
        if position.phase == "reference":
            self._on_host += elapsed
            return self._stalled > 3 * self._patience.busy + 30  # Its cost was misjudged.
        if position.phase in ("start", "idle"):
            return self._stalled > _MOST_SECONDS
        with contextlib.suppress(psutil.Error):
            self._observe(elapsed)
        # What is slow on the CPU may be slow here.
        unexplained = self._unchanged - 5 * self._on_host
        self.longest = self.longest.covering(Patience(self._idle, unexplained))
        limits = self._patience
        return (
            self._idle > limits.idle or unexplained > limits.busy or self._stalled > _MOST_SECONDS
        )

    def describe(self) -> str:
        how = "using no CPU" if self._idle > self._patience.idle else "busy all the while"
        return f"no progress for {self._stalled:.0f} s, {how}"

    def _observe(self, elapsed: float) -> None:
        status = self._process.status()
        if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return
        family = [self._process, *(self._process.children(True) if self._stalled > 1 else ())]
        cpu = sum(sum(process.cpu_times()[:4]) for process in family)
        memory = sum(process.memory_info().rss for process in family)
        busy = platforms.is_on_a_core(status) or abs(cpu - self._cpu) > 0.15 * elapsed
        # A compiler's memory keeps changing, and a spinning driver's doesn't.
        changing = abs(memory - self._memory) > 2**20
        self._idle = 0 if busy else self._idle + elapsed
        self._unchanged = 0 if changing and busy else self._unchanged + elapsed
        self._cpu, self._memory = cpu, memory if changing else self._memory
