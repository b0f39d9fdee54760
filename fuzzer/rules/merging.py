"""Keeps one finding for each fault, in its plainest form."""

from collections.abc import Iterable

from msgspec.structs import replace

from fuzzer.corpus.finding import Finding
from fuzzer.program.cases import Site
from fuzzer.program.outcomes import Failure
from fuzzer.program.rules import Rule
from fuzzer.program.steps import short_name
from fuzzer.rules.identity import fit_together, joint_points, same_fault
from fuzzer.rules.wording import rule_of

_MOST_POINTS = 1000
_USUAL_NAMES = {"mm": "linear", "convolution": "conv2d", "index_select": "embedding"}


def twin_of(finding: Finding, confirmed: Iterable[Finding]) -> Finding | None:
    others = (
        other for other in confirmed if other is not finding and other.upstream == finding.upstream
    )
    return next((one for one in others if _is_twin(one, finding)), None)


def _is_twin(known: Finding, new: Finding) -> bool:
    is_equal = known.case.program == new.case.program and known.case.matches(new.case.failure)
    return is_equal or same_fault(known, new)


def op_name_for(kernel: str) -> str:
    return _USUAL_NAMES.get(kernel, kernel)


def _is_named_for(op: str, site: Site) -> bool:
    return op_name_for(site.kernel.name) == short_name(op)


def plainness(finding: Finding) -> int:
    """A bad `sum` found through the backward pass of `add` is better shown as a `sum`."""
    site = finding.site
    return 1 + _is_named_for(finding.case.failure.op, site) if site and site.is_direct else 0


def may_be_plainer(failure: Failure, known: Finding) -> bool:
    if known.site is None or failure.op in known.ops or failure.backward:
        return False
    if failure.symptom == "hang":  # A plainer name is not worth a dozen more of them.
        return False
    return 1 + _is_named_for(failure.op, known.site) > plainness(known)


def refitted(kept: Finding, other: Finding) -> Finding:
    """With its rule fitted to both findings' points."""
    old = kept.rule
    if old is None or other.rule is None or kept.site is None or not kept.points:
        return kept
    fitted, points = fit_together(kept, other), tuple(joint_points(kept, other)[:_MOST_POINTS])
    if fitted.clauses == old.clauses:
        return replace(kept, points=points)
    return replace(
        with_rule(kept, rule_of(fitted, kept.case, kept.site, points)), points=points, retest=True
    )


def with_rule(finding: Finding, rule: Rule) -> Finding:
    """A workaround for the calls inside the old rule says nothing of those inside the new one."""
    if finding.rule and (finding.rule.clauses, finding.rule.sure) == (rule.clauses, rule.sure):
        return replace(finding, rule=rule)
    kept = finding.workaround if finding.workaround and finding.workaround.whole else None
    return replace(finding, rule=rule, workaround=kept, workarounds_tried=False)
