"""Makes a failure recur in a fresh worker: as it is, by repetition, or after the worker's history."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace as changed

from msgspec.structs import replace

from fuzzer.program import edits
from fuzzer.program.outcomes import SILENT, Avoid, Failure, Outcome, Rate, Request
from fuzzer.program.steps import Action, Call, Input, Loop, Program
from fuzzer.triage.trial import Budget, Culprit, OnOther, Runner, Spent, Wait, careful, wait_for

_REPEAT_SECONDS = 4.0
_REPEATS = 1000


class SlowNotHung(Exception):
    """Given time, the call finished."""


class Confirmation:
    def __init__(self, runner: Runner, failure: Failure, budget: Budget, on_other: OnOther) -> None:
        self._on_other = on_other
        self._runner, self._failure, self._budget = runner, failure, budget
        self._wait = wait_for(failure)

    def confirm(
        self, program: Program, history: Sequence[Program] = (), avoid: tuple[Avoid, ...] = ()
    ) -> Culprit | None:
        # Reading back after each step places a failure exactly, unless it hides it.
        stepwise = replace(program, deferred=False)
        once = edits.without(stepwise, (s.name for s in program.steps if isinstance(s, Loop)))
        alone = edits.only(once, self._failure.step)
        step = program.step(self._failure.step)
        if self._failure.phase == "upload" and isinstance(step, Call) and step.backward:
            gradient = Input(step.name, step.shape or (), layout=step.backward.layout)
            alone = edits.with_steps(alone, [gradient])
        with contextlib.suppress(Spent):
            return (
                self._directly(once)
                or self._after_releasing(once)
                or self.by_repeating(alone)
                or (self.by_repeating(once) if once != alone else None)
                or (self._directly(stepwise) if stepwise != once else None)
                or (self.by_repeating(program) if program != stepwise else None)
                or self._from_history(stepwise, history, avoid)
            )
        return None

    def _fresh(self, request: Request, wait: Wait | None = None) -> Outcome:
        if self._runner.takedowns >= self._budget.takedowns:
            raise Spent
        # A GPU reset kills its neighbours too. The long wait would hold them up for minutes.
        alone = self._failure.symptom not in SILENT and wait is None
        return self._runner.run(request, fresh=True, alone=alone, wait=wait or self._wait)

    def _directly(self, program: Program) -> Culprit | None:
        failure = self._fresh(careful(program)).failure
        if failure and failure.instead:
            return self._directly(failure.instead) or Culprit(program, failure)
        if failure and failure.symptom == "hang":
            failure = self._fresh(careful(program), "long").failure
            if failure is None and self._fresh(careful(program)).failure is None:
                raise SlowNotHung  # The runner has now learned how slow this device is.
        return measured(self._runner, Culprit(program, failure), self._budget) if failure else None

    def by_repeating(
        self, program: Program, tries: int = _REPEATS, seconds: float = _REPEAT_SECONDS
    ) -> Culprit | None:
        """A cumulative fault strikes at the same count every time; a flaky one does not."""
        silent = self._failure.symptom in SILENT
        request = careful(
            program, tries=tries, seconds=seconds * (1 if silent else 4), judge=silent
        )
        first = self._fresh(request)
        if first.failure is None:
            return None
        if silent and first.failure.symptom not in SILENT:  # Repetition has met another fault.
            self._on_other(program, first.failure)
            return None
        again = replace(request, tries=first.tries, seconds=0)
        checks = 1 if first.tries > 30 else 4
        repeats = (self._fresh(again) for _ in range(checks))
        steady = all(other.failure and other.tries == first.tries for other in repeats)
        if steady and first.tries > 1 and not program.has_loop():
            return Culprit(edits.looped(program, first.tries), first.failure, Rate(2, 2))
        culprit = measured(
            self._runner, Culprit(program, first.failure, Rate(1, first.tries)), self._budget
        )
        return culprit if culprit.rate.failures > 1 else None

    def _after_releasing(self, program: Program) -> Culprit | None:
        """Emptying the allocator's cache is the likeliest history to matter, and quick to try."""
        release = Program((Action("release", "empty_cache"),))
        return self._directly(edits.after([release], program))

    def _from_history(
        self, program: Program, history: Sequence[Program], avoid: tuple[Avoid, ...]
    ) -> Culprit | None:
        deadline = time.monotonic() + self._budget.seconds
        hangs = 0

        def fails_after(earlier: Sequence[Program]) -> bool:
            nonlocal hangs
            if hangs >= self._budget.hangs or self._runner.takedowns >= self._budget.takedowns:
                raise Spent
            for place, one in enumerate(earlier):
                if time.monotonic() > deadline:
                    raise Spent
                request = Request(one, judge=False, avoid=avoid if place == 0 else None)
                self._runner.run(request, fresh=place == 0, wait=self._wait)
            failure = self._runner.run(careful(program), wait=self._wait).failure
            hangs += bool(failure and failure.symptom == "hang")
            return failure is not None

        length = 1
        while history and not fails_after(history[-length:]):
            if length >= len(history):
                return None
            length *= 4
        needed = list(history[-length:])
        with contextlib.suppress(Spent):
            chunk = len(needed) // 2
            while chunk:
                start = 0
                while start < len(needed):
                    rest = needed[:start] + needed[start + chunk :]
                    if rest and fails_after(rest):
                        needed = rest
                    else:
                        start += chunk
                chunk //= 2
        return self._directly(edits.after(needed, program)) if needed else None


def measured(runner: Runner, culprit: Culprit, budget: Budget, seconds: float = 2) -> Culprit:
    """Run it again and again, for its rate and for the ways in which it fails."""
    hangs = culprit.failure.symptom == "hang"
    wanted = 2 if hangs else 24
    failures, tries = culprit.rate.failures, culprit.rate.tries
    ways, started = set(culprit.ways), time.monotonic()
    patience = max(50, 20 * tries // failures)
    for _ in range(wanted - 1):
        overdue = time.monotonic() - started > (seconds if failures > 3 else 5 * seconds)
        if overdue or runner.takedowns >= budget.takedowns:
            break
        request = careful(culprit.program, tries=patience, seconds=5 * seconds)
        wait = wait_for(culprit.failure)
        outcome = runner.run(request, fresh=culprit.program.has_loop(), wait=wait)
        if outcome.failure is None and failures == tries:  # Perhaps only a first call fails.
            fresh = [runner.run(careful(culprit.program), fresh=True, wait=wait) for _ in range(2)]
            if all(other.failure for other in fresh):
                return changed(culprit, rate=Rate(failures + 2, tries + 2), first_call=True)
        tries += outcome.tries
        if outcome.failure and outcome.failure.step == culprit.failure.step:
            failures += 1
            ways.add(outcome.failure.way())
    return changed(culprit, rate=Rate(failures, tries), ways=frozenset(ways))
