"""`fuzzer explain`"""

import argparse
import contextlib
from pathlib import Path

from fuzzer.cli import logs, printable
from fuzzer.cli.common import settings_from
from fuzzer.corpus.store import Corpus, read_entry
from fuzzer.errors import UsageError
from fuzzer.generate import catalogue
from fuzzer.generate.schedule import Schedule
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.pool import CannotOpen, DeviceGone
from fuzzer.pool.runner import Runner
from fuzzer.supervisor import devices, journal
from fuzzer.supervisor.campaign import budget_of
from fuzzer.supervisor.casework import Casework
from fuzzer.supervisor.records import Records
from fuzzer.supervisor.remedy import find_workaround
from fuzzer.supervisor.replay import pool_for


def main(options: argparse.Namespace) -> int:
    settings = settings_from(options)
    folder = Corpus(Path(settings.corpus)).find(options.finding)
    stored, corpus, budget = read_entry(folder), Corpus.holding(folder), budget_of(settings)
    name, setup = stored.finding.id, devices.setup_source(settings)
    if stored.finding.status != "confirmed":
        raise UsageError(
            f"{name} is {stored.finding.status}, and only a confirmed finding has a rule"
        )
    if stored.finding.site is None:
        raise UsageError(f"{name} is not tied to one kernel, so it has no rule")
    if stored.finding.takedowns >= budget.takedowns:
        raise UsageError(f"{name} has taken the device down three times; pass --provoke to go on")
    logs.configure()
    with contextlib.ExitStack() as stack:
        stack.enter_context(corpus.locked())
        kept = stack.enter_context(journal.keeping(corpus))
        launcher = stack.enter_context(contextlib.closing(Launcher(spawn=settings.spawn)))
        pool, records = pool_for(launcher, settings, stored.case), Records(corpus)
        runner = Runner(pool, lambda program: kept.record("explain", pool.stack, [program]))
        stack.callback(runner.close)
        casework = Casework(
            runner,
            records,
            budget,
            Schedule(catalogue.chosen(settings.strategies), 0).relatives,
            setup=setup,
        )
        entry = records.confirmed(name)
        assert entry and entry.finding.site
        try:
            runner.ready()
            for other in records.all("confirmed"):
                # Its neighbours in the kernel would blur its edge, and its detour may need others'.
                site = other.finding.site
                if other.finding.workaround or (
                    site and site.kernel.name == entry.finding.site.kernel.name
                ):
                    casework.recheck(other)
            if name not in records.seen:
                raise UsageError(
                    f"{name} does not reproduce on {pool.stack}, so it can't be explained"
                )
            casework.explain(entry)
            entry.finding.workarounds_tried = False
            find_workaround(casework, entry)
        except (CannotOpen, DeviceGone) as error:
            raise UsageError(f"cannot use the device: {error}") from None
    assert entry.finding.rule
    print(
        printable(
            f"{name}: {entry.finding.rule.text or 'no simple rule fits'}\n{entry.finding.rule.evidence}"
        )
    )
    found = entry.finding.workaround
    print(f"Workaround: {found}. Cost: {found.cost}." if found else "No workaround was found.")
    return 0
