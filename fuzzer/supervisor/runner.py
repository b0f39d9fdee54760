"""Runs requests on a device through one worker after another."""

import contextlib
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from fuzzer.corpus.privacy import scrubbed
from fuzzer.program.outcomes import SILENT, Avoid, Outcome, Request
from fuzzer.program.remedies import Remedy
from fuzzer.program.steps import Program
from fuzzer.supervisor.bench import Bench
from fuzzer.supervisor.process import Stopped, Worker
from fuzzer.supervisor.stalls import Patience
from fuzzer.triage.trial import Wait

MOST_PROGRAMS = 4000  # A worker's age, and so the longest history that triage replays.
_SMALL_COST = 2**18


class Runner:
    """For one thread. `before` hears of each program that is about to run."""

    def __init__(
        self,
        bench: Bench,
        before: Callable[[Program], object] = lambda _: None,
        veteran: bool = False,
    ) -> None:
        self.bench, self._before, self._veteran = bench, before, veteran
        self.history: deque[Program] = deque(maxlen=MOST_PROGRAMS)
        self.takedowns = 0
        self._worker: Worker | None = None
        self._epoch = 0
        self._avoid: tuple[Avoid, ...] = ()
        self._remedies: tuple[Remedy, ...] = ()

    def close(self) -> None:
        worker, self._worker = self._worker, None
        self.history, self._avoid = deque(maxlen=MOST_PROGRAMS), ()
        if worker:
            worker.close()

    def fits(self, program: Program) -> bool:
        return self.bench.room(1).holds(program)

    def ready(self) -> None:
        if self._worker and self._epoch != self.bench.epoch:  # A reset kills every context.
            self.close()
        if self._worker is None and self._remedies:
            self._worker = self.bench.open_with(self._remedies)
        elif self._worker is None:
            self._worker = self.bench.open()
        self._epoch = self.bench.epoch

    def run(
        self,
        request: Request,
        *,
        fresh: bool = False,
        alone: bool = False,
        wait: Wait = "usual",
        remedies: tuple[Remedy, ...] = (),
    ) -> Outcome:
        """For triage: an outcome that an outage or an outside kill spoiled is tried again."""
        if (fresh and self.history) or remedies != self._remedies:
            self.close()
        self._remedies = remedies
        outages = 0
        for _ in range(3):
            self._before(request.program)
            outcome, went_down = self.run_once(request, alone, wait)
            outages += went_down
            if outages == 2:  # Twice is no coincidence.
                self.takedowns += 2
                break
            if not went_down and not outcome.reason.startswith("killed"):
                break
        return outcome

    def run_once(
        self, request: Request, alone: bool = False, wait: Wait = "usual"
    ) -> tuple[Outcome, bool]:
        """The outcome, and whether the device was down after it."""
        if self.bench.launcher.stop.is_set():
            raise Stopped
        self.ready()
        worker, epoch, cost = self._worker, self._epoch, request.program.cost()
        if worker is None:
            return Outcome("lost", reason="the device does not open with these workarounds"), False
        if request.avoid is self._avoid:
            request = replace(request, avoid=None)
        elif request.avoid is not None:
            self._avoid = request.avoid
        # A hang is waited out beside the others, so that it doesn't hold up the night.
        with self.bench.turn(alone) if alone or wait == "usual" else contextlib.nullcontext():
            outcome = worker.run(request, self._patience(wait, cost))
        self.history.append(request.program)
        if cost < _SMALL_COST or wait == "long":
            compiling = Patience(worker.slowest.idle, worker.slowest.busy - _allowance(cost))
            self.bench.slowest_call = self.bench.slowest_call.covering(compiling)
        worker.slowest = Patience(0, 0)
        if outcome.free_memory is not None:
            self.bench.free_memory = outcome.free_memory
        failure = outcome.failure
        old = len(self.history) == MOST_PROGRAMS and not self._veteran
        if outcome.retire or old or (failure and failure.symptom == "overwrite"):
            self.close()
        if failure is None:
            return outcome, False
        if failure.symptom not in SILENT:
            self._remedies = ()  # A fresh, plain worker is the health check.
            self.ready()
        failure = scrubbed(failure, self.bench.settings.env)
        return replace(outcome, failure=failure), self.bench.epoch != epoch

    def _patience(self, wait: Wait, cost: int) -> Patience:
        slow, most = self.bench.slowest_call, self.bench.patience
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
