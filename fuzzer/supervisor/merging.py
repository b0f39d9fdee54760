"""Keeps one finding for each fault, in its plainest form."""

from fuzzer.corpus.finding import Entry
from fuzzer.program.outcomes import Failure
from fuzzer.program.rules import Rule
from fuzzer.supervisor.cases import culprit_of
from fuzzer.supervisor.records import Records
from fuzzer.triage import wording
from fuzzer.triage.identity import Fault, fit_together, same_fault

_MOST_POINTS = 1000


def fault_of(entry: Entry) -> Fault:
    return Fault(culprit_of(entry.case), entry.finding.site, entry.finding.rule, entry.points)


def twin_of(records: Records, entry: Entry) -> Entry | None:
    for other in records.all("confirmed"):
        if other is not entry:
            if other.finding.id == entry.finding.id or same_fault(fault_of(other), fault_of(entry)):
                return other
    return None


def _is_roundabout(records: Records, known: Entry) -> bool:
    """A bad `sum` found through the backward pass of `add` is better shown as a `sum`."""
    site = known.finding.site
    return site is not None and not site.is_direct and not records.is_old(known)


def may_be_plainer(records: Records, failure: Failure, known: Entry) -> bool:
    is_new_way = failure.op not in known.finding.ops and not failure.backward
    return is_new_way and _is_roundabout(records, known)


def is_plainer(records: Records, new: Entry, known: Entry) -> bool:
    site = new.finding.site
    return site is not None and site.is_direct and _is_roundabout(records, known)


def absorb(kept: Entry, other: Entry) -> None:
    """Refit the rule to both findings' points."""
    finding = kept.finding
    finding.ops = tuple(dict.fromkeys(finding.ops + other.finding.ops))
    old = finding.rule
    if old is None or other.finding.rule is None or finding.site is None:
        return
    fitted = fit_together(fault_of(kept), fault_of(other))
    kept.points = [*kept.points, *other.points][:_MOST_POINTS]
    if fitted.conditions != old.conditions or not fitted.exact:
        text = wording.describe(fitted.conditions, kept.points, culprit_of(kept.case), finding.site)
        text = wording.with_history(text, old.after) if fitted.exact else ""
        evidence = wording.evidence((), kept.points)
        finding.rule = Rule(old.kernel, fitted.conditions, old.after, text, evidence)
        # A workaround was verified only inside the old rule.
        finding.workaround, finding.workarounds_tried = None, False
