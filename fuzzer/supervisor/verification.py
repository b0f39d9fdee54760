"""Verifies workarounds together, each on the stack on which its fault was found."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from fuzzer.corpus.finding import Finding
from fuzzer.corpus.store import Corpus
from fuzzer.generate import catalogue
from fuzzer.generate.schedule import Schedule
from fuzzer.pool import devices
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.runner import Runner
from fuzzer.settings import Settings
from fuzzer.supervisor import sitting
from fuzzer.supervisor.queue import Stage
from fuzzer.triage.replay import replay
from fuzzer.triage.trial import Budget, Relatives
from fuzzer.triage.workaround import search_for, verify_together

_STAGES = (Stage.RECHECK, Stage.CONFIRM, Stage.COVER, Stage.EXPLAIN, Stage.WORK_AROUND)


@dataclass
class Verified:
    kept: list[Finding] = field(default_factory=list)
    unavoided: list[tuple[Finding, str]] = field(default_factory=list)  # Each with why.
    untested: set[str] = field(default_factory=set)  # Of those, the ones whose fault did not show.
    gone: set[str] = field(default_factory=set)
    versions: dict[str, str] = field(default_factory=dict)


def finish_searches(launcher: Launcher, settings: Settings, corpus: Corpus) -> None:
    """For what a run left: suspects that it did not get to, and findings with no workaround yet."""
    left = [one for one in corpus.findings(lambda _: None) if _is_unfinished(one)]
    stacks = {() if settings.devices else one.case.stack.identity(): one.case.stack for one in left}
    if not stacks:
        return
    with sitting.opened(corpus) as opened:
        for stack in stacks.values():
            with sitting.triage_on(stack, launcher, settings, *opened) as triage:
                sitting.finish(triage, _STAGES)


def _is_unfinished(finding: Finding) -> bool:
    is_open = (
        finding.status == "confirmed"
        and finding.site
        and not (finding.workaround or finding.workarounds_tried)
    )
    return (
        bool(is_open or finding.status == "pending")
        and not finding.is_apart
        and not finding.fixed_on
    )


def verify(
    launcher: Launcher, settings: Settings, confirmed: Sequence[Finding], whole: bool = False
) -> Verified:
    """`whole`: reroute every call of each faulty kernel, where such a workaround can be found."""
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
                verified.versions = pool.stack.versions
                broken = [one for one in broken if _shows(runner, one, verified)]
                here = [replace(one, case=replace(one.case, stack=pool.stack)) for one in broken]
                if whole:
                    here = [
                        _for_whole_kernel(runner, one, here, relatives, settings) for one in here
                    ]
                kept = verify_together(runner, here, relatives, Budget.of(settings))
        verified.kept += kept
        for finding in broken:
            if all(one.id != finding.id for one in kept):
                verified.unavoided.append((finding, _why_not(finding)))
    return verified


def _for_whole_kernel(
    runner: Runner,
    finding: Finding,
    every: Sequence[Finding],
    relatives: Relatives,
    settings: Settings,
) -> Finding:
    others = [one for one in every if one is not finding]
    search = search_for(
        runner, finding, others, others, relatives(finding.case.failure.op), Budget.of(settings)
    )
    is_done = finding.workaround and finding.workaround.whole
    found = search.find(whole=True) if search and not is_done else None
    return replace(finding, workaround=found or finding.workaround)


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
    if finding.trouble:
        return finding.trouble.advice
    if finding.site is None:
        return "it is not tied to one kernel"
    return "no workaround found" if finding.workarounds_tried else "no workaround sought yet"
