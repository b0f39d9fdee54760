"""Whether two failures are one fault."""

from collections.abc import Iterator

from msgspec.structs import replace

from fuzzer.corpus.finding import Finding
from fuzzer.program.rules import Point, Rule
from fuzzer.rules.fit import Fit, fit
from fuzzer.rules.relevance import irrelevant_features, prerequisites

_EXPLAINED = 0.75


def same_fault(known: Finding, new: Finding) -> bool:
    first, second = known.case.failure, new.case.failure
    if first.cause or second.cause:
        return first.cause == second.cause
    if not known.case.all_ways & new.case.all_ways:
        return False
    if known.site is None or new.site is None:
        return (first.op, first.backward) == (second.op, second.backward)
    if known.site.kernel.name != new.site.kernel.name:
        return False
    if known.rule is None:
        return known.site.kernel.features == new.site.kernel.features
    return _inside(new, known.rule) or bool(
        new.rule and (_inside(known, new.rule) or _one_rule(known, new))
    )


def _inside(finding: Finding, rule: Rule) -> bool:
    assert finding.site
    before = prerequisites(finding.case.program, finding.case.failure.step)
    return set(rule.after) <= set(before) and rule.holds(finding.site.kernel.features)


def _one_rule(first: Finding, second: Finding) -> bool:
    """Both sets of points fit a rule that is no more complex than they need apart."""
    assert first.rule and second.rule
    if first.rule.after != second.rule.after or not first.points or not second.points:
        return False
    if not first.rule.text and not second.rule.text:
        return True  # Nothing tells them apart.
    if _abut(first.rule, second.rule) or _abut(second.rule, first.rule):
        return True
    together = fit_together(first, second)
    most = max(len(first.rule.conditions), len(second.rule.conditions))
    return (together.exact and len(together.conditions) <= most) or _one_core(first, second)


def _abut(lower: Rule, upper: Rule) -> bool:
    """One begins just where the other ends, because steering stopped its shrinking there."""
    ends = [c for c in lower.conditions if c.test in ("<", "<=") and ".shape[" in c.feature]
    starts = (replace(c, test={"<": ">=", "<=": ">"}[c.test]) for c in ends)
    return any(start in upper.conditions for start in starts)


def _one_core(first: Finding, second: Finding) -> bool:
    """A wrong kernel is right by luck at odd sizes, which leaves no rule, or a long one for each
    corner. Two faults would not share the conditions that explain most of their passes."""
    assert first.rule and second.rule
    if all(rule.text and len(rule.conditions) <= 3 for rule in (first.rule, second.rule)):
        return False
    core = Rule("", tuple(c for c in first.rule.conditions if c in second.rule.conditions))
    passes = ([p for p in finding.points if not p.failed] for finding in (first, second))
    return bool(core.conditions) and all(
        sum(not core.holds(point.features) for point in points) >= _EXPLAINED * len(points)
        for points in passes
    )


def fit_together(first: Finding, second: Finding) -> Fit:
    ignored = (set(irrelevant_features(finding.case.program)) for finding in (first, second))
    return fit(joint_points(first, second), set.intersection(*ignored))


def joint_points(first: Finding, second: Finding) -> list[Point]:
    """Without the passes where the ops around the kernel hid what a direct call shows."""

    def telling(finding: Finding, other: Finding) -> Iterator[Point]:
        weaker = finding.site and other.site and other.site.is_direct and not finding.site.is_direct
        rule = other.rule if weaker and other.rule and other.rule.text else None
        return (p for p in finding.points if p.failed or not (rule and rule.holds(p.features)))

    return [*telling(first, second), *telling(second, first)]
