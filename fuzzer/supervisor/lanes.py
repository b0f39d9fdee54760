"""The threads that keep one device busy: some fuzz, and two do triage."""

import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from fuzzer.corpus.status import Tally
from fuzzer.generate.schedule import Schedule, is_free
from fuzzer.pool.pool import Pool
from fuzzer.pool.runner import Runner
from fuzzer.program.outcomes import Avoid, Outcome, Request
from fuzzer.program.steps import Program
from fuzzer.supervisor.casework import Casework
from fuzzer.supervisor.docket import Docket
from fuzzer.supervisor.journal import Journal
from fuzzer.supervisor.records import Records, is_cumulative
from fuzzer.triage.trial import Budget

_VETERAN_FROM = 1200  # Seconds. In a run this long, one worker is never retired for its age.


@dataclass
class Shared:
    """What the lanes of every device have in common."""

    records: Records
    journal: Journal
    tally: Tally
    budget: Budget
    duration: float
    setup: str
    on_given: Callable[[Program, Outcome], object] = lambda *_: None  # Such as a traced call.
    fuzzing: threading.Event = field(default_factory=threading.Event)
    tally_lock: threading.Lock = field(default_factory=threading.Lock)


class Lanes:
    def __init__(self, pool: Pool, schedule: Schedule, shared: Shared, number: int) -> None:
        self.pool, self.schedule, self._shared, self._number = pool, schedule, shared, number
        self.docket = Docket(pool, shared.records, shared.setup)
        self._stop = pool.launcher.stop
        self._frozen = [
            (entry.case.program, *entry.case.also_running)
            for entry in shared.records.all("suspected freeze")
        ]
        self._frozen_ops = _ops_that_froze(self._frozen)

    def work(self) -> list[Callable[[], None]]:
        fuzzers = [lambda lane=lane: self._fuzz(lane) for lane in range(self.pool.workers)]
        return [*fuzzers, lambda: self._triage(hangs=False), lambda: self._triage(hangs=True)]

    def _record(self, lane: object, programs: list[Program]) -> None:
        self._shared.journal.record(f"{self._number}-{lane}", self.pool.stack, programs)

    def _fuzz(self, lane: int) -> None:
        runner = Runner(self.pool, veteran=lane == 0 and self._shared.duration >= _VETERAN_FROM)
        lends_core = lane > 0 and lane == self.pool.workers - 1
        counted: list[Avoid] = []
        try:
            while not self._stop.is_set() and self._shared.fuzzing.is_set():
                if self.pool.is_full():
                    self._wait_for_memory(runner)
                elif lends_core and self.docket.needs_a_core():
                    self._record(lane, [])
                    self._stop.wait(0.25)
                else:
                    avoid = self._shared.records.avoid.get(self.pool.stack.device, ())
                    if (cumulative := [a for a in avoid if is_cumulative(a)]) != counted:
                        counted = cumulative
                        runner.close()  # Its calls so far went uncounted.
                    self._run_batch(lane, runner, avoid)
        finally:
            runner.close()

    def _wait_for_memory(self, runner: Runner) -> None:
        runner.close()
        self.pool.waiting_for = "memory"
        self._stop.wait(10)
        runner.ready()

    def _run_batch(self, lane: int, runner: Runner, avoid: tuple[Avoid, ...]) -> None:
        paused = self.docket.paused_ops() | self._frozen_ops
        batch = self.schedule.next_batch(self.pool.room(), paused)
        programs = [
            program
            for program in batch.programs
            if is_free(program, paused) and not any(program in some for some in self._frozen)
        ]
        if batch.strategy is None and programs and not self.pool.room(1).holds(programs[0]):
            self._shared.on_given(
                programs.pop(), Outcome("out of memory", reason="it would not fit")
            )
        if not programs:
            self.schedule.charge(batch, batch.tier.longest / 10)
            self._stop.wait(0.01)
            return
        self._record(lane, programs)
        cost = programs[0].cost() if len(programs) == 1 else 2**batch.tier.high
        while programs:
            runner.ready()
            history, started = runner.history, time.monotonic()
            outcomes, went_down = runner.run_some([Request(p, avoid=avoid) for p in programs], cost)
            self.schedule.charge(batch, time.monotonic() - started, len(outcomes))
            last, program = outcomes[-1], programs[len(outcomes) - 1]
            programs = programs[len(outcomes) :]
            if went_down and not self.pool.claim_blame():
                continue
            if batch.strategy is None:
                self._shared.on_given(program, last)
            with self._shared.tally_lock:
                for outcome in outcomes:
                    self._shared.tally.add(outcome)
            if last.failure:
                self.docket.report(program, last.failure, list(history)[:-1], went_down)
                if last.retire:
                    return  # Its variants would most likely die the same way.

    def _triage(self, hangs: bool) -> None:
        lane, shared = "hangs" if hangs else "triage", self._shared
        runner = Runner(self.pool, lambda program: self._record(lane, [program]))
        casework = Casework(
            runner,
            shared.records,
            shared.budget,
            self.schedule.relatives,
            self.docket.report,
            shared.setup,
        )
        idle_rounds = 0
        try:
            while not self._stop.is_set():
                idle_rounds = 0 if self.docket.serve_one(casework, hangs) else idle_rounds + 1
                if idle_rounds == 1:
                    self._record(lane, [])
                elif idle_rounds == 50:
                    runner.close()
        finally:
            runner.close()


def _ops_that_froze(freezes: list[tuple[Program, ...]]) -> set[str]:
    """The ops of a lone suspect, and those that were running in two freezes."""
    ops = [{call.op for program in suspects for call in program.calls()} for suspects in freezes]
    lone = [found for found, suspects in zip(ops, freezes) if len(suspects) == 1]
    return set().union(*lone, *(first & second for first, second in itertools.combinations(ops, 2)))
