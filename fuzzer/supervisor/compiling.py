"""Some stacks compile a kernel for each new shape. That must not take the night."""

import random
from collections import Counter

from fuzzer.program import edits
from fuzzer.program.outcomes import Outcome
from fuzzer.program.steps import Program
from fuzzer.triage.nearby import other_layouts

_MOST_SHARE = 0.35  # Of the time for fuzzing.
_LEAST_SECONDS, _SECONDS_PER_ELEMENT = 0.05, 1e-7  # Honest work on a slow device takes less.
_SPEED_UP = 5  # Of a second call, which shows that the first compiled.
_MOST_DOUBTS = 3


class Compilations:
    """Which ops compile, and how much time has gone into that."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()
        self._only_slow: Counter[str] = Counter()
        self._compiling = self._working = 0.0

    def add_work(self, seconds: float) -> None:
        self._working += seconds

    def compiles(self, program: Program) -> bool:
        # Any op may be slow once, as its library loads.
        is_costly = self._compiling > _MOST_SHARE / 4 * self._working
        return is_costly and any(self._seen[call.op] > 1 for call in program.calls())

    def resting(self) -> frozenset[str]:
        """The ops that get no new shapes until other work has caught up."""
        if self._compiling <= _MOST_SHARE * self._working:
            return frozenset()
        return frozenset(op for op, count in list(self._seen.items()) if count > 1)

    def is_suspect(self, program: Program, outcome: Outcome) -> bool:
        if outcome.device_seconds < _LEAST_SECONDS or outcome.failure:
            return False
        calls = program.calls()
        return (
            outcome.device_seconds > _LEAST_SECONDS + _SECONDS_PER_ELEMENT * program.cost()
            and not any(call.region for call in calls)
            and any(self._only_slow[c.op] < _MOST_DOUBTS + self._seen[c.op] for c in calls)
        )

    def compare(self, program: Program, first: Outcome, again: Outcome) -> None:
        """`again`: the same shapes, with other values."""
        ops = {call.op for call in program.calls()}
        if first.device_seconds < _SPEED_UP * again.device_seconds:
            self._only_slow.update(ops)
            return
        self.charge(first)
        if len(ops) == 1:
            self._seen.update(ops)

    def charge(self, outcome: Outcome) -> None:
        self._compiling += outcome.device_seconds


def with_other_values(program: Program, count: int, rng: random.Random) -> list[Program]:
    return [edits.reseeded(program, rng.randrange(1, 2**20)) for _ in range(count)]


def with_other_layouts(program: Program, most: int, rng: random.Random) -> list[Program]:
    others = list(other_layouts(program))
    return rng.sample(others, min(len(others), most))
