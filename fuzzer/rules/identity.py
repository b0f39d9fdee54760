"""Whether two failures are one fault. It takes evidence, since a wrong merge loses a finding."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from fuzzer.corpus.finding import Finding
from fuzzer.program.cases import Case
from fuzzer.program.rules import Clause, Point, Rule
from fuzzer.rules.fit import Fit, fit
from fuzzer.rules.relevance import irrelevant_features, prerequisites, trust_in_passes

_OVERLAP = 0.2


def same_fault(known: Finding, new: Finding) -> bool:
    first, second = known.case.failure, new.case.failure
    if first.cause or second.cause:
        return first.cause == second.cause
    if _need_one_layout(known, new):
        return True
    if not known.case.all_ways & new.case.all_ways:
        return False
    if known.site is None or new.site is None:
        return (first.op, first.backward) == (second.op, second.backward)
    if known.site.kernel.name != new.site.kernel.name:
        return False
    if known.rule is None:
        return known.site.kernel.features == new.site.kernel.features
    if new.rule is None:
        return _accounts_for(known, new)
    # A rule that is not yet well tested may be far too wide, so it takes two to agree.
    ways = [
        (one.rule.sure, _accounts_for(one, other))
        for one, other in ((known, new), (new, known))
        if one.rule
    ]
    if all(holds for _, holds in ways) or (True, True) in ways:
        return True
    return (known.rule.sure and new.rule.sure and _overlap(known, new)) or _one_rule(known, new)


def _need_one_layout(known: Finding, new: Finding) -> bool:
    """A kernel that ignores an operand's strides fails in any way, and shows it only by luck.

    A shrunk case keeps an odd layout only if it needs it. Two crisp rules must also agree.
    """
    if known.rule is None:
        return False
    if (op := _op_with_odd_out(known)) and op == _op_with_odd_out(new):
        return True
    first, second = (_odd_operands(one) for one in (known, new))
    if not first or first != second:
        return False
    rules = [one.rule for one in (known, new) if one.rule]
    is_written = all(operand in ("out", "target") for _, operand in first)
    return (
        is_written
        or any(rule.patchy for rule in rules)
        or (new.rule is not None and new.rule.clauses == known.rule.clauses)
    )


def _op_with_odd_out(finding: Finding) -> str | None:
    """The program also knows the strides of axes of size 1, which a kernel's features leave out."""
    case = finding.case
    return case.failure.op if case.out in case.program.odd_layouts() else None


def _odd_operands(finding: Finding) -> set[tuple[str, str]]:
    if finding.site is None or not finding.case.program.odd_layouts():
        return set()
    kernel = finding.site.kernel
    odd = (
        name
        for name, value in kernel.features.items()
        if value is True and name.endswith((".strided", ".offset"))
    )
    return {(kernel.name, name.rpartition(".")[0]) for name in odd}


def may_explain(known: Finding, case: Case) -> bool:
    """Whether it would explain the case, should that reach its rule."""
    if case.silent:
        return case.failure.way() in known.case.all_ways and case.failure.look() in looks_of(known)
    is_sure_death = not known.case.silent and known.rule is not None and bool(known.rule.text)
    return is_sure_death or case.failure.way() in known.case.all_ways


def looks_of(finding: Finding) -> set[str]:
    return {finding.case.failure.look(), *(point.look for point in finding.points)}


def _accounts_for(known: Finding, new: Finding) -> bool:
    """The new case is inside the known rule, and the damage is of a kind that has been seen there."""
    assert known.rule and new.site
    before = prerequisites(new.case.program, new.case.failure.step)
    is_inside = set(known.rule.after) <= set(before) and known.rule.holds(new.site.kernel.features)
    return is_inside and (not new.case.silent or new.case.failure.look() in looks_of(known))


def _overlap(first: Finding, second: Finding) -> bool:
    assert first.rule and second.rule
    if not (first.rule.text and second.rule.text and first.rule.after == second.rule.after):
        return False
    pairs = itertools.product(first.rule.clauses, second.rule.clauses)
    return any(are_one(*pair, [*first.points, *second.points]) for pair in pairs)


def _one_rule(first: Finding, second: Finding) -> bool:
    """One clause, no more complex than either needs alone, fits the points of both as well."""
    assert first.rule and second.rule
    if first.rule.after != second.rule.after or not first.points or not second.points:
        return False
    if not _look_alike(*([p for p in one.points if p.failed] for one in (first, second))):
        return False
    apart = [fit_together(one, one) for one in (first, second)]
    together = fit_together(first, second, most_clauses=1)
    is_simple = together.price <= max(one.price for one in apart) + 0.5
    is_pure = together.is_telling and together.purity >= min(one.purity for one in apart) - 0.03
    is_shorter = (
        first.rule.patchy and second.rule.patchy and together.bits <= sum(one.bits for one in apart)
    )
    return (is_simple and is_pure) or is_shorter


def are_one(first: Clause, second: Clause, points: Sequence[Point]) -> bool:
    """Whether two clauses are the sides of one "or": they overlap, and their damage looks alike."""
    inside = [
        {
            place
            for place, point in enumerate(points)
            if point.failed and Rule("", clause).holds(point.features)
        }
        for clause in (first, second)
    ]
    own = (inside[0] - inside[1], inside[1] - inside[0])
    sides = [[points[place] for place in some] for some in own]
    overlaps = len(inside[0] & inside[1]) >= max(_OVERLAP * min(map(len, inside)), 3)
    return overlaps and _look_alike(*sides)


def _look_alike(first: Sequence[Point], second: Sequence[Point]) -> bool:
    def commonest(words: Iterable[str]) -> set[str]:
        return {word for word, _ in Counter(filter(None, words)).most_common(1)}

    looks = commonest(p.look for p in first) | commonest(p.look for p in second)
    extents = commonest(p.extent for p in first) | commonest(p.extent for p in second)
    return len(looks) <= 1 and len(extents) <= 1


def fit_together(first: Finding, second: Finding, most_clauses: int = 3) -> Fit:
    ignored = (set(irrelevant_features(finding.case.program)) for finding in (first, second))
    trust = min(trust_in_passes(finding.case) for finding in (first, second))
    return fit(joint_points(first, second), set.intersection(*ignored), trust, most_clauses)


def joint_points(first: Finding, second: Finding) -> list[Point]:
    """Without the passes where the ops around the kernel hid what a direct call shows."""

    def telling(finding: Finding, other: Finding) -> Iterator[Point]:
        weaker = finding.site and other.site and other.site.is_direct and not finding.site.is_direct
        rule = other.rule if weaker and other.rule and other.rule.text else None
        return (p for p in finding.points if p.failed or not (rule and rule.holds(p.features)))

    return (
        list(first.points)
        if first is second
        else [*telling(first, second), *telling(second, first)]
    )
