"""One finding for each fault, from those of all the nodes. It is worked out afresh at each change."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from fuzzer.corpus.finding import Finding, Key
from fuzzer.rules.merging import twin_of
from fuzzer.supervisor.findings import Findings


@dataclass(frozen=True)
class Sighting:
    """One node's finding."""

    finding: Finding
    struck: bool  # In this run.


class Combiner:
    def __init__(self, start: Findings) -> None:
        self._start = start
        self._twins: dict[tuple[int, int], tuple[Finding, Finding, bool]] = {}  # Fitting is slow.

    def combined(self, sightings: Iterable[Sighting]) -> Findings:
        groups = [[Sighting(one, False)] for one in self._start.by_key.values()]
        earlier, self._twins = self._twins, {}
        for new in sorted(sightings, key=lambda one: _maturity(one.finding), reverse=True):
            homes = (one for one in groups if self._are_one(one[0].finding, new.finding, earlier))
            if home := next(homes, None):
                home.append(new)
            elif new.finding.count:  # Otherwise it has only passed another node's case.
                groups.append([new])
        by_key: dict[Key, Finding] = {}
        struck, noticed = set[tuple[str, str]](), set[Key]()
        for group in groups:
            finding = _joined(group)
            while finding.key in by_key:
                finding = replace(finding, id=f"{finding.id}-2")
            by_key[finding.key] = finding
            if not finding.key.confirmed and any(one.struck for one in group):
                noticed.add(finding.key)
            elif any(one.struck for one in group):
                struck.add((finding.case.stack.device, finding.id))
        passed = {one.id for one in by_key.values() if any(r.state != "fails" for r in one.results)}
        return self._start.but(
            by_key=by_key,
            struck=frozenset(struck),
            noticed=frozenset(noticed),
            passed=frozenset(passed),
        )

    def _are_one(
        self,
        known: Finding,
        new: Finding,
        earlier: dict[tuple[int, int], tuple[Finding, Finding, bool]],
    ) -> bool:
        if not (known.key.confirmed and new.key.confirmed):
            return known.key == new.key and known.case.program == new.case.program
        pair = id(known), id(new)
        self._twins[pair] = earlier.get(pair) or (known, new, twin_of(new, [known]) is not None)
        return self._twins[pair][2]


def _maturity(finding: Finding) -> tuple[object, ...]:
    rule = finding.rule
    known = bool(finding.count), bool(rule and rule.sure), bool(rule), bool(finding.workaround)
    return *known, bool(finding.script), finding.id


def _joined(group: Sequence[Sighting]) -> Finding:
    """Under the first's id, with every sighting. On one stack, a failure in this run outranks all else."""
    every = [one.finding for one in group]
    if len(group) == 1:
        return every[0]
    results = {
        result.stack.identity(): result
        for one in sorted(group, key=lambda one: one.struck)
        for result in one.finding.results
    }
    return replace(
        max((one for one in every if one.id == every[0].id), key=_maturity),
        results=tuple(sorted(results.values(), key=lambda one: (one.stack.node, one.stack.device))),
        count=sum(one.count for one in every),
        last_seen=max(one.last_seen for one in every),
        ops=tuple(dict.fromkeys(op for one in every for op in one.ops)),
        returned=any(one.returned for one in every),
        takedowns=max(one.takedowns for one in every),
        stayed_down=any(one.stayed_down for one in every),
    )
