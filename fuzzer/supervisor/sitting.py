"""Triage outside a run: one thread works through the findings of a corpus."""

import contextlib
from collections.abc import Collection, Iterator

from fuzzer.corpus.store import Corpus
from fuzzer.generate import catalogue
from fuzzer.generate.schedule import Schedule
from fuzzer.pool import devices
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.runner import Runner
from fuzzer.program.stacks import Stack
from fuzzer.settings import Settings
from fuzzer.supervisor import journal
from fuzzer.supervisor.keeper import Keeper
from fuzzer.supervisor.outages import OutageRecorder
from fuzzer.supervisor.queue import Queue, Role, Stage
from fuzzer.supervisor.stages import Triage
from fuzzer.triage.trial import Budget


@contextlib.contextmanager
def opened(corpus: Corpus) -> Iterator[tuple[Keeper, journal.Journal]]:
    with corpus.locked():
        keeper = Keeper(corpus)
        try:
            with journal.keeping(keeper) as kept:
                yield keeper, kept
        finally:
            keeper.flush()


@contextlib.contextmanager
def triage_on(
    stack: Stack, launcher: Launcher, settings: Settings, keeper: Keeper, kept: journal.Journal
) -> Iterator[Triage]:
    """On a stack like this one, unless the settings name another."""
    pool = devices.pool_like(launcher, settings, stack)
    pool.outages.watcher = OutageRecorder(keeper)
    runner = Runner(pool, lambda program: kept.record("triage", pool.stack, [program]))
    with contextlib.closing(runner):
        runner.ready()
        relatives = Schedule(catalogue.chosen(settings.strategies), 0).relatives
        yield Triage(runner, keeper, Budget.of(settings), relatives)


def finish(triage: Triage, stages: Collection[Stage]) -> None:
    """Does all that is left of these stages, the most urgent first."""
    queue = Queue(triage.runner.pool.stack, triage.budget, stages=stages, retests=1)
    while job := queue.take(triage.owner.findings, Role.ALL, (), 0):
        triage.do(job)
        queue.finish(job, triage.owner.findings, 0, True, 0)
