"""Where a worker is, in a mapped file that outlives it."""

import mmap
import struct
import time
from pathlib import Path
from typing import NamedTuple, get_args

from fuzzer.program.outcomes import Phase
from fuzzer.program.steps import Region

_PHASES: tuple[Phase, ...] = get_args(Phase)
_REGIONS: tuple[Region | None, ...] = (None, *get_args(Region))
_NUMBERS = {one: n for names in (_PHASES, _REGIONS) for n, one in enumerate(names)}
_RECORD = struct.Struct("<QIIB?48sdB")


class Position(NamedTuple):
    ticks: int
    request: int  # Its place in the list that the worker was sent.
    attempt: int
    phase: Phase
    backward: bool
    step: str
    entered: float = 0  # By `perf_counter`.
    region: Region | None = None


class Progress:
    def __init__(self, path: Path) -> None:
        with path.open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), _RECORD.size)
        self.request, self.attempt, self.step, self.backward = 0, 0, "", False
        self.phase: Phase = "start"
        self.region: Region | None = None
        self._ticks = 0
        self._outer: list[Phase] = []
        self.device_seconds = self.entered = 0.0

    @classmethod
    def create(cls, path: Path) -> "Progress":
        path.write_bytes(bytes(_RECORD.size))
        return cls(path)

    def enter(self, phase: Phase) -> None:
        self._ticks += 1
        now = time.perf_counter()
        if self.phase in ("upload", "kernel", "backward", "synchronize"):
            self.device_seconds += now - self.entered
        self.entered, self.phase = now, phase
        _RECORD.pack_into(
            self._memory, 0, self._ticks, self.request, self.attempt, _NUMBERS[phase],
            self.backward, self.step.encode(), now, _NUMBERS[self.region],
        )  # fmt: skip

    def during(self, phase: Phase) -> "Progress":
        """For `with`. An exception leaves the phase as it is, which says who raised it."""
        self._outer.append(self.phase)
        self.enter(phase)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, raised: object, *_: object) -> None:
        outer = self._outer.pop()
        if raised is None:
            self.enter(outer)

    def read(self) -> Position:
        ticks, request, attempt, phase, backward, step, entered, region = _RECORD.unpack_from(
            self._memory
        )
        name = step.rstrip(b"\0").decode(errors="replace")
        return Position(
            ticks, request, attempt, _PHASES[phase], backward, name, entered, _REGIONS[region]
        )

    def close(self) -> None:
        self._memory.close()
