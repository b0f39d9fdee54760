"""What `fuzzer run` says at its end."""

import shlex
from collections import Counter
from collections.abc import Iterator

from fuzzer.cli import list_findings
from fuzzer.corpus.finding import Finding
from fuzzer.corpus.status import Status
from fuzzer.settings import Settings
from fuzzer.supervisor.findings import Findings
from fuzzer.supervisor.keeper import Keeper
from fuzzer.supervisor.loop import Ending, Run

_MOST_LINES = 60


def lines(run: Run, ending: Ending, settings: Settings) -> Iterator[str]:
    yield from of_steps(run.status, ending)
    if run.plan.model:
        yield from run.plan.model.summary()
    for station in run.stations[:1]:
        for strategy, error in station.schedule.broken.items():
            yield f"The strategy {strategy.name} is broken, and was left out: {error}"
    yield from _ops_left_out(run)
    if run.keeper:
        yield from of_findings(run.keeper, ending, settings)


def of_steps(status: Status, ending: Ending) -> Iterator[str]:
    tally, where = status.tally, f" on {status.where()}" * bool(status.stacks)
    yield f"{ending.text[0].upper()}{ending.text[1:]}: {tally.cases:,} cases in {status.elapsed:.0f} s{where}."
    if any(stack.automatic_cpu for stack in status.stacks):
        yield "This torch is built for the CPU only. No GPU was tested."
    yield f"Steps: {tally.summary()}."
    own_errors = [reason for reason in tally.skips if reason.startswith("fuzzer error")]
    for reason in dict.fromkeys([*dict(Counter(tally.skips).most_common(3)), *own_errors[:3]]):
        yield f"  {tally.skips[reason]:,}x {reason}"


def of_findings(keeper: Keeper, ending: Ending, settings: Settings) -> Iterator[str]:
    groups = {heading: found for heading, found in _groups(keeper.findings).items() if found}
    for heading, found in groups.items():
        yield f"\n{heading} ({len(found)}):"
        yield from (f"  {line}" for line in list_findings.lines(found[:_MOST_LINES]))
        if len(found) > _MOST_LINES:
            yield "  and more: see `fuzzer list`"
    if keeper.unsaved:
        yield f"\n{keeper.unsaved} of these could not be saved: the disk is full, or the corpus read-only."
    yield f"\nThe report is {keeper.corpus.root / 'report.html'}"
    if first := next((found[0] for found in groups.values() if not found[0].fixed_on), None):
        yield f"Next: fuzzer show {shlex.quote(str(keeper.corpus.folder(first)))}"
    elif not ending.exit_status:
        corpus = f" --corpus {shlex.quote(settings.corpus)}" * (settings.corpus != "corpus")
        yield f"No findings. Next, for a whole night: fuzzer run --duration 8h{corpus}"


def _ops_left_out(run: Run) -> Iterator[str]:
    if frozen := {op for station in run.stations for op in station.frozen_ops}:
        yield (
            f"Not tested, as they may freeze the machine: {', '.join(sorted(frozen))}. "
            "To test them again, delete the suspected freeze's folder."
        )
    harmful = (one for station in run.stations for one in station.queue.harmful(run.findings))
    if ops := {one.case.failure.op for one in harmful if one.rule is None}:
        yield (
            f"Left out from now on, as they took the device down: {', '.join(sorted(ops))}. "
            "To test them again, pass --provoke."
        )


def _groups(findings: Findings) -> dict[str, list[Finding]]:
    seen = [finding for finding in findings.seen() if not finding.is_apart]
    struck = {finding.id for finding in findings.seen()}
    unsure = findings.all("unconfirmed", "pending", "suspected freeze")
    others = [one for one in findings.all("confirmed") if one.id not in struck]
    passed = [one for one in others if one.id in findings.passed]
    return {
        "New or returned": [one for one in seen if findings.is_news(one)],
        "Still there": [one for one in seen if not findings.is_news(one)],
        "Fixed": [one for one in passed if one.fixed_on and one.id not in findings.was_fixed],
        "Not confirmed": [one for one in unsure if not one.is_apart],
        "Torch's own bugs, as the CPU does the same": [
            one for one in (*findings.seen(), *unsure) if one.upstream
        ],
        "Imprecise, but not wrong": [one for one in (*findings.seen(), *unsure) if one.imprecise],
        "Passing here, but not where they were found": [one for one in passed if not one.fixed_on],
        "Not checked in this run": [
            one for one in others if one.id not in findings.passed and not one.fixed_on
        ],
    }
