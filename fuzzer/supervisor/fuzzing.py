"""The threads that keep one worker busy with new programs."""

import contextlib
import math
import random
import threading
import time
from collections.abc import Collection, Sequence
from typing import Protocol

from fuzzer import platforms
from fuzzer.corpus.finding import Key
from fuzzer.generate.schedule import Batch, is_free
from fuzzer.pool import kernel_log
from fuzzer.pool.runner import Runner
from fuzzer.program.cases import Case
from fuzzer.program.outcomes import Outcome
from fuzzer.program.protocol import Avoid, Request
from fuzzer.program.rules import CALLS
from fuzzer.program.steps import Program
from fuzzer.supervisor.compiling import with_other_layouts, with_other_values
from fuzzer.supervisor.station import Station
from fuzzer.triage import health

_CANARY_SECONDS, _SWEEP_AT = 15, 150
_SWEPT_BYTES = 3 * 2**26  # Of shared memory, which is slow to take, in a run of one second.
_REUSES, _MOST_REUSED_COST, _MOST_NEW_SHAPES = 4, 2**21, 2
_MOST_COMPILED = 500  # In one worker: the cache of MPS never shrinks.
_TOO_LONG = Outcome("unjudged", reason="it might outlast the time limit of a card with a display")
_VETERAN_FROM = 1200  # Seconds. In a run this long, one worker is never retired for its age.


class Supervisor(Protocol):
    """What a fuzzing thread asks of the loop."""

    fuzzing: threading.Event
    skipped: frozenset[str]

    def journal(self, station: Station, thread: str, programs: Sequence[Program]) -> None: ...

    def count(
        self, station: Station, outcomes: Sequence[Outcome], given: Program | None
    ) -> None: ...

    def report(self, station: Station, case: Case, history: Sequence[Program]) -> Key:
        """Returns once it is on disk. Triage leaves it alone until `release`."""

    def release(self, station: Station, key: Key, kernel_log: str) -> None: ...

    def canaries_passed(self, station: Station) -> None: ...


