"""One run, from opening the devices to its last status."""

import contextlib
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil
import structlog

from fuzzer.app.model import TracedModel
from fuzzer.app.trace import Context
from fuzzer.corpus import status as status_file
from fuzzer.corpus.finding import new_entry, now
from fuzzer.corpus.status import Status
from fuzzer.corpus.store import Corpus
from fuzzer.generate.schedule import Schedule
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.pool import CannotOpen, DeviceGone, Pool
from fuzzer.pool.process import Stopped
from fuzzer.program.outcomes import Stack
from fuzzer.program.steps import Program
from fuzzer.program.switches import changed_flags, recordable
from fuzzer.service.notify import Notifier
from fuzzer.settings import Settings, seconds
from fuzzer.supervisor import devices, journal
from fuzzer.supervisor.cases import case_of
from fuzzer.supervisor.lanes import Lanes, Shared
from fuzzer.supervisor.records import Records
from fuzzer.triage.trial import MOST_TAKEDOWNS, Budget, Culprit

log = structlog.get_logger()
_TICK = 0.25
_STATUS_SECONDS = 2
_MOST_GRACE = 30  # Seconds past the deadline, to finish triage.


@dataclass(frozen=True)
class Ending:
    text: str
    exit_status: int = 0


DONE, INTERRUPTED = Ending("finished"), Ending("stopped early")
NOTHING_CHECKED = Ending("nothing could be checked", 3)
DEVICE_GONE = 4


def budget_of(settings: Settings) -> Budget:
    takedowns = float("inf") if settings.provoke else MOST_TAKEDOWNS
    return Budget(seconds(settings.triage_budget), takedowns=takedowns)


