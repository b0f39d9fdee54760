"""Makes a failure recur in a fresh worker: as it is, by repetition, or after the worker's history."""

import contextlib
import math
import time
from collections.abc import Sequence

from msgspec.structs import replace

from fuzzer.program import edits
from fuzzer.program.cases import Case, Rate
from fuzzer.program.outcomes import BETWEEN_CALLS, SILENT, Failure, Outcome
from fuzzer.program.protocol import Avoid, Request, Wait
from fuzzer.program.rules import Rule
from fuzzer.program.sizes import Size, shape_of
from fuzzer.program.steps import Action, Call, Input, Loop, Program, Ref
from fuzzer.triage.trial import Budget, OnOther, Runs, Spent, careful, wait_for

_REPEAT_SECONDS = 4.0
_REPEATS = 1000
_RECENT_PROGRAMS = 256  # That may have set off a delayed death.
_CHEAP = 2**22
_PLAINEST_OP = "torch.neg"
_PAUSE = Action("pause", "pause")
_NOTHING = Avoid("", Rule("", ()), True, None)


class NoFault(Exception):
    """The failure has been shown not to be the device's."""


class Confirmation:
    def __init__(self, runner: Runs, seen: Case, budget: Budget, on_other: OnOther) -> None:
        self._runner, self._seen, self._budget, self._on_other = runner, seen, budget, on_other
        self._failure, self._wait = seen.failure, wait_for(seen.failure)

    def confirm(
        self, history: Sequence[Program] = (), avoid: tuple[Avoid, ...] = ()
    ) -> Case | None:
        program = self._seen.program
        with contextlib.suppress(Spent):
            if self._failure.op == BETWEEN_CALLS:
                found = self._after_a_pause([*history, program], avoid)
                # The device alone survives the program, so a second death is the reference's.
                if not found and self._fresh(careful(program)).verdict == "lost":
                    raise NoFault("the CPU reference crashed")
                return found
            found = self._as_seen(program, history, avoid)
            return found or next(filter(None, map(self._directly, self._seen.also_running)), None)
        return None

    def _as_seen(
        self, program: Program, history: Sequence[Program], avoid: tuple[Avoid, ...]
    ) -> Case | None:
        # Reading back after each step places a failure exactly, unless it hides it.
        stepwise, once = replace(program, deferred=False), _once(program)
        alone = edits.only(once, self._failure.step)
        step = program.step(self._failure.step)
        if self._failure.phase == "upload" and isinstance(step, Call) and step.backward:
            gradient = Input(step.name, step.shape or (), layout=step.backward.layout)
            alone = edits.with_steps(alone, [gradient])
        crashed = self._failure.symptom == "crash"
        return (
            self._directly(once)
            or self._unless_it_is_ours(once)
            or self._after_releasing(once)
            or (self._after_a_pause([*history, program], avoid) if crashed else None)
            or self.by_repeating(alone)
            or (self.by_repeating(once) if once != alone else None)
            or (self._directly(stepwise) if stepwise != once else None)
            or (self.by_repeating(program) if program != stepwise else None)
            or self._from_history(stepwise, history, avoid)
        )

    def _unless_it_is_ours(self, program: Program) -> Case | None:
        """Steering is a dispatch mode, under which torch takes other paths, with bugs of their own."""
        if self._failure.symptom in ("error", "wrong"):
            watched = careful(program, avoid=(_NOTHING,), on_host=True)
            if self._seen.matches(self._fresh(watched).failure):
                raise NoFault("torch does this on the CPU too, but only while it is watched")
        return None

    def _case(self, program: Program, failure: Failure, tries: int = 1) -> Case:
        return Case(program, failure, self._seen.stack, Rate(1, tries))

    def _fresh(self, request: Request, wait: Wait | None = None) -> Outcome:
        if self._runner.takedowns >= self._budget.takedowns:
            raise Spent
        # A GPU reset kills its neighbours too. The long wait would hold them up for minutes.
        alone = (
            self._failure.symptom not in SILENT and wait is None and self._seen.stack.type != "cpu"
        )
        return self._runner.run(request, fresh=True, alone=alone, wait=wait or self._wait)

    def _directly(self, program: Program) -> Case | None:
        failure = self._fresh(careful(program)).failure
        if failure and failure.instead:
            return self._directly(failure.instead) or self._case(program, failure)
        if failure and (plainest := _plainest_in_its_region(program, failure)):
            if (case := self._directly(plainest)) and case.matches(failure):
                return case
        if failure and failure.symptom == "hang":
            failure = self._fresh(careful(program), "long").failure
            if failure is None and self._fresh(careful(program)).failure is None:
                raise NoFault("slow, but not hung")  # The runner has now learned how slow.
        if failure is None:
            return None
        return measured(self._runner, self._case(program, failure), self._budget, runs=8)

    def by_repeating(
        self, program: Program, tries: int = _REPEATS, seconds: float = _REPEAT_SECONDS
    ) -> Case | None:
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
            looped = self._case(edits.looped(program, first.tries), first.failure)
            return replace(looped, rate=Rate(1 + checks, 1 + checks))
        case = measured(self._runner, self._case(program, first.failure, first.tries), self._budget)
        return case if case.rate.failures > 1 else None

    def _after_releasing(self, program: Program) -> Case | None:
        """Emptying the allocator's cache is the likeliest history to matter, and quick to try."""
        release = Program((Action("release", "empty_cache"),))
        return self._directly(edits.after([release], program))

    def _after_a_pause(self, recent: Sequence[Program], avoid: tuple[Avoid, ...]) -> Case | None:
        """A driver's own thread may die some time after the call that broke it."""

        def die(programs: Sequence[Program]) -> bool:
            requests = (
                Request(p, judge=False, avoid=avoid) for p in (*programs, Program((_PAUSE,)))
            )
            outcomes = (self._runner.run(one, fresh=not n) for n, one in enumerate(requests))
            return any(
                outcome.retire and outcome.verdict in ("failed", "lost") for outcome in outcomes
            )

        suspects = [one for one in recent[-_RECENT_PROGRAMS:] if one.cost() < _CHEAP] or recent[-1:]
        if not die(suspects):
            return None
        while (half := len(suspects) // 2) and self._runner.takedowns < self._budget.takedowns:
            suspects = suspects[half:] if die(suspects[half:]) else suspects[:half]
        if not die([once := _once(suspects[0])]):
            return None
        return self._directly(replace(once, steps=(*once.steps, _PAUSE)))

    def _from_history(
        self, program: Program, history: Sequence[Program], avoid: tuple[Avoid, ...]
    ) -> Case | None:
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


def _plainest_in_its_region(program: Program, failure: Failure) -> Program | None:
    """A missing wait between streams spoils every op, and is still one fault."""
    if not (failure.region and failure.mismatch) or failure.op == _PLAINEST_OP:
        return None
    shapes = [shape_of(call.shape or (), program.sizes) for call in program.calls() if call.region]
    length = max(map(math.prod, (failure.mismatch.shape, *shapes)))
    x = Input("operand", (Size("length"),))
    # Under the failing step's name, or the two failures would not match.
    call = Call(failure.step, _PLAINEST_OP, (Ref(x.name),), shape=x.shape, region=failure.region)
    return Program((x, call), {"length": length}, dtype=program.dtype)


def _once(program: Program) -> Program:
    loops = (step.name for step in program.steps if isinstance(step, Loop))
    return edits.without(replace(program, deferred=False), loops)


def measured(runner: Runs, case: Case, budget: Budget, seconds: float = 2, runs: int = 24) -> Case:
    """Run it again and again, for its rate and for the ways in which it fails."""
    hangs = case.failure.symptom == "hang"
    wanted = 2 if hangs else runs
    failures, tries = case.rate.failures, case.rate.tries
    ways, started = set(case.ways), time.monotonic()
    patience = max(50, 20 * tries // failures)
    for _ in range(wanted - 1):
        overdue = time.monotonic() - started > (seconds if failures > 3 else 5 * seconds)
        if overdue or runner.takedowns >= budget.takedowns:
            break
        request = careful(case.program, tries=patience, seconds=5 * seconds)
        wait = wait_for(case.failure)
        outcome = runner.run(request, fresh=case.program.has_loop(), wait=wait)
        if outcome.failure is None and failures == tries:  # Perhaps only a first call fails.
            fresh = [runner.run(careful(case.program), fresh=True, wait=wait) for _ in range(2)]
            if all(other.failure for other in fresh):
                return replace(case, rate=Rate(failures + 2, tries + 2), first_call=True)
        tries += outcome.tries
        if outcome.failure and outcome.failure.step == case.failure.step:
            failures += 1
            ways.add(outcome.failure.way())
    return replace(
        case, rate=Rate(failures, tries), ways=tuple(sorted(ways - {case.failure.way()}))
    )
