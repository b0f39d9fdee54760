"""A program that failed, with all that it takes to see it fail again."""

import math

from msgspec import Struct

from fuzzer.program.outcomes import SILENT, Failure
from fuzzer.program.protocol import Focus
from fuzzer.program.rules import Kernel
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import Arg, Program

_CERTAIN_FROM = 20  # Failures in as many tries.


class Rate(Struct, frozen=True):
    """How often a case failed."""

    failures: int
    tries: int

    @property
    def never_missed(self) -> bool:
        return self.failures >= self.tries

    @property
    def is_certain(self) -> bool:
        return self.never_missed and self.tries >= _CERTAIN_FROM

    def tries_to_see(self, confidence: float) -> int:
        """The rate is itself an estimate, so this takes its lower side."""
        low = max(self.failures - math.sqrt(self.failures), 0.5) / self.tries
        return min(math.ceil(math.log(1 - confidence) / math.log(1 - low)), 1_000_000)

    def tries_to_explore(self, confidence: float) -> int:
        """For a search, whose result is checked afterwards. Never for calling a fault gone."""
        return 1 if self.never_missed else self.tries_to_see(confidence)

    def __str__(self) -> str:
        return f"{self.failures:,} of {self.tries:,} tries"


class Case(Struct, frozen=True):
    program: Program
    failure: Failure
    stack: Stack
    rate: Rate = Rate(1, 1)
    ways: tuple[str, ...] = ()  # Other ways in which it has failed, as corrupted memory does.
    first_call: bool = False  # It fails only once in each process.
    also_running: tuple[Program, ...] = ()  # The other suspects, if a device or machine went down.

    @property
    def all_ways(self) -> set[str]:
        return {self.failure.way(), *self.ways}

    @property
    def silent(self) -> bool:
        return self.failure.symptom in SILENT or any(way.startswith(SILENT) for way in self.ways)

    @property
    def out(self) -> Arg:
        """What the failing call has for `out=`, if anything."""
        calls = (call for call in self.program.calls() if call.name == self.failure.step)
        return next((call.kwargs.get("out") for call in calls), None)

    def matches(self, failure: Failure | None) -> bool:
        if failure is None or failure.step != self.failure.step:
            return False
        return failure.way() in self.all_ways and failure.backward == self.failure.backward


class Site(Struct, frozen=True):
    """The launch that is at fault, and how to watch it again."""

    kernel: Kernel
    focus: Focus
    launches: int = 1  # In the same step.

    @property
    def is_direct(self) -> bool:
        own_backward = "backward" in self.kernel.name
        return self.launches == 1 and (own_backward or not self.kernel.backward)
