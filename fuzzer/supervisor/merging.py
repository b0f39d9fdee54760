"""Keeps one finding for each fault, in its plainest form."""

from fuzzer.corpus.finding import Entry
from fuzzer.program.outcomes import Failure, Site
from fuzzer.program.steps import short_name
from fuzzer.rules.identity import Fault, fit_together, joint_points, same_fault
from fuzzer.supervisor.cases import culprit_of
from fuzzer.supervisor.records import Records
from fuzzer.triage.explain import rule_of

_MOST_POINTS = 1000
_USUAL_NAMES = {"mm": "linear", "convolution": "conv2d", "index_select": "embedding"}


def fault_of(entry: Entry) -> Fault:
    return Fault(culprit_of(entry.case), entry.finding.site, entry.finding.rule, entry.points)


def twin_of(records: Records, entry: Entry) -> Entry | None:
    for other in records.all("confirmed"):
        if other is not entry:
            if other.finding.id == entry.finding.id or same_fault(fault_of(other), fault_of(entry)):
                return other
    return None


def _is_named_for(op: str, site: Site) -> bool:
    return _USUAL_NAMES.get(site.kernel.name, site.kernel.name) == short_name(op)


def _plainness(entry: Entry) -> int:
    """A bad `sum` found through the backward pass of `add` is better shown as a `sum`."""
    site = entry.finding.site
    return 1 + _is_named_for(entry.case.failure.op, site) if site and site.is_direct else 0


def may_be_plainer(records: Records, failure: Failure, known: Entry) -> bool:
    site = known.finding.site
    if site is None or records.is_old(known) or failure.op in known.finding.ops or failure.backward:
        return False
    if failure.symptom == "hang":  # A plainer name is not worth a dozen more of them.
        return False
    return 1 + _is_named_for(failure.op, site) > _plainness(known)


def is_plainer(records: Records, new: Entry, known: Entry) -> bool:
    return _plainness(new) > _plainness(known) and not records.is_old(known)


def absorb(kept: Entry, other: Entry) -> bool:
    """Refits the rule to both findings' points. Returns whether it now awaits fresh ones."""
    finding = kept.finding
    finding.ops = tuple(dict.fromkeys(finding.ops + other.finding.ops))
    old = finding.rule
    if old is None or other.finding.rule is None or finding.site is None:
        return False
    fitted = fit_together(fault_of(kept), fault_of(other))
    kept.points = joint_points(fault_of(kept), fault_of(other))[:_MOST_POINTS]
    if fitted.conditions == old.conditions and fitted.exact:
        return False
    finding.rule = rule_of(fitted, culprit_of(kept.case), finding.site, kept.points)
    if fitted.conditions != old.conditions:  # A workaround was verified only inside the old rule.
        finding.workaround, finding.workarounds_tried = None, False
    return fitted.exact
