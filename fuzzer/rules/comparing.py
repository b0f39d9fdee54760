"""What has changed from one corpus to another. It runs nothing, so it goes by what each run recorded."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fuzzer.corpus.finding import Finding
from fuzzer.corpus.status import Status
from fuzzer.program.troubles import largest_tensor
from fuzzer.rules.merging import twin_of

_LEAST_PASSES = 200


@dataclass(frozen=True)
class Side:
    findings: Sequence[Finding]
    status: Status | None

    def faults(self) -> list[Finding]:
        return [one for one in self.findings if one.is_fault and not self._passes_here(one)]

    def has_passed(self, finding: Finding) -> str:
        """The evidence that this side lacks the fault, if there is any."""
        if (own := _same(finding, self.findings)) and self._passes_here(own):
            return "its case passes"
        failure, program = finding.case.failure, finding.case.program
        row = (
            self.status.tally.coverage.get(failure.op + " backward" * failure.backward, {})
            if self.status
            else {}
        )
        cell = row.get(program.dtype)
        passed = cell.verdicts.get("passed", 0) if cell else 0
        is_enough = cell and passed >= _LEAST_PASSES and cell.largest >= largest_tensor(program)
        return f"not seen in {passed:,} steps of that op and dtype" if is_enough else ""

    def _passes_here(self, finding: Finding) -> bool:
        states = [finding.state_on(stack) for stack in self.status.stacks] if self.status else []
        return bool(
            finding.fixed_on or (states and all(one in ("passes", "fixed") for one in states))
        )


@dataclass
class Changes:
    """Each finding comes with a note."""

    new: list[tuple[Finding, str]] = field(default_factory=list)
    fixed: list[tuple[Finding, str]] = field(default_factory=list)
    changed: list[tuple[Finding, str]] = field(default_factory=list)
    unchanged: list[tuple[Finding, str]] = field(default_factory=list)
    not_tested_in_old: list[tuple[Finding, str]] = field(default_factory=list)
    not_tested_in_new: list[tuple[Finding, str]] = field(default_factory=list)


def changes(old: Side, new: Side) -> Changes:
    found, before, after = Changes(), old.faults(), new.faults()
    for finding in after:
        if (twin := _same(finding, before)) is None:
            evidence = old.has_passed(finding)
            (found.new if evidence else found.not_tested_in_old).append((finding, evidence))
        elif (
            finding.rule
            and twin.rule
            and finding.rule.sure
            and twin.rule.sure
            and finding.rule.clauses != twin.rule.clauses
        ):
            found.changed.append((finding, f"it was {twin.headline}"))
        else:
            found.unchanged.append((finding, ""))
    for finding in (one for one in before if _same(one, after) is None):
        evidence = new.has_passed(finding)
        (found.fixed if evidence else found.not_tested_in_new).append((finding, evidence))
    return found


def _same(finding: Finding, others: Sequence[Finding]) -> Finding | None:
    """By the same test that tells a run with `--baseline` whether a fault is known."""
    return next((one for one in others if one.id == finding.id), None) or twin_of(finding, others)
