"""`fuzzer run`"""

import argparse
import signal
import sys
from pathlib import Path

from fuzzer import platforms
from fuzzer.app.model import TracedModel
from fuzzer.cli import logs, night, summary
from fuzzer.cli.common import settings_from
from fuzzer.errors import UsageError
from fuzzer.generate import catalogue
from fuzzer.generate.schedule import Schedule
from fuzzer.ops.table import OPS
from fuzzer.service.awake import kept_awake
from fuzzer.service.notify import Notifier
from fuzzer.settings import Settings
from fuzzer.supervisor.loop import Plan, Run


def main(options: argparse.Namespace) -> int:
    return run_with(settings_from(options), options.junit)


def run_with(settings: Settings, junit: Path | None = None, supervisors: int = 1) -> int:
    """`supervisors`: how many share this machine."""
    plan = plan_from(settings)
    night.check_junit(junit)
    logs.configure()
    sys.setswitchinterval(0.0005)  # Or each of triage's round trips waits on generation.
    run, notifier = Run(settings, plan, supervisors), Notifier()
    for number in platforms.stop_signals():
        signal.signal(number, lambda *_: setattr(run, "interrupted", True))
    notifier.send(ready=1, status="starting")
    refreshing = night.refreshing_the_report(run.corpus, lambda: run.keeper)
    with kept_awake(), night.progress() as show, refreshing:

        def on_tick() -> None:
            notifier.send(watchdog=1, status=run.status.line())
            show(run.status)

        ending = run.run(on_tick, on_stopping=lambda: notifier.send(stopping=1))
    lines = summary.lines(run, ending, settings)
    return night.conclude(run.keeper, run.status, ending, lines, settings, junit)


def plan_from(settings: Settings) -> Plan:
    model = TracedModel.load(Path(settings.trace)) if settings.trace else None
    known = catalogue.chosen(settings.strategies)
    offered = model.strategies(known) if model else known
    every = list(dict.fromkeys((*known, *offered)))  # A trace need not have all that is skipped.
    unskipped = set(catalogue.select(every, (), settings.skip)) & set(offered)
    chosen = [one for one in catalogue.select(offered, settings.only) if one in unskipped]
    if not chosen:
        raise UsageError("--only and --skip leave no op to test")
    if not Schedule(chosen, 0, settings.dtypes).strategies:
        raise UsageError(f"none of the chosen ops takes {' or '.join(settings.dtypes)}")
    skipped = {one.op for one in offered} - {one.op for one in unskipped}
    left_out = {*OPS, *(one.op for one in known)} - {one.op for one in chosen}
    return Plan(
        lambda seed: Schedule(chosen, seed, settings.dtypes, model.programs if model else []),
        frozenset(skipped),
        frozenset(left_out if settings.only else skipped),
        model,
    )
