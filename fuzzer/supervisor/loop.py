"""One run. Its loop keeps time and owns the findings, and other threads send it events."""

import contextlib
import os
import random
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ParamSpec

import psutil
import structlog

from fuzzer.app.model import TracedModel
from fuzzer.app.trace import Context
from fuzzer.backends import backend_of
from fuzzer.corpus import arrivals
from fuzzer.corpus import status as status_file
from fuzzer.corpus.finding import Key, new_finding, now
from fuzzer.corpus.status import Status
from fuzzer.corpus.store import Corpus
from fuzzer.generate.schedule import Schedule
from fuzzer.pool import devices
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.pool import CannotOpen, DeviceGone, Pool
from fuzzer.pool.process import Stopped
from fuzzer.pool.runner import Runner
from fuzzer.program.cases import Case
from fuzzer.program.flags import changed_flags
from fuzzer.program.outcomes import Outcome
from fuzzer.program.steps import Program
from fuzzer.settings import Settings, seconds
from fuzzer.supervisor import journal, transitions
from fuzzer.supervisor.findings import Findings
from fuzzer.supervisor.fuzzing import Fuzzer
from fuzzer.supervisor.inbox import Inbox
from fuzzer.supervisor.journal import Journal
from fuzzer.supervisor.keeper import Keeper, Transition
from fuzzer.supervisor.outages import OutageRecorder
from fuzzer.supervisor.queue import Job, Queue, Role
from fuzzer.supervisor.stages import Triage
from fuzzer.supervisor.station import Station
from fuzzer.triage.trial import Budget

log = structlog.get_logger()
_Event = ParamSpec("_Event")
_TICK = 0.25
_STATUS_SECONDS = 2
_MOST_GRACE = 30  # Seconds past the deadline, to finish triage.
_FIRST_CASE_SECONDS = 60  # A short run waits this much longer for it.


@dataclass(frozen=True)
class Ending:
    text: str
    exit_status: int = 0


DONE, INTERRUPTED = Ending("finished"), Ending("stopped early")
NOTHING_CHECKED, DEVICE_GONE = 3, 4


@dataclass(frozen=True)
class Plan:
    """What to test."""

    schedule: Callable[[int], Schedule]  # From a seed.
    skipped: frozenset[str] = frozenset()  # Ops that no program may call.
    left_out: frozenset[str] = frozenset()  # Ops whose stored findings are not run.
    model: TracedModel | None = None


