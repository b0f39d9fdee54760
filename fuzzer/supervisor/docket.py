"""The triage that waits for one device, and the threads' view of it."""

import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial

import structlog

from fuzzer.corpus.finding import Entry, new_entry
from fuzzer.pool import kernel_log
from fuzzer.pool.pool import DeviceGone, Pool
from fuzzer.pool.process import Stopped
from fuzzer.program.outcomes import SILENT, Failure
from fuzzer.program.steps import Program
from fuzzer.supervisor.cases import case_of, signature
from fuzzer.supervisor.casework import Casework
from fuzzer.supervisor.records import Records
from fuzzer.supervisor.remedy import find_workaround
from fuzzer.triage.trial import Culprit

log = structlog.get_logger()
_MOST_ALIKE = 3  # Suspects of one op, symptom and dtype that wait at once. More only raise a count.
_RESET_SECONDS = 1.0
_WORKAROUND_ATTEMPTS = 3
_PERSISTENCE = 50_000, 60.0  # Tries and seconds.


class Urgency(IntEnum):
    RECHECK = 0
    SUSPECT = 1
    WORKAROUND = 2
    SPARE_TIME = 3


@dataclass(eq=False)
class Job:
    urgency: Urgency
    entry: Entry
    doing: str
    work: Callable[[Casework], object]
    not_before: float = field(default_factory=time.monotonic)

    @property
    def hangs(self) -> bool:
        """Hangs are slow and idle, so they have a thread of their own."""
        return self.entry.case.failure.symptom == "hang"


