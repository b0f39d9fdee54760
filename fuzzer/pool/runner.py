"""Runs requests on a device through one worker after another."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from msgspec.structs import replace

from fuzzer.corpus.finding import Finding
from fuzzer.corpus.privacy import scrubbed
from fuzzer.pool.outages import Suspect
from fuzzer.pool.pool import Pool
from fuzzer.pool.process import Stopped, Worker
from fuzzer.pool.stalls import Patience
from fuzzer.program.cases import Case
from fuzzer.program.outcomes import BETWEEN_CALLS, SILENT, Outcome
from fuzzer.program.protocol import Avoid, Request, Wait
from fuzzer.program.steps import Program
from fuzzer.program.workarounds import Route

_MOST_PROGRAMS = 4000  # A worker's age, and the longest history that triage replays.
_LIFE_PER_OPENING = 50  # It lives longer where replacing it would eat the night.
_SMALL_COST = 2**18


class Runner:
    """For one thread. `announce` hears of each program that is about to run."""

    def __init__(
        self,
        pool: Pool,
        announce: Callable[[Program], object] = lambda _: None,
        veteran: bool = False,
    ) -> None:
        self.pool, self.announce, self._veteran = pool, announce, veteran
        self.history: deque[Program] = deque(maxlen=_MOST_PROGRAMS)
        self.takedowns = 0
        self.studied: Finding | None = None
        self.waits_for_recovery = True  # To make sure of a first outage.
        self._suspect: Suspect | None = None
        self._killed: Program | None = None  # What the last worker was running, if it was killed.
        self._worker: Worker | None = None
        self._epoch = 0
        self._young_until = 0.0
        self._avoid: tuple[Avoid, ...] = ()
        self._routes: tuple[Route, ...] = ()

    def close(self) -> None:
        worker, self._worker = self._worker, None
        self.history, self._avoid = deque(maxlen=_MOST_PROGRAMS), ()
        if worker:
            worker.close()

    def fits(self, program: Program) -> bool:
        return self.pool.room(1).holds(program)

    def most_bytes(self) -> int:
        return self.pool.room(1).host

    def study(self, finding: Finding) -> None:
        """What follows is run for this finding, which answers for the outages."""
        self.studied, self.takedowns = finding, finding.takedowns

    def ready(self) -> None:
        if self._worker and self._epoch != self.pool.epoch:  # A reset kills every context.
            self.close()
        if self._worker is None:
            self._open(
                partial(self.pool.open_with, self._routes) if self._routes else self.pool.open
            )

    def _open(self, opening: Callable[[], Worker | None]) -> None:
        started = time.monotonic()
        self._worker = opening()
        self._young_until = started + _LIFE_PER_OPENING * (time.monotonic() - started)
        self._epoch = self.pool.epoch - self.pool.is_down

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
        """For triage: an outcome that an outage or an outside kill may have spoiled is tried again."""
        if (fresh and self.history) or routes != self._routes:
            self.close()
        for _ in range(3):
            self._routes = routes
            self.announce(request.program)
            [outcome] = self.run_some([request], request.program.cost(), alone, wait, limit)
            blame = self.check_device()
            self.takedowns += blame == "guilty"
            if blame == "guilty" and (self.takedowns > 1 or not self.waits_for_recovery):
                return outcome  # Twice is no coincidence.
            if blame is None and not self.was_killed(outcome):
                break
        if blame or (outcome.failure and outcome.failure.op == BETWEEN_CALLS):
            return Outcome("lost", reason="it failed outside its calls", retire=True)
        return outcome

    def run_some(
        self,
        requests: Sequence[Request],
        cost: int,
        alone: bool = False,
        wait: Wait = "usual",
        limit: float = math.inf,
    ) -> list[Outcome]:
        """The outcomes of the first few. Write down a failure, and then call `check_device`.

        `cost` is that of the costliest. All must avoid the same faults.
        """
        if self.pool.launcher.stop.is_set():
            raise Stopped
        self.ready()
        if (worker := self._worker) is None:
            return [Outcome("lost", reason="the device does not open with these workarounds")]
        # A hang is waited out beside the others, so that it doesn't hold up the night.
        with (
            self.pool.sharing.take(alone) if alone or wait == "usual" else contextlib.nullcontext()
        ):
            if wait == "long":  # It may well spin for minutes, so it gets only what others leave.
                worker.lower_priority()
            outcomes = worker.run(
                self._abridged(requests), self._patience(wait, cost), limit, self._killed
            )
            last, program = outcomes[-1], requests[len(outcomes) - 1].program
            if last.failure:
                failure = scrubbed(last.failure, self.pool.settings.env)
                outcomes[-1] = replace(last, failure=failure)
                self._note(Case(program, failure, self.pool.stack), last.span)
        self._killed = program if self.was_killed(last) else None
        self.history.extend(request.program for request in requests[: len(outcomes)])
        if cost <= _SMALL_COST or wait == "long":
            compiling = Patience(worker.slowest.idle, worker.slowest.busy - _allowance(cost))
            self.pool.slowest_call = self.pool.slowest_call.covering(compiling)
        worker.slowest = Patience(0, 0)
        if last.free_memory is not None:
            self.pool.free_memory = last.free_memory
        if (
            last.retire
            or wait == "long"
            or self._is_old()
            or (last.failure and last.failure.symptom == "overwrite")
        ):
            self.close()
        return outcomes

    def check_device(self) -> Literal["guilty", "bystander"] | None:
        """After a fatal failure: its part in an outage, if there is one. This waits for no recovery."""
        if (suspect := self._suspect) is None:
            return None
        pool, epoch, self._suspect = self.pool, self._epoch, None
        try:
            self.close()
            self._routes = ()  # A fresh, plain worker is the health check.
            for _ in range(3):  # It may be killed as it starts, which says nothing.
                if self._worker is None and pool.epoch == epoch:
                    self._open(pool.try_open)
            if pool.epoch == epoch:
                return None
            return "guilty" if pool.outages.blames(suspect, (pool.epoch + 1) // 2) else "bystander"
        finally:
            pool.outages.suspects.remove(suspect)

    @staticmethod
    def was_killed(outcome: Outcome) -> bool:
        return outcome.verdict == "lost" and outcome.reason.startswith("killed")

    def _note(self, case: Case, span: tuple[float, float]) -> None:
        if case.failure.symptom not in SILENT:
            studied = self.studied
            same = studied and studied.case.failure.signature() == case.failure.signature()
            key = studied.key if studied and same else None
            self._suspect = Suspect(case, span, key, familiar=bool(same) and not self.takedowns)
            self.pool.outages.suspects.append(self._suspect)

    def _abridged(self, requests: Sequence[Request]) -> list[Request]:
        """The worker remembers what to avoid."""
        abridged = [replace(request, avoid=None) for request in requests]
        if (avoid := requests[0].avoid) is not None and avoid is not self._avoid:
            abridged[0], self._avoid = requests[0], avoid
        return abridged

    def _is_old(self) -> bool:
        nearly_full = len(self.history) > _MOST_PROGRAMS - 100  # A batch must still fit.
        return nearly_full and not self._veteran and time.monotonic() > self._young_until

    def _patience(self, wait: Wait, cost: int) -> Patience:
        slow, most = self.pool.slowest_call, self.pool.patience
        idle, busy = {"short": (2, 2), "usual": (6, 15), "long": (most / 4, most)}[wait]
        idle, busy = min(idle, most), min(busy, most)
        cost *= 10 if wait == "long" else 1  # Some CPU kernels are that much slower than others.
        return Patience(
            max(idle, 2 * slow.idle) + _allowance(cost) / 20,
            max(busy, 2 * slow.busy) + _allowance(cost),
        )


def _allowance(cost: int) -> float:
    """Seconds for honest work on a slow device."""
    return cost * 2e-7