class Run:
    def __init__(self, settings: Settings, plan: Plan, supervisors: int = 1) -> None:
        self._supervisors = supervisors
        self._settings, self.plan, self.skipped = settings, plan, plan.skipped
        devices.check_setup(settings)
        self._baseline = Corpus(Path(settings.baseline)).require() if settings.baseline else None
        self.corpus = Corpus(Path(settings.corpus))
        self.corpus.check_writable()
        seed = random.randrange(10**9) if settings.seed is None else settings.seed
        started = psutil.Process().create_time()
        self.status = Status(os.getpid(), started, now(), seed, seconds(settings.duration))
        self.keeper: Keeper | None = None
        self.stations: list[Station] = []
        self.interrupted = False  # Signal handlers set this, and nothing else.
        self.fuzzing = threading.Event()
        self._budget, self._launcher = Budget.of(settings), Launcher(spawn=settings.spawn)
        self._pools: list[Pool] = []
        self._inbox, self._resources = Inbox(), contextlib.ExitStack()
        self._journal: Journal | None = None
        self._threads: list[threading.Thread] = []
        self._errors: list[Exception] = []
        self._recent: deque[tuple[float, int]] = deque(maxlen=int(30 / _TICK))

    def run(self, on_tick: Callable[[], object], on_stopping: Callable[[], object]) -> Ending:
        """This thread never waits for a worker, so that nothing a worker does can stall it."""
        with self._resources:
            self._start_thread(self._open)
            try:
                ending = self._keep_time(on_tick)
            finally:
                on_stopping()
                self._stop()
            for pool in (
                one for one in self._pools if one.is_down and ending.exit_status == DEVICE_GONE
            ):
                if self.keeper:
                    self.keeper.apply(transitions.never_came_back, pool.stack.device)
            self.status.ended, self.status.doing = ending.text, "nothing"
            self._publish()
        return ending

    # Events, which other threads send

    @property
    def findings(self) -> Findings:
        return self.keeper.findings if self.keeper else Findings()

    def apply(
        self, transition: Transition[_Event], *args: _Event.args, **kwargs: _Event.kwargs
    ) -> Findings:
        return self._inbox.call(lambda: self._apply(lambda old: transition(old, *args, **kwargs)))

    def journal(self, station: Station, thread: str, programs: Sequence[Program]) -> None:
        if self._journal:
            name = f"{self.stations.index(station)}-{thread}"
            self._journal.record(name, station.pool.stack, programs)

    def count(self, station: Station, outcomes: Sequence[Outcome], given: Program | None) -> None:
        def add() -> None:
            tally = self.status.tally
            station.checked -= tally.checked
            for outcome in outcomes:
                tally.add(outcome)
            station.checked += tally.checked
            if given and self.plan.model:
                self.plan.model.note(given, outcomes[-1])

        self._inbox.post(add)

    def report(self, station: Station, case: Case, history: Sequence[Program]) -> Key:
        seen = new_finding("pending", case)

        def save() -> Key:
            home = self._apply(lambda old: transitions.failed(old, seen)).home_of(case)
            assert home
            if home.status == "pending":
                station.histories.keep(home.key, history)
                station.queue.held.add(home.key)
            return home.key

        return self._inbox.call(save)

    def canaries_passed(self, station: Station) -> None:
        def note() -> None:
            station.worked_for = self.status.elapsed
            if self.findings.ailing:
                self._apply(lambda old: transitions.recovered(old, station.pool.stack.device))

        self._inbox.post(note)

    def release(self, station: Station, key: Key, kernel_log: str) -> None:
        if kernel_log:
            self.apply(transitions.amended, key, kernel_log=kernel_log)
        self._inbox.post(lambda: station.queue.held.discard(key))

    # The other threads

    def _start_thread(self, work: Callable[[], object]) -> None:
        def guarded() -> None:
            try:
                work()
            except Stopped:
                pass
            except Exception as error:
                self._inbox.post(partial(self._errors.append, error))
            self._launcher.stop.wait()  # On Linux, the forkserver dies with the thread that started it.

        self._threads.append(thread := threading.Thread(target=guarded, daemon=True))
        thread.start()

    def _open(self) -> None:
        """The devices are tried before the corpus is touched, so that a typo changes nothing."""
        settings, launcher = self._settings, self._launcher
        recorded = self.plan.model.context if self.plan.model else Context({}, {})
        try:
            names = devices.device_names(launcher, settings, self._pools.append)
            sharers = len(names) * self._supervisors
            self._pools = [
                devices.make_pool(
                    launcher,
                    settings,
                    name,
                    sharers,
                    recorded.switches,
                    changed_flags(recorded.flags),
                )
                for name in names
            ]
            for pool in self._pools:
                devices.open_and_fit(pool, settings, sharers)
        except CannotOpen as error:
            self._inbox.call(self._open_corpus)
            self.apply(transitions.would_not_open, new_finding("confirmed", error.case))
            raise
        self._inbox.call(self._start)

    def _triage(self, station: Station, role: Role) -> None:
        record = partial(self.journal, station, role.name)
        runner = Runner(station.pool, lambda program: record([program]))
        triage = Triage(
            runner,
            self,
            self._budget,
            station.schedule.relatives,
            skipped=lambda: self.skipped | station.frozen_ops,
            worked_for=lambda: station.worked_for,
            is_wanted=lambda: (
                station.orders.triage_is_wanted
                and (role is not Role.HANGS or station.queue.is_closing)
            ),
        )
        idle_rounds = 0
        with contextlib.closing(runner):
            while not self._launcher.stop.is_set():
                if job := self._inbox.call(partial(self._take, station, role)):
                    self._do(station, triage, job)
                    record([])
                    idle_rounds = 0
                elif not self._launcher.stop.wait(0.2) and (idle_rounds := idle_rounds + 1) == 50:
                    runner.close()

    def _do(self, station: Station, triage: Triage, job: Job) -> None:
        started, known = time.monotonic(), len(self.findings.struck)
        try:
            triage.do(job, station.histories.of(job.finding.key))
        except (Stopped, DeviceGone):
            raise
        except Exception:  # One odd case must not end the night. It stays on disk as it was.
            log.error("triage failed", finding=job.finding.id, error=traceback.format_exc())
        is_news = len(self.findings.struck) > known
        self._inbox.call(partial(self._finish, station, job, time.monotonic() - started, is_news))

    # The loop's own thread

    def _apply(self, transition: Callable[[Findings], Findings]) -> Findings:
        assert self.keeper
        findings = self.keeper.apply(transition)
        for station in self.stations:
            station.refresh(findings)
        return findings

    def _take(self, station: Station, role: Role) -> Job | None:
        busy = {job.finding.key for other in self.stations for job in other.queue.active}
        if job := station.queue.take(self.findings, role, busy, self.status.elapsed):
            station.refresh(self.findings)
        return job

    def _finish(self, station: Station, job: Job, seconds: float, is_news: bool) -> None:
        station.queue.finish(job, self.findings, seconds, is_news, self.status.elapsed)
        station.histories.forget(job.finding.key)
        station.refresh(self.findings)

    def _open_corpus(self) -> Keeper:
        self._resources.enter_context(self.corpus.locked())
        self.keeper = Keeper(self.corpus, self._baseline)
        return self.keeper

    def _start(self) -> None:
        if self._launcher.stop.is_set():
            return
        self._journal = self._resources.enter_context(journal.keeping(self._open_corpus()))
        self.status.stacks = [pool.stack for pool in self._pools]
        self.status.elapsed = 0
        self.fuzzing.set()
        for number, pool in enumerate(self._pools):
            pool.outages.watcher = OutageRecorder(self)
            schedule = self.plan.schedule(self.status.seed + number)
            queue = Queue(pool.stack, self._budget, self.plan.left_out)
            self.stations.append(
                station := Station(pool, schedule, queue, self.findings, self._budget)
            )
            self.status.ops = schedule.ops()
            if pool.stack.automatic_cpu:
                log.warning(
                    "this torch is built for the CPU only, so the CPU's own kernels are tested"
                )
            log.info("fuzzing", device=str(pool.stack), workers=pool.workers, seed=self.status.seed)
            for thread in range(pool.workers):
                self._start_thread(Fuzzer(self, station, thread, self.status.duration).run)
            roles = [Role.OTHERS, Role.HANGS, *[Role.HELPER] * (pool.workers > 1)]
            bears_few = pool.workers == backend_of(pool.stack).most_workers == 1
            for role in [Role.ALL] if bears_few else roles:
                self._start_thread(partial(self._triage, station, role))

    def _stop(self) -> None:
        if self._journal:
            self._journal.close()
        self._launcher.stop.set()
        deadline = time.monotonic() + 6
        while time.monotonic() < deadline and any(thread.is_alive() for thread in self._threads):
            self._inbox.serve(0.02)  # Their last words may be failures.
        self._inbox.serve(0.01)
        self._launcher.close()

    def _keep_time(self, on_tick: Callable[[], object]) -> Ending:
        published, looked = 0.0, time.monotonic()
        on_tick()
        while not self.interrupted and not self._errors:
            self._inbox.serve(_TICK)
            step, looked = time.monotonic() - looked, time.monotonic()
            # Opening is not part of the duration, but waiting to open is.
            if self.stations or self._waits():
                self.status.elapsed += step
                if self._is_over():
                    return self._ending(DONE)
            self._describe()
            if looked - published >= _STATUS_SECONDS:
                published = looked
                for finding in arrivals.take(self.corpus) if self.stations else ():
                    self._apply(partial(transitions.heard_of, finding=finding))
                self._publish()
            on_tick()
        match self._errors:
            case [CannotOpen() as error, *_]:
                return Ending(
                    f"nothing could be checked: opening the device: {error}", NOTHING_CHECKED
                )
            case [DeviceGone() as error, *_]:
                return Ending(f"gave up: {error}", DEVICE_GONE)
            case [error, *_]:
                raise error
        return self._ending(INTERRUPTED)

    def _waits(self) -> list[str]:
        return [f"waiting for {pool.waiting_for}" for pool in self._pools if pool.waiting_for]

    def _is_over(self) -> bool:
        status = self.status
        overtime = status.elapsed - status.duration
        if overtime < (0 if status.tally.cases or self._waits() else _FIRST_CASE_SECONDS):
            return False
        self.fuzzing.clear()
        for station in (one for one in self.stations if not one.queue.is_closing):
            station.queue.is_closing = True
            station.refresh(self.findings)
        if any(station.queue.held for station in self.stations):
            return False  # It is not yet known whether the device has survived.
        has_work = any(s.queue.backlog(self.findings) or s.pool.is_down for s in self.stations)
        return not has_work or overtime > min(_MOST_GRACE, 5 + status.duration / 4)

    def _ending(self, usual: Ending) -> Ending:
        if usual is DONE and (down := [pool.stack.device for pool in self._pools if pool.is_down]):
            return Ending(f"{down[0]} was still down when the time ran out", DEVICE_GONE)
        idle = [
            station.pool.stack.device
            for station in self.stations
            if not station.checked and not self.findings.seen(station.pool.stack.device)
        ]
        if self.status.tally.steps.get("fuzzer error", 0) > self.status.tally.checked:
            return Ending("the fuzzer's own code failed on most steps", NOTHING_CHECKED)
        if self.stations and not idle:
            return usual
        where = f" on {' or '.join(idle)}" if len(self.stations) > 1 else ""
        why = [*self._waits(), *[usual.text] * (usual is INTERRUPTED)]
        return Ending(
            f"nothing could be checked{where}" + f" ({', '.join(why)})" * bool(why), NOTHING_CHECKED
        )

    def _describe(self) -> None:
        status = self.status
        self._recent.append((status.elapsed, status.tally.cases))
        then, cases = self._recent[0]
        status.cases_per_second = round(
            (status.tally.cases - cases) / max(status.elapsed - then, 1), 1
        )
        jobs = [
            f"{job.stage.value} {job.finding.id}" for s in self.stations for job in s.queue.active
        ]
        doing = (
            ["fuzzing"] * self.fuzzing.is_set() + jobs if self.stations else ["opening the device"]
        )
        status.doing = ", ".join(self._waits() or doing)

    def _publish(self) -> None:
        if self.keeper:
            self.keeper.flush()
            self.status.findings = [finding.id for finding in self.findings.seen()]
            status_file.write(self.corpus, self.status)
