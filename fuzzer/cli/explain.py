"""`fuzzer explain`"""

import argparse
import contextlib
from pathlib import Path

from fuzzer.cli import logs, printable
from fuzzer.cli.common import settings_from
from fuzzer.corpus.finding import Finding
from fuzzer.corpus.reading import read_finding
from fuzzer.corpus.store import Corpus
from fuzzer.errors import UsageError
from fuzzer.pool import devices
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.pool import CannotOpen, DeviceGone
from fuzzer.supervisor import sitting, transitions
from fuzzer.supervisor.queue import Job, Stage
from fuzzer.supervisor.stages import Triage
from fuzzer.triage.trial import Budget


def main(options: argparse.Namespace) -> int:
    settings = settings_from(options)
    folder = Corpus(Path(settings.corpus)).find(options.finding)
    stored, corpus, budget = read_finding(folder), Corpus.holding(folder), Budget.of(settings)
    name = stored.id
    devices.check_setup(settings)
    if stored.status != "confirmed":
        raise UsageError(f"{name} is {stored.status}, and only a confirmed finding has a rule")
    if stored.site is None:
        raise UsageError(f"{name} is not tied to one kernel, so it has no rule")
    if budget.forbids(stored):
        raise UsageError(f"{name} takes the device down; pass --provoke to go on")
    logs.configure()
    with (
        sitting.opened(corpus) as opened,
        contextlib.closing(Launcher(spawn=settings.spawn)) as launcher,
    ):
        try:
            with sitting.triage_on(stored.case.stack, launcher, settings, *opened) as triage:
                finding = _explain(triage, stored)
        except (CannotOpen, DeviceGone) as error:
            raise UsageError(f"cannot use the device: {error}") from None
    assert finding.rule
    print(
        printable(f"{name}: {finding.rule.text or 'no simple rule fits'}\n{finding.rule.evidence}")
    )
    found = finding.workaround
    print(f"Workaround: {found}. Cost: {found.cost}." if found else "No workaround was found.")
    return 0


def _explain(triage: Triage, stored: Finding) -> Finding:
    owner, stack, key = triage.owner, triage.runner.pool.stack, stored.key
    for other in owner.findings.all("confirmed"):
        # Its neighbours in the kernel would blur its edge, and its workaround may need others'.
        is_near = other.site and stored.site and other.site.kernel.name == stored.site.kernel.name
        if (other.workaround or is_near) and not triage.budget.forbids(other):
            triage.do(Job(Stage.RECHECK, other))
    if (stack.device, stored.id) not in owner.findings.struck:
        hint = "".join(
            f"; it was found with {flag}" for flag in filter(None, [stack.lacks(stored.case.stack)])
        )
        raise UsageError(
            f"{stored.id} does not reproduce on {stack}, so it can't be explained{hint}"
        )
    triage.do(Job(Stage.EXPLAIN, owner.findings.by_key[key], thorough=True))
    owner.apply(transitions.amended, key, workarounds_tried=False)
    for stage in Stage.WORK_AROUND, *[Stage.SCRIPT] * (not stored.takedowns):
        triage.do(Job(stage, owner.findings.by_key[key], thorough=True))
    return owner.findings.by_key[key]
