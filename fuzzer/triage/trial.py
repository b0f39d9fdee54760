"""Asks whether a candidate still shows the same fault, within a budget."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from fuzzer.corpus.finding import Finding, Summary
from fuzzer.program.cases import Case
from fuzzer.program.outcomes import Failure, Outcome
from fuzzer.program.protocol import Avoid, Focus, Request, Wait
from fuzzer.program.steps import Program
from fuzzer.program.workarounds import Route
from fuzzer.settings import Settings, seconds

Relatives = Callable[[str], Sequence[Program]]  # Lone calls of an op, and of its family.
OnOther = Callable[[Program, Failure], None]
MOST_TAKEDOWNS = 3
_TRANSFERS = ("upload", "download")


class Runs(Protocol):
    takedowns: int  # How often the fault under study has taken the device down.

    def run(
        self,
        request: Request,
        *,
        fresh: bool = False,
        alone: bool = False,
        wait: Wait = "usual",
        routes: tuple[Route, ...] = (),
        limit: float = math.inf,
    ) -> Outcome:
        """`fresh`: in a new worker. `alone`: with the device otherwise idle. `limit`: in seconds."""

    def fits(self, program: Program) -> bool: ...

    def most_bytes(self) -> int: ...


class Spent(Exception):
    """The budget is used up."""


@dataclass(frozen=True)
class Budget:
    seconds: float = 60
    hangs: int = 14  # Each costs a timeout, and on a real GPU perhaps a reset.
    takedowns: float = MOST_TAKEDOWNS

    @classmethod
    def of(cls, settings: Settings) -> "Budget":
        takedowns = math.inf if settings.provoke else MOST_TAKEDOWNS
        return cls(seconds(settings.triage_budget), takedowns=takedowns)

    def forbids(self, finding: Summary) -> bool:
        """Whether its case has done too much harm to be run unasked."""
        stayed_down = finding.stayed_down and self.takedowns < math.inf
        return stayed_down or finding.takedowns >= self.takedowns


def wait_for(failure: Failure) -> Wait:
    return "short" if failure.symptom == "hang" else "usual"


def avoid_of(finding: Finding, everywhere: bool = False) -> Avoid | None:
    # A stray write may corrupt the worker's own memory.
    fatal = not all(way.startswith(("wrong", "imprecise")) for way in finding.case.all_ways)
    if finding.rule is None or (finding.is_apart and not fatal):  # Steering would hide real faults.
        return None
    is_harmless = finding.case.failure.symptom != "hang" and not finding.takedowns
    if is_harmless and finding.rule.kernel in _TRANSFERS and not any(finding.rule.clauses):
        return None  # Every program has these, so nothing else would be tested.
    # A kernel that fails only inside one op may be innocent, and every program may launch it.
    raises = is_harmless and finding.case.failure.symptom == "error"
    if raises and finding.site and not finding.site.is_direct:
        return Avoid(finding.id, finding.rule, fatal, finding.ops, confined=True)
    costly = fatal or finding.rule.after  # To meet again through another op.
    return Avoid(finding.id, finding.rule, fatal, None if everywhere or costly else finding.ops)


def careful(program: Program, **options: object) -> Request:
    return Request(program, careful=not program.deferred, **options)  # type: ignore[arg-type]


def _is_abort_for(seen: Failure, error: Failure) -> bool:
    """While its kernels are watched, an error in a backward pass aborts some backends."""
    is_there = seen.backward and error.backward and seen.step == error.step
    return is_there and (seen.symptom, error.symptom) == ("crash", "error")


class Trial:
    def __init__(
        self,
        runner: Runs,
        case: Case,
        budget: Budget,
        avoid: tuple[Avoid, ...] = (),
        on_other: OnOther = lambda *_: None,
        gives_way: Callable[[], bool] = bool,
    ) -> None:
        """`on_other` hears of failures that are not the case's. `gives_way` ends it early."""
        self.runner, self.case, self.avoid = runner, case, avoid
        self.fresh = case.first_call or case.failure.phase == "idle"
        self.hasty = case.failure.symptom == "wrong"  # A gross error then needs less proof.
        self.budget, self.on_other = budget, on_other
        self.confidence = 0.998  # That a flaky fault shows, if it can.
        self._gives_way, self.gave_way = gives_way, False
        self._deadline, self._hangs = time.monotonic() + budget.seconds, 0

    def run(self, program: Program, focus: Focus | None = None, validate: bool = False) -> Outcome:
        """`validate`: the arguments were edited, so the CPU must accept them first."""
        self.gave_way = self._gives_way()
        if (
            self.gave_way
            or time.monotonic() > self._deadline
            or self._hangs >= self.budget.hangs
            or self.runner.takedowns >= self.budget.takedowns
        ):
            raise Spent
        if not self.runner.fits(program):
            return Outcome("out of memory")
        tries = self.case.rate.tries_to_explore(self.confidence)
        judge = self.case.silent or validate
        seconds = self.budget.seconds / 6
        request = careful(
            program, tries=tries, seconds=seconds, judge=judge, focus=focus, avoid=self.avoid
        )
        request = replace(request, suspected=self.hasty, edited=validate)
        if not judge and self.case.failure.phase != "download":
            request = replace(request, careful=False)
        wait = wait_for(self.case.failure)
        outcome = self.runner.run(request, fresh=self.fresh or program.has_loop(), wait=wait)
        if outcome.verdict == "avoided" and outcome.retire:
            outcome = self.runner.run(request, wait=wait)
        if (failure := outcome.failure) and _is_abort_for(failure, self.case.failure):
            outcome = replace(outcome, failure=self.case.failure)
        if outcome.failure:
            self._hangs += outcome.failure.symptom == "hang"
            if not self.case.matches(outcome.failure):
                self.on_other(outcome.lead or program, outcome.failure)
        if outcome.verdict == "passed" and outcome.tries < math.ceil(tries / 2):
            return Outcome("inconclusive")
        return outcome

    def fails(self, program: Program, focus: Focus | None = None, validate: bool = False) -> bool:
        return self.case.matches(self.run(program, focus, validate).failure)
