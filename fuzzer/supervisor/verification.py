"""Verifies workarounds together, each on the stack on which its fault was found."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from fuzzer.corpus.finding import Finding
from fuzzer.generate import catalogue
from fuzzer.generate.schedule import Schedule
from fuzzer.pool import devices
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.runner import Runner
from fuzzer.settings import Settings
from fuzzer.triage.replay import replay
from fuzzer.triage.trial import Budget
from fuzzer.triage.workaround import verify_together


@dataclass
class Verified:
    kept: list[Finding] = field(default_factory=list)
    unavoided: list[tuple[Finding, str]] = field(default_factory=list)  # Each with why.
    untested: set[str] = field(default_factory=set)  # Of those, the ones whose fault did not show.
    gone: set[str] = field(default_factory=set)


def verify(launcher: Launcher, settings: Settings, confirmed: Sequence[Finding]) -> Verified:
    verified, groups = Verified(), dict[tuple[object, ...], list[Finding]]()
    for finding in confirmed:
        stack = finding.case.stack
        groups.setdefault(() if settings.devices else stack.identity(), []).append(finding)
    relatives = Schedule(catalogue.chosen(settings.strategies), 0).relatives
    for group in groups.values():
        broken = [finding for finding in group if not finding.fixed_on]
        verified.gone |= {finding.id for finding in group if finding.fixed_on}
        kept: list[Finding] = []
        if any(finding.workaround for finding in broken):
            pool = devices.pool_like(launcher, settings, broken[0].case.stack)
            with contextlib.closing(Runner(pool)) as runner:
                runner.ready()
                broken = [one for one in broken if _shows(runner, one, verified)]
                here = [replace(one, case=replace(one.case, stack=pool.stack)) for one in broken]
                kept = verify_together(runner, here, relatives, Budget.of(settings))
        verified.kept += kept
        for finding in broken:
            if all(one.id != finding.id for one in kept):
                verified.unavoided.append((finding, _why_not(finding)))
    return verified


def _shows(runner: Runner, finding: Finding, verified: Verified) -> bool:
    """Where the fault does not strike, any workaround would pass."""
    stack = runner.pool.stack
    if not finding.workaround or (finding.takedowns and finding.state_on(stack) == "fails"):
        return True
    replayed = None if finding.takedowns else replay(runner, finding.case)
    if replayed and replayed.result == "still fails":
        return True
    if replayed and replayed.result == "does not reproduce" and finding.case.stack.is_same(stack):
        verified.gone.add(finding.id)
        return False
    flag = stack.lacks(finding.case.stack)
    why = f"it was found with {flag}, so pass that" if flag else f"it does not show on {stack}"
    verified.unavoided.append((finding, why))
    verified.untested.add(finding.id)
    return False


def _why_not(finding: Finding) -> str:
    if finding.workaround:
        return "its workaround failed beside the others"
    return "no workaround found" if finding.workarounds_tried else "no workaround sought yet"
