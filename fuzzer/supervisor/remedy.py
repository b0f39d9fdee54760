"""Gathers a finding's evidence and workaround, and verifies workarounds together."""

import contextlib
from collections.abc import Callable, Sequence

import structlog

from fuzzer.corpus.finding import Entry
from fuzzer.pool.runner import Runner
from fuzzer.program import edits
from fuzzer.program.steps import Program
from fuzzer.program.workarounds import Route, Workaround
from fuzzer.render.workarounds import route_of
from fuzzer.supervisor.cases import culprit_of
from fuzzer.supervisor.casework import Casework
from fuzzer.supervisor.records import avoid_of
from fuzzer.triage.trial import Budget, Spent, careful
from fuzzer.triage.workaround import Search

log = structlog.get_logger()
Relatives = Callable[[str], Sequence[Program]]


def collect_evidence(casework: Casework, entry: Entry) -> None:
    """Only of a fault that the worker survives: a death loses the profiler's trace."""
    culprit = culprit_of(entry.case)
    if culprit.silent and casework.runner.fits(culprit.program):
        request = careful(culprit.program, tries=culprit.rate.tries_to_see(0.999), evidence=True)
        outcome = casework.runner.run(request, fresh=True)
        if culprit.matches(outcome.failure):
            entry.tensors, entry.finding.launched = outcome.tensors, outcome.launched
        casework.runner.close()  # The profiler stays attached to its process.


def find_workaround(casework: Casework, entry: Entry) -> bool:
    """Returns whether the finding has a new one."""
    records, finding = casework.records, entry.finding
    if records.confirmed(finding.id) is not entry:  # Merged into another since this was queued.
        return False
    casework.runner.takedowns, before = finding.takedowns, finding.workaround
    if not finding.workarounds_tried:
        collect_evidence(casework, entry)
    others = [other for other in list(records.seen.values()) if other is not entry]
    search = _search(casework.runner, entry, others, others, casework.relatives, casework.budget)
    found = search.find() if search else None
    with records.lock:
        finding.workaround, finding.workarounds_tried = found or before, True
        finding.takedowns = casework.runner.takedowns
        if records.confirmed(finding.id) is entry:
            records.save(entry)
    is_new = found is not None and str(found) != str(before)
    if is_new:
        log.info("workaround", finding=finding.id, workaround=str(found))
    return is_new


def verify_together(
    runner: Runner, offered: list[Entry], broken: list[Entry], relatives: Relatives, budget: Budget
) -> list[Entry]:
    """Those whose workarounds hold in one module. Dropping one may break another, so repeat."""
    kept, dropped = list(offered), True
    while dropped:
        dropped = False
        for entry in list(kept):
            others = [other for other in broken if other is not entry]
            search = _search(runner, entry, kept, others, relatives, budget)
            holds = False
            with contextlib.suppress(Spent):
                holds = search is not None and search.verify(_routes(kept)) is not None
            if not holds:
                kept.remove(entry)
                dropped = True
    return kept


def _routes(entries: Sequence[Entry]) -> tuple[Route, ...]:
    return tuple(route for entry in entries if (route := route_of(entry)))


def _search(
    runner: Runner,
    entry: Entry,
    applied: Sequence[Entry],
    others: Sequence[Entry],
    relatives: Relatives,
    budget: Budget,
) -> Search | None:
    finding, original = entry.finding, entry.original
    if finding.rule is None or finding.site is None:
        return None
    routes = _routes(applied)
    mended = {route.finding for route in routes}
    unmended = (
        avoid_of(other, everywhere=True) for other in others if other.finding.id not in mended
    )
    device = entry.case.stack.device.partition(":")[0]
    whole = original.program.has_loop() or original.program.deferred
    return Search(
        runner,
        culprit_of(entry.case),
        original.program if whole else edits.only(original.program, original.failure.step),
        finding.site,
        Route(finding.id, finding.headline, device, finding.rule, Workaround("cpu")),
        routes,
        tuple(avoid for avoid in unmended if avoid),
        relatives(entry.case.failure.op),
        budget,
    )
