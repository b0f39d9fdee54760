"""Writes down each outage as it happens, since the device may never answer again."""

import structlog

from fuzzer.corpus.finding import new_finding
from fuzzer.pool.outages import Suspect, Watcher
from fuzzer.program.stacks import Stack
from fuzzer.supervisor import transitions
from fuzzer.supervisor.keeper import Owner

log = structlog.get_logger()


class OutageRecorder(Watcher):
    def __init__(self, owner: Owner) -> None:
        self._owner = owner

    def took_down(self, suspect: Suspect) -> None:
        seen = new_finding("pending", suspect.case)
        findings = self._owner.apply(transitions.took_down, seen, suspect.studied)
        log.warning("took the device down", finding=findings.outages[seen.case.stack.device].id)

    def stood_by(self, suspect: Suspect) -> None:
        self._owner.apply(transitions.stood_by, suspect.case)

    def came_back(self, stack: Stack) -> None:
        self._owner.apply(transitions.came_back, stack)
