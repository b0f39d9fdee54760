"""Runs requests on a device through one worker after another."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from fuzzer.corpus.privacy import scrubbed
from fuzzer.pool.pool import Pool
from fuzzer.pool.process import Stopped, Worker
from fuzzer.pool.stalls import Patience
from fuzzer.program.outcomes import SILENT, Avoid, Outcome, Request
from fuzzer.program.steps import Program
from fuzzer.program.workarounds import Route
from fuzzer.triage.trial import Wait

_MOST_PROGRAMS = 4000  # A worker's age, and the longest history that triage replays.
_LIFE_PER_OPENING = 50  # It lives longer where replacing it would eat the night.
_SMALL_COST = 2**18


class Runner:
    """For one thread. `before` hears of each program that is about to run."""

    def __init__(
        self,
        pool: Pool,
        before: Callable[[Program], object] = lambda _: None,
        veteran: bool = False,
    ) -> None:
        self.pool, self._before, self._veteran = pool, before, veteran
        self.history: deque[Program] = deque(maxlen=_MOST_PROGRAMS)
        self.takedowns = 0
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

    def ready(self) -> None:
        if self._worker and self._epoch != self.pool.epoch:  # A reset kills every context.
            self.close()
        if self._worker is None:
            started, pool = time.monotonic(), self.pool
            self._worker = pool.open_with(self._routes) if self._routes else pool.open()
            self._young_until = started + _LIFE_PER_OPENING * (time.monotonic() - started)
        self._epoch = self.pool.epoch

    def run(
        self,
        request: Request,
        *,
        fresh: bool = False,
        alone: bool = False,
        wait: Wait = "usual",
        routes: tuple[Route, ...] = (),
    ) -> Outcome:
        """For triage: an outcome that an outage or an outside kill spoiled is tried again."""
        if (fresh and self.history) or routes != self._routes:
            self.close()
        self._routes = routes
        outages = 0
        for _ in range(3):
            self._before(request.program)
            [outcome], went_down = self.run_some([request], request.program.cost(), alone, wait)
            outages += went_down
            if outages == 2:  # Twice is no coincidence.
                self.takedowns += 2
                break
            if not went_down and not outcome.reason.startswith("killed"):
                break
        return outcome

    def run_some(
        self, requests: Sequence[Request], cost: int, alone: bool = False, wait: Wait = "usual"
    ) -> tuple[list[Outcome], bool]:
        """The outcomes of the first few, and whether the device was down after the last of those.

        `cost` is that of the costliest. All must avoid the same faults.
        """
        if self.pool.launcher.stop.is_set():
            raise Stopped
        self.ready()
        worker, epoch = self._worker, self._epoch
        if worker is None:
            return [
                Outcome("lost", reason="the device does not open with these workarounds")
            ], False
        # A hang is waited out beside the others, so that it doesn't hold up the night.
        with (
            self.pool.sharing.take(alone) if alone or wait == "usual" else contextlib.nullcontext()
        ):
            outcomes = worker.run(self._abridged(requests), self._patience(wait, cost))
        self.history.extend(request.program for request in requests[: len(outcomes)])
        if cost <= _SMALL_COST or wait == "long":
            compiling = Patience(worker.slowest.idle, worker.slowest.busy - _allowance(cost))
            self.pool.slowest_call = self.pool.slowest_call.covering(compiling)
        worker.slowest = Patience(0, 0)
        last, failure = outcomes[-1], outcomes[-1].failure
        if last.free_memory is not None:
            self.pool.free_memory = last.free_memory
        if last.retire or self._is_old() or (failure and failure.symptom == "overwrite"):
            self.close()
        if failure is None:
            return outcomes, False
        if failure.symptom not in SILENT:
            self._routes = ()  # A fresh, plain worker is the health check.
            self.ready()
        outcomes[-1] = replace(last, failure=scrubbed(failure, self.pool.settings.env))
        return outcomes, self.pool.epoch != epoch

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
