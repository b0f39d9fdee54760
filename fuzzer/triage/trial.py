"""Asks whether a candidate still shows the same fault, within a budget."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from msgspec.structs import replace

from fuzzer.program.outcomes import SILENT, Avoid, Failure, Focus, Outcome, Rate, Request
from fuzzer.program.steps import Program
from fuzzer.program.workarounds import Route

# How long a stalled worker is given: after a known hang, in fuzzing, or to rule out a compiler.
Wait = Literal["short", "usual", "long"]
OnOther = Callable[[Program, Failure], None]
MOST_TAKEDOWNS = 3


class Runner(Protocol):
    takedowns: int  # How often the fault under study has taken the device down.

    def run(
        self,
        request: Request,
        *,
        fresh: bool = False,
        alone: bool = False,
        wait: Wait = "usual",
        routes: tuple[Route, ...] = (),
    ) -> Outcome:
        """`fresh`: in a new worker. `alone`: with the device otherwise idle."""

    def fits(self, program: Program) -> bool: ...


@dataclass(frozen=True)
class Culprit:
    """A program that fails in a fresh worker."""

    program: Program
    failure: Failure
    rate: Rate = Rate(1, 1)  # noqa: RUF009
    ways: frozenset[str] = frozenset()  # Corrupted memory shows in several ways, by turns.
    first_call: bool = False  # It fails only once in each process.

    def matches(self, failure: Failure | None) -> bool:
        if failure is None or failure.step != self.failure.step:
            return False
        same_way = failure.way() in {self.failure.way(), *self.ways}
        return same_way and failure.backward == self.failure.backward

    @property
    def silent(self) -> bool:
        return self.failure.symptom in SILENT or bool(self.ways & set(SILENT))


class Spent(Exception):
    """The budget is used up."""


@dataclass(frozen=True)
class Budget:
    seconds: float = 60
    hangs: int = 14  # Each costs a timeout, and on a real GPU perhaps a reset.
    takedowns: float = MOST_TAKEDOWNS


def wait_for(failure: Failure) -> Wait:
    return "short" if failure.symptom == "hang" else "usual"


def careful(program: Program, **options: object) -> Request:
    return Request(program, careful=not program.deferred, **options)  # type: ignore[arg-type]


class Trial:
    def __init__(
        self,
        runner: Runner,
        culprit: Culprit,
        budget: Budget,
        avoid: tuple[Avoid, ...] = (),
        on_other: OnOther = lambda *_: None,
    ) -> None:
        """`on_other` hears of failures that are not the culprit's."""
        self.runner, self.culprit, self.avoid = runner, culprit, avoid
        self.fresh = culprit.first_call
        self.budget, self.on_other = budget, on_other
        self._deadline, self._hangs = time.monotonic() + budget.seconds, 0

    def run(self, program: Program, focus: Focus | None = None, validate: bool = False) -> Outcome:
        """`validate`: the arguments were edited, so the CPU must accept them first."""
        if (
            time.monotonic() > self._deadline
            or self._hangs >= self.budget.hangs
            or self.runner.takedowns >= self.budget.takedowns
        ):
            raise Spent
        if not self.runner.fits(program):
            return Outcome("out of memory")
        tries = self.culprit.rate.tries_to_see(0.998)
        judge = self.culprit.silent or validate
        seconds = self.budget.seconds / 6
        request = careful(
            program, tries=tries, seconds=seconds, judge=judge, focus=focus, avoid=self.avoid
        )
        if not judge and self.culprit.failure.phase != "download":
            request = replace(request, careful=False)
        wait = wait_for(self.culprit.failure)
        outcome = self.runner.run(request, fresh=self.fresh or program.has_loop(), wait=wait)
        if outcome.verdict == "avoided" and outcome.retire:
            outcome = self.runner.run(request, wait=wait)
        if outcome.failure:
            self._hangs += outcome.failure.symptom == "hang"
            if not self.culprit.matches(outcome.failure):
                self.on_other(program, outcome.failure)
        if outcome.verdict == "passed" and outcome.tries < math.ceil(tries / 2):
            return Outcome("inconclusive")
        return outcome

    def fails(self, program: Program, focus: Focus | None = None, validate: bool = False) -> bool:
        return self.culprit.matches(self.run(program, focus, validate).failure)
