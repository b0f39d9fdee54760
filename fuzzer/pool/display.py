"""A card that drives a display resets a kernel after about two seconds, which would look like a hang."""

from fuzzer import platforms
from fuzzer.backends import backend_of
from fuzzer.program.outcomes import Outcome
from fuzzer.program.stacks import Stack
from fuzzer.program.steps import Program

_MOST_SECONDS = 0.35  # Triage tries cases five times as costly.
_SAFE_COST = 2**24  # On any card.


class DisplayLimit:
    """Foretells a case's time from the costliest that each of its ops has had."""

    def __init__(self) -> None:
        self._costliest: dict[str, tuple[int, float]] = {}

    @classmethod
    def of(cls, stack: Stack) -> "DisplayLimit | None":
        return cls() if backend_of(stack).may_drive_a_display and platforms.has_display() else None

    def allows(self, program: Program) -> bool:
        cost = program.cost()
        known = (self._costliest.get(call.op, (0, 1.0)) for call in program.calls())
        return cost <= _SAFE_COST or all(
            cost * seconds <= _MOST_SECONDS * largest for largest, seconds in known
        )

    def note(self, program: Program, outcome: Outcome) -> None:
        cost = program.cost()
        for call in program.calls() if outcome.verdict == "passed" else ():
            if 2 * cost >= self._costliest.get(call.op, (0, 0))[0]:
                self._costliest[call.op] = cost, outcome.device_seconds
