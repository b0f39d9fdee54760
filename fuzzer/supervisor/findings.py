"""All that a run knows of faults, as one immutable value."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fuzzer.corpus.finding import Finding, Key, Status
from fuzzer.program.cases import Case
from fuzzer.program.protocol import Avoid
from fuzzer.triage.trial import Budget, avoid_of


@dataclass(frozen=True)
class Findings:
    by_key: Mapping[Key, Finding] = field(default_factory=dict)
    # What earlier runs left.
    stored: frozenset[Key] = frozenset()
    old: frozenset[str] = frozenset()  # Confirmed there, or in the baseline if there is one.
    was_fixed: frozenset[str] = frozenset()
    stayed_down: frozenset[Key] = frozenset()
    # What this run has seen.
    struck: frozenset[tuple[str, str]] = frozenset()  # Each device, with a confirmed finding's id.
    noticed: frozenset[Key] = frozenset()  # The others that failed.
    passed: frozenset[str] = frozenset()
    ailing: frozenset[tuple[str, str]] = frozenset()  # Each device, with a trouble that it has now.
    outages: Mapping[str, Key] = field(default_factory=dict)  # Each device's last, by its culprit.

    @classmethod
    def at_start(cls, own: Sequence[Finding], baseline: Sequence[Finding] | None) -> "Findings":
        inherited = [finding for finding in baseline or () if finding.status == "confirmed"]
        every, known = [*inherited, *own], own if baseline is None else inherited
        return cls(
            by_key={finding.key: finding for finding in every},
            stored=frozenset(finding.key for finding in every),
            old=frozenset(finding.id for finding in known if finding.status == "confirmed"),
            was_fixed=frozenset(finding.id for finding in every if finding.fixed_on),
            stayed_down=frozenset(finding.key for finding in every if finding.stayed_down),
        )

    def but(self, **changes: Any) -> "Findings":
        return dataclasses.replace(self, **changes)

    def put(self, finding: Finding) -> "Findings":
        return self.but(by_key={**self.by_key, finding.key: finding})

    def without(self, key: Key) -> "Findings":
        return self.but(by_key={other: one for other, one in self.by_key.items() if other != key})

    def all(self, *statuses: Status) -> list[Finding]:
        return [finding for finding in self.by_key.values() if finding.status in statuses]

    def confirmed(self, name: str) -> Finding | None:
        return self.by_key.get(Key(True, name))

    def seen(self, device: str | None = None) -> list[Finding]:
        """The confirmed faults that have struck in this run."""
        names = {name for where, name in self.struck if device in (None, where)}
        return [finding for finding in self.all("confirmed") if finding.id in names]

    def is_news(self, finding: Finding) -> bool:
        return finding.id not in self.old or finding.id in self.was_fixed

    def unfinished(self) -> list[Finding]:
        """This run's failures that are surely faults, though triage did not confirm them.

        A wrong answer is one even if it never recurs.
        """
        others = (self.by_key[key] for key in sorted(self.noticed) if key in self.by_key)
        return [
            one
            for one in others
            if (one.reproduced or one.stayed_down or one.case.silent) and not one.is_apart
        ]

    def troubles(self, case: Case) -> list[Finding]:
        """Those of the case's device whose failures are of its kind."""
        found = (
            self.confirmed(name)
            for where, name in sorted(self.ailing)
            if where == case.stack.device
        )
        # A wrong number inside an op may trip one of its own checks.
        may_follow = case.failure.symptom == "error" and not case.failure.cause
        return [
            one
            for one in found
            if one and (one.case.silent == case.silent or (one.case.silent and may_follow))
        ]

    def home_of(self, case: Case) -> Finding | None:
        """The finding that this very failure is already in. One that only looks alike won't do."""
        for finding in self.troubles(case):
            if finding.trouble and finding.trouble.covers(case):
                return finding
        for finding in self.by_key.values():
            known = finding.case
            if (
                case.failure.cause or case.failure.symptom == "imprecise"
            ):  # These name their causes.
                same = known.failure.signature() == case.failure.signature()
            else:
                same = finding.status != "confirmed" and known.failure.way() == case.failure.way()
                same = same and case.program in (known.program, finding.original.program)
            if same and (finding.status == "confirmed" or known.stack.is_same(case.stack)):
                return finding
        return None

    def avoid(self, device: str, budget: Budget, everywhere: bool = False) -> tuple[Avoid, ...]:
        """The rules to steer around: those that strike here, and those too harmful to ask."""
        harmful = [finding for finding in self.all("confirmed") if budget.forbids(finding)]
        steered = {finding.id: finding for finding in (*self.seen(device), *harmful)}
        return tuple(
            filter(None, (avoid_of(steered[name], everywhere) for name in sorted(steered)))
        )