class Fuzzer:
    def __init__(self, loop: Supervisor, station: Station, number: int, duration: float) -> None:
        self._loop, self._station, self._number = loop, station, number
        self._pool, self._schedule = station.pool, station.schedule
        self._stop = station.pool.launcher.stop
        self._duration, self._started = duration, time.monotonic()
        self._next_canaries = 0.0 if number == 0 else math.inf
        self._next_sweep = min(duration * 0.7, _SWEEP_AT) if number == 0 else math.inf
        if number == 0 and station.pool.stack.own_memory:  # There it takes only a moment.
            self._next_sweep = 0
        self._compilations, self._compiled = station.compilations, 0
        self._rng = random.Random(number)
        self._runner = Runner(station.pool, veteran=number == 0 and duration >= _VETERAN_FROM)

    def run(self) -> None:
        lends_core = 0 < self._number == self._pool.workers - 1
        counted: list[Avoid] = []
        with contextlib.closing(self._runner):
            while not self._stop.is_set() and self._loop.fuzzing.is_set():
                orders = self._station.orders
                if self._pool.is_full():
                    self._wait_for_memory()
                elif orders.pause.everything or (lends_core and orders.lend_a_core):
                    self._journal([])
                    self._stop.wait(0.25)
                else:
                    if (cumulative := list(filter(_is_cumulative, orders.avoid))) != counted:
                        counted = cumulative
                        self._runner.close()  # Its calls so far went uncounted.
                    self._examine(orders.avoid)
                    self._run_batch(orders.avoid)
            self._journal([])

    def _journal(self, programs: Sequence[Program]) -> None:
        self._loop.journal(self._station, str(self._number), programs)

    def _wait_for_memory(self) -> None:
        self._runner.close()
        self._pool.waiting_for = "memory"
        self._stop.wait(10)
        self._runner.ready()

    def _paused(self) -> frozenset[str]:
        return self._station.orders.pause.ops | self._station.frozen_ops | self._loop.skipped

    def _examine(self, avoid: tuple[Avoid, ...]) -> None:
        """The device as a whole: canaries all night, and its memory once."""
        now = time.monotonic() - self._started
        if now >= self._next_canaries:
            self._next_canaries = now + _CANARY_SECONDS
            if all(self._passes(one, avoid) for one in health.canaries(self._paused())):
                self._loop.canaries_passed(self._station)
        if now >= self._next_sweep:
            self._next_sweep = math.inf
            if (size := self._sweepable()) >= 2**20:
                self._runner.close()  # Its cache holds memory that is to be tested.
                self._passes(health.sweep(size), (), alone=self._pool.stack.own_memory)
                self._runner.close()

    def _sweepable(self) -> int:
        """A device may share the host's memory, of which it then gets only a little."""
        stack = self._pool.stack
        if (
            stack.type == "cpu"
            or stack.opaque
            or self._pool.free_memory is None
            or self._station.frozen_programs
        ):
            return 0
        shared = min(platforms.free_host_memory() / 8, _SWEPT_BYTES * math.sqrt(self._duration))
        return int(min(self._pool.free_memory * 0.8, math.inf if stack.own_memory else shared))

    def _passes(self, program: Program, avoid: tuple[Avoid, ...], alone: bool = False) -> bool:
        self._journal([program])
        [outcome] = self._runner.run_some([Request(program, avoid=avoid)], program.cost(), alone)
        if outcome.failure:
            self._report(Case(program, outcome.failure, self._pool.stack), ())
        return outcome.verdict in ("passed", "unsupported", "avoided")

    def _run_batch(self, avoid: tuple[Avoid, ...]) -> None:
        resting = self._compilations.resting()
        batch = self._schedule.next_batch(self._pool.room(), paused := self._paused() | resting)
        if programs := self._runnable(batch, paused):
            self._reuse_shapes(batch, self._run(batch, programs, avoid), avoid)
            return
        self._schedule.charge(batch, batch.tier.longest / 10)
        if resting and (compiled := list(filter(self._may_reuse, self._runner.history))):
            again = with_other_values(self._rng.choice(compiled), _REUSES, self._rng)
            self._run(batch, again, avoid)
        else:
            self._stop.wait(0.01)
            self._compilations.add_work(0.01)

    def _runnable(self, batch: Batch, paused: Collection[str]) -> list[Program]:
        frozen, limit = self._station.frozen_programs, self._station.display_limit
        programs: list[Program] = []
        held: list[Program] = []
        for one in batch.programs:
            if not is_free(one, paused):
                held.append(one)
            elif one not in frozen:
                programs.append(one)
        self._schedule.give_back(batch, held)
        if batch.strategy is None:
            if programs and not self._runner.fits(programs[0]):
                unfit = Outcome("out of memory", reason="it would not fit")
                self._loop.count(self._station, [unfit], programs.pop())
            return programs
        if limit and (too_long := [one for one in programs if not limit.allows(one)]):
            self._loop.count(self._station, [_TOO_LONG] * len(too_long), None)
            programs = [one for one in programs if one not in too_long]
        if not batch.is_pass and any(map(self._compilations.compiles, programs[:1])):
            return programs[:_MOST_NEW_SHAPES]
        return programs

    def _run(
        self, batch: Batch, programs: list[Program], avoid: tuple[Avoid, ...]
    ) -> list[tuple[Program, Outcome]]:
        self._journal(programs)
        cost = max(programs[0].cost(), 2**batch.tier.high * (len(programs) > 1))
        ran: list[tuple[Program, Outcome]] = []
        retried = None
        while programs:
            self._runner.ready()
            history, started = self._runner.history, time.monotonic()
            outcomes = self._runner.run_some([Request(p, avoid=avoid) for p in programs], cost)
            self._schedule.charge(batch, seconds := time.monotonic() - started, len(outcomes))
            self._compilations.add_work(seconds)
            ran += zip(programs, outcomes)
            (program, last), programs = ran[-1], programs[len(outcomes) :]
            is_given = batch.strategy is None and program in batch.programs
            self._loop.count(self._station, outcomes, program if is_given else None)
            if Runner.was_killed(last) and program is not retried:  # It may have done that itself.
                programs.insert(0, retried := program)
            elif last.failure:
                self._report(
                    Case(last.lead or program, last.failure, self._pool.stack), list(history)[:-1]
                )
                if last.retire or not is_free(program, self._paused()):
                    self._schedule.give_back(batch, programs)
                    break  # Its variants would most likely fail the same way.
        if limit := self._station.display_limit:
            for program, outcome in ran:
                limit.note(program, outcome)
        return ran

    def _may_reuse(self, program: Program) -> bool:
        is_cheap = self._compilations.compiles(program) and program.cost() <= _MOST_REUSED_COST
        return is_cheap and is_free(program, self._paused())

    def _reuse_shapes(
        self, batch: Batch, ran: list[tuple[Program, Outcome]], avoid: tuple[Avoid, ...]
    ) -> None:
        """A second call tells compiling from slowness, and makes use of what was compiled."""
        compilations, rng = self._compilations, self._rng
        for program, first in (pair for pair in ran if compilations.is_suspect(*pair)):
            if not self._runner.history or not is_free(program, self._paused()):
                return
            again = self._run(batch, with_other_values(program, 1, rng), avoid)[0][1]
            compilations.compare(program, first, again)
            if self._may_reuse(program):
                self._compiled += 1
                more = with_other_values(program, _REUSES, rng)
                more += [] if compilations.resting() else with_other_layouts(program, 2, rng)
                for pair in self._run(batch, more, avoid):
                    if compilations.is_suspect(*pair):
                        compilations.charge(pair[1])
        if self._compiled > _MOST_COMPILED:
            self._compiled = 0
            self._runner.close()

    def _report(self, case: Case, history: Sequence[Program]) -> None:
        key = self._loop.report(self._station, case, history)
        self._runner.check_device()
        is_drivers = not case.silent and case.stack.type != "cpu"
        self._loop.release(self._station, key, kernel_log.recent() if is_drivers else "")


def _is_cumulative(avoid: Avoid) -> bool:
    return avoid.rule.mentions(CALLS)
