"""The faults that a run knows of, kept in step with the corpus."""

import threading
from collections.abc import Sequence

import structlog
from msgspec.structs import replace

from fuzzer.corpus.finding import Entry, now
from fuzzer.corpus.store import Corpus
from fuzzer.errors import UsageError
from fuzzer.program.outcomes import SILENT, Avoid
from fuzzer.program.rules import CALLS

log = structlog.get_logger()


def warn_of_damage(error: UsageError) -> None:
    log.warning("skipping a damaged finding", error=str(error))


class Records:
    """Safe to share between threads."""

    def __init__(self, corpus: Corpus, baseline: Corpus | None = None) -> None:
        self.corpus, self.lock = corpus, threading.RLock()
        inherited = baseline.entries(warn_of_damage) if baseline else []
        own = corpus.entries(warn_of_damage)
        entries = [e for e in inherited if e.finding.status == "confirmed"] + own
        self._entries = {(e.finding.status == "confirmed", e.finding.id): e for e in entries}
        self._old = {
            e.finding.id
            for e in (inherited if baseline else own)
            if e.finding.status == "confirmed"
        }
        self._was_fixed = {e.finding.id for e in inherited + own if e.finding.fixed_on}
        self.seen: dict[str, Entry] = {}  # Confirmed in this run.
        self.fixed: list[Entry] = []
        self._unsaved: dict[int, Entry] = {}
        self._steered: dict[str, set[str]] = {}  # The findings that strike, by device.
        self.avoid: dict[str, tuple[Avoid, ...]] = {}

    def all(self, *statuses: str) -> list[Entry]:
        with self.lock:
            return [e for e in self._entries.values() if e.finding.status in statuses]

    def is_news(self, entry: Entry) -> bool:
        return entry.finding.id not in self._old or entry.finding.id in self._was_fixed

    def is_old(self, entry: Entry) -> bool:
        return entry.finding.id in self._old

    def save(self, entry: Entry) -> None:
        """On a full disk the finding waits in memory for `flush`."""
        with self.lock:
            self._entries[entry.finding.status == "confirmed", entry.finding.id] = entry
            try:
                self.corpus.save(entry)
                self._unsaved.pop(id(entry), None)
            except OSError as error:
                if not self._unsaved:
                    log.error("cannot save findings; they wait in memory", error=error.strerror)
                self._unsaved[id(entry)] = entry

    def count(self, entry: Entry, times: int = 1) -> None:
        with self.lock:
            entry.finding.count += times
            entry.finding.last_seen = now()
            self._unsaved[id(entry)] = entry

    def flush(self) -> int:
        """Returns how many findings could still not be saved."""
        with self.lock:
            for entry in list(self._unsaved.values()):
                self.save(entry)
            return len(self._unsaved)

    def remove(self, entry: Entry) -> None:
        with self.lock:
            key = entry.finding.status == "confirmed", entry.finding.id
            self._unsaved.pop(id(entry), None)
            if self._entries.get(key) is entry:
                del self._entries[key]
                self.corpus.remove(entry.finding)
            if self.seen.get(entry.finding.id) is entry:
                del self.seen[entry.finding.id]
                self._refresh()

    def strikes(self, entry: Entry, device: str, op: str | None = None, seen: bool = True) -> None:
        """It is confirmed on this stack in this run, so steer around it."""
        with self.lock:
            finding = entry.finding
            if seen and finding.fixed_on:
                finding.fixed_on, finding.returned = None, True
                log.warning("a fixed fault has returned", finding=finding.id)
            if op and op not in finding.ops:
                finding.ops = (*finding.ops, op)
            if seen:
                self.seen[finding.id] = entry
            self._steered.setdefault(device, set()).add(finding.id)
            self._refresh()

    def avoid_everywhere(self, device: str, but: Sequence[Entry | None] = ()) -> tuple[Avoid, ...]:
        known, left_out = self.avoid.get(device, ()), {entry.finding.id for entry in but if entry}
        return tuple(replace(a, ops=None) for a in known if a.finding not in left_out)

    def confirmed(self, finding_id: str) -> Entry | None:
        return self._entries.get((True, finding_id))

    def _refresh(self) -> None:
        for device, ids in self._steered.items():
            entries = (self.confirmed(finding_id) for finding_id in sorted(ids))
            self.avoid[device] = tuple(a for entry in entries if entry and (a := avoid_of(entry)))


def avoid_of(entry: Entry, everywhere: bool = False) -> Avoid | None:
    finding = entry.finding
    if finding.rule is None:
        return None
    fatal = entry.case.failure.symptom not in SILENT
    costly = fatal or finding.rule.after  # To meet again through another op.
    return Avoid(finding.id, finding.rule, fatal, None if everywhere or costly else finding.ops)


def is_cumulative(avoid: Avoid) -> bool:
    return any(condition.feature == CALLS for condition in avoid.rule.conditions)