class Docket:
    def __init__(self, pool: Pool, records: Records, setup: str) -> None:
        self._pool, self._records, self._setup = pool, records, setup
        self._waiting: list[Job] = []
        self.active: list[Job] = []
        self._spent: Counter[tuple[object, ...]] = Counter()
        self._attempts: dict[Entry, tuple[int, int]] = {}  # And how many findings were mended then.
        self._last_death = -_RESET_SECONDS
        self._lock = records.lock
        self._changed = threading.Condition(self._lock)

    def inherit(self) -> None:
        """What earlier runs found, or left unfinished."""
        for entry in self._records.all("confirmed"):
            self._add(
                Job(Urgency.RECHECK, entry, "rechecking", partial(self._recheck, entry=entry))
            )
        for entry in self._own("pending"):
            self._add(
                Job(Urgency.SUSPECT, entry, "confirming", partial(self._investigate, entry=entry))
            )
        for entry in self._own("unconfirmed"):
            self._persist_later(entry)

    def _own(self, status: str) -> list[Entry]:
        """That a suspect does not recur on another device would say nothing."""
        entries = self._records.all(status)
        return [entry for entry in entries if entry.case.stack.device == self._pool.stack.device]

    def report(
        self,
        program: Program,
        failure: Failure,
        history: Sequence[Program] = (),
        went_down: bool = False,
    ) -> None:
        """Saves a failure at once, and queues its triage."""
        case = case_of(Culprit(program, failure), self._pool.stack, bool(self._setup))
        fatal, moment = failure.symptom not in SILENT, time.monotonic()
        with self._lock:
            collateral = fatal and not went_down and moment - self._last_death < _RESET_SECONDS
            self._last_death = moment if fatal else self._last_death
            alike = [
                entry
                for entry in self._records.all("pending")
                if signature(entry.case) == signature(case)
                and (failure.cause or entry.case.program.dtype == program.dtype)
            ]
            entry = new_entry("pending", case, setup=self._setup)
            twins = [
                e
                for e in self._records.all("pending", "unconfirmed")
                if e.finding.id == entry.finding.id
            ]
            if twins or len(alike) >= (1 if failure.symptom == "hang" else _MOST_ALIKE):
                self._records.count((twins or alike)[-1])
                return
            entry.finding.takedowns = int(went_down)
            self._records.save(entry)
            work = partial(self._investigate, entry=entry, history=history, collateral=collateral)
            self._add(Job(Urgency.SUSPECT, entry, "confirming", work))
        if fatal and self._pool.stack.device != "cpu":
            entry.finding.kernel_log = kernel_log.recent()

    def paused_ops(self) -> set[str]:
        """Ops that are being triaged, hang or took the device down, until they have a rule."""
        with self._lock:
            jobs = (job for job in self._waiting + self.active if job.urgency <= Urgency.SUSPECT)
            ops = {
                job.entry.case.failure.op
                for job in jobs
                if job in self.active or job.hangs or job.entry.finding.takedowns
            }
            return ops | {
                entry.case.failure.op
                for entry in self._records.all("confirmed", "unconfirmed")
                if entry.finding.takedowns >= 3 and entry.finding.rule is None
            }

    def backlog(self) -> int:
        with self._lock:
            return sum(job.urgency < Urgency.SPARE_TIME for job in self._waiting + self.active)

    def needs_a_core(self) -> bool:
        return any(not job.hangs for job in self.active)

    def serve_one(self, casework: Casework, hangs: bool) -> bool:
        """The most urgent job goes first, and then the kind of failure that has wasted least time."""
        with self._changed:
            now = time.monotonic()
            ready = [job for job in self._waiting if job.hangs == hangs and job.not_before <= now]
            if not ready:
                self._changed.wait(0.2)
                return False
            job = min(
                ready,
                key=lambda j: (
                    j.urgency,
                    self._spent[signature(j.entry.case)],
                    j.entry.case.program.cost(),
                ),
            )
            self._waiting.remove(job)
            self.active.append(job)
        known = len(self._records.seen)
        try:
            job.work(casework)
        except (Stopped, DeviceGone):
            raise
        except Exception:  # One odd case must not end the night. It stays on disk as it was.
            log.error("triage failed", finding=job.entry.finding.id, error=traceback.format_exc())
        finally:
            with self._lock:
                self.active.remove(job)
                # After a new finding, its look-alikes are quick to settle.
                if len(self._records.seen) == known and job.urgency == Urgency.SUSPECT:
                    self._spent[signature(job.entry.case)] += round(time.monotonic() - now)
                self._queue_workarounds()
        return True

    def _add(self, job: Job) -> None:
        with self._changed:
            self._waiting.append(job)
            self._changed.notify_all()

    def _queue_workarounds(self) -> None:
        """A detour may need another fault's workaround first, so a poor result is tried again."""
        queued = {job.entry for job in self._waiting + self.active}
        seen = list(self._records.seen.values())
        mended = sum(entry.finding.workaround is not None for entry in seen)
        for entry in seen if not self._pool.settings.workarounds else ():
            finding, (attempts, mended_then) = entry.finding, self._attempts.get(entry, (0, 0))
            poor = finding.workaround is None or finding.workaround.kind == "cpu"
            retry = poor and 0 < attempts < _WORKAROUND_ATTEMPTS and mended > mended_then + 1
            if (
                finding.rule
                and entry not in queued
                and (retry or (not finding.workarounds_tried and attempts < 10))
            ):
                self._attempts[entry] = attempts + 1, len(seen) if retry else mended
                work = partial(find_workaround, entry=entry)
                urgency = Urgency.SPARE_TIME if retry else Urgency.WORKAROUND
                not_before = time.monotonic() + 120 * retry
                self._add(Job(urgency, entry, "seeking a workaround for", work, not_before))

    def _recheck(self, casework: Casework, entry: Entry) -> None:
        casework.recheck(entry)
        rule = entry.finding.rule
        if entry.finding.id in self._records.seen and (rule is None or not rule.evidence):
            self._add(Job(Urgency.RECHECK, entry, "explaining", lambda w: w.explain(entry)))

    def _investigate(
        self,
        casework: Casework,
        entry: Entry,
        history: Sequence[Program] = (),
        collateral: bool = False,
    ) -> None:
        casework.investigate(entry, history, collateral)
        if entry.finding.status == "unconfirmed":
            self._persist_later(entry)

    def _persist_later(self, entry: Entry, delay: float = 0) -> None:
        def persist(casework: Casework) -> None:
            casework.persist(entry, *_PERSISTENCE)
            if any(other is entry for other in self._records.all("unconfirmed")):
                self._persist_later(entry, max(4 * delay, 900))

        if entry.case.program.steps and self._pool.room(1).holds(entry.case.program):
            self._add(
                Job(Urgency.SPARE_TIME, entry, "repeating", persist, time.monotonic() + delay)
            )