class Campaign:
    def __init__(
        self,
        settings: Settings,
        make_schedule: Callable[[int], Schedule],
        model: TracedModel | None = None,
    ) -> None:
        self.model = model
        self._settings, self._make_schedule = settings, make_schedule
        self._setup = devices.setup_source(settings)
        self._baseline = Corpus(Path(settings.baseline)).require() if settings.baseline else None
        self.corpus = Corpus(Path(settings.corpus))
        self.corpus.check_writable()
        seed = random.randrange(10**9) if settings.seed is None else settings.seed
        started = psutil.Process().create_time()
        self.status = Status(os.getpid(), started, now(), seed, seconds(settings.duration))
        self.records: Records | None = None
        self.lanes: list[Lanes] = []
        self.interrupted = False  # Signal handlers set this, and nothing else.
        self._launcher, self._notifier = Launcher(spawn=settings.spawn), Notifier()
        self._shared: Shared | None = None
        self._threads: list[threading.Thread] = []
        self._errors: list[Exception] = []
        self._resources = contextlib.ExitStack()
        self._recent: deque[tuple[float, int]] = deque(maxlen=int(30 / _TICK))

    def run(self, show: Callable[["Campaign"], object]) -> Ending:
        """This thread only keeps time and reports, so that nothing a worker does can stall it."""
        self._notifier.send(ready=1, status="starting")
        with self._resources:
            self._start_thread(self._open)
            try:
                ending = self._keep_time(show)
            finally:
                self._notifier.send(stopping=1)
                self._launcher.stop.set()
                deadline = time.monotonic() + 6
                for thread in self._threads:
                    thread.join(max(deadline - time.monotonic(), 0))
                self._launcher.close()
            self.status.ended, self.status.doing = ending.text, "nothing"
            self._publish()
        return ending

    def _start_thread(self, work: Callable[[], object]) -> None:
        def guarded() -> None:
            try:
                work()
            except Stopped:
                pass
            except Exception as error:
                self._errors.append(error)
            self._launcher.stop.wait()  # On Linux, the forkserver dies with the thread that started it.

        self._threads.append(thread := threading.Thread(target=guarded, daemon=True))
        thread.start()

    def _open(self) -> None:
        """The devices are tried before the corpus is touched, so that a typo changes nothing."""
        settings = self._settings
        pools: list[Pool] = []
        try:
            names = devices.device_names(self._launcher, settings)
            recorded = self.model.context if self.model else Context({}, {})
            context = recorded.switches, changed_flags(recorded.flags)
            for name in names:
                pool = devices.make_pool(self._launcher, settings, name, len(names), *context)
                pools.append(pool)
                self.status.doing = f"opening {name or 'the device'}"
                pool.open().close()
        except CannotOpen as error:
            self._file_unopenable(error, pools[-1].stack if pools else Stack("cuda"))
            raise
        records = self._open_corpus()
        kept = self._resources.enter_context(journal.keeping(self.corpus, records.save))
        shared = Shared(
            records, kept, self.status.tally, budget_of(settings), self.status.duration, self._setup
        )
        shared.on_given = self.model.note if self.model else shared.on_given
        shared.fuzzing.set()
        self.status.stacks = [pool.stack for pool in pools]
        for number, pool in enumerate(pools):
            lanes = Lanes(pool, self._make_schedule(self.status.seed + number), shared, number)
            lanes.docket.inherit()
            self.status.ops = lanes.schedule.ops()
            self.lanes.append(lanes)
            if pool.stack.automatic_cpu:
                log.warning(
                    "this torch is built for the CPU only, so the CPU's own kernels are tested"
                )
            log.info("fuzzing", device=str(pool.stack), workers=pool.workers, seed=self.status.seed)
        self._shared = shared
        for work in (work for lanes in self.lanes for work in lanes.work()):
            self._start_thread(work)

    def _open_corpus(self) -> Records:
        self._resources.enter_context(self.corpus.locked())
        self.records = Records(self.corpus, self._baseline)
        return self.records

    def _file_unopenable(self, error: CannotOpen, stack: Stack) -> None:
        failure = error.failure
        failure = msgspec.structs.replace(
            failure, cause=failure.cause or f"{failure.symptom} while opening the device"
        )
        stack = msgspec.structs.replace(
            stack, switches=recordable({**os.environ, **self._settings.env})
        )
        entry = new_entry(
            "confirmed",
            case_of(Culprit(Program(), failure), stack, bool(self._setup)),
            setup=self._setup,
        )
        records = self._open_corpus()
        if known := records.confirmed(entry.finding.id):
            records.count(entry := known)
        records.strikes(entry, stack.device)
        records.save(entry)

    def _keep_time(self, show: Callable[["Campaign"], object]) -> Ending:
        status, published = self.status, 0.0
        looked = time.monotonic()
        while not self.interrupted and not self._errors:
            time.sleep(_TICK)
            step, looked = time.monotonic() - looked, time.monotonic()
            if self._shared:
                status.elapsed += step
                if ending := self._ending(self._shared):
                    return ending
                self._describe()
            if looked - published >= _STATUS_SECONDS:
                published = looked
                self._publish()
            self._notifier.send(watchdog=1, status=self.line())
            show(self)
        match self._errors:
            case [CannotOpen() as error, *_]:
                return Ending(
                    f"nothing could be checked: opening the device: {error.failure.message}", 3
                )
            case [DeviceGone() as error, *_]:
                return Ending(f"gave up: {error}", DEVICE_GONE)
            case [error, *_]:
                raise error
        return INTERRUPTED

    def _ending(self, shared: Shared) -> Ending | None:
        status = self.status
        overtime = status.elapsed - status.duration
        if overtime < (0 if status.tally.cases else 60):  # A short run waits for its first case.
            return None
        shared.fuzzing.clear()
        grace = min(_MOST_GRACE, 5 + status.duration / 4)
        if overtime <= grace and any(lanes.docket.backlog() for lanes in self.lanes):
            return None
        return DONE if status.tally.checked or shared.records.seen else NOTHING_CHECKED

    def line(self) -> str:
        status = self.status
        left = round(max(status.duration - status.elapsed, 0))
        clock = f"{left // 3600}:{left // 60 % 60:02}:{left % 60:02}"
        return f"{clock} left, {status.cases_per_second:.0f} cases/s, {len(status.findings)} found; {status.doing}"

    def _describe(self) -> None:
        status = self.status
        self._recent.append((status.elapsed, status.tally.cases))
        then, cases = self._recent[0]
        status.cases_per_second = round(
            (status.tally.cases - cases) / max(status.elapsed - then, 1), 1
        )
        waits = [
            f"waiting for {one.pool.waiting_for}" for one in self.lanes if one.pool.waiting_for
        ]
        jobs = [
            f"{job.doing} {job.entry.finding.id}"
            for one in self.lanes
            for job in [*one.docket.active]
        ]
        status.doing = ", ".join(waits or ["fuzzing"] * (status.elapsed < status.duration) + jobs)

    def _publish(self) -> None:
        if self.records is None:
            return
        self.records.flush()
        self.status.findings = list(self.records.seen)
        with self._shared.tally_lock if self._shared else contextlib.nullcontext():
            encoded = msgspec.json.encode(self.status)
        status_file.write(self.corpus, encoded)
