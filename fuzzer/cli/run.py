"""`fuzzer run`"""

import argparse
import contextlib
import gc
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import structlog

from fuzzer import platforms
from fuzzer.app.model import TracedModel
from fuzzer.cli import complain, logs, printable, report, summary
from fuzzer.cli.common import settings_from, write_output
from fuzzer.corpus.finding import Finding
from fuzzer.errors import UsageError
from fuzzer.files import check_replaceable
from fuzzer.generate import catalogue
from fuzzer.generate.schedule import Schedule
from fuzzer.ops.table import OPS
from fuzzer.render import junit
from fuzzer.service.awake import kept_awake
from fuzzer.service.notify import Notifier
from fuzzer.settings import Settings
from fuzzer.supervisor.findings import Findings
from fuzzer.supervisor.loop import Plan, Run

log = structlog.get_logger()
_LOG_SECONDS = 300
_FIRST_REPORT_SECONDS, _REPORT_SECONDS = 8.0, 60


def main(options: argparse.Namespace) -> int:
    settings = settings_from(options)
    plan = _plan(settings)
    if options.junit:
        check_replaceable(options.junit, junit.MARK, "a result of the fuzzer's")
    logs.configure()
    # Looking for cycles among programs, which have none, would take a fifth of the time.
    gc.set_threshold(50_000)
    sys.setswitchinterval(0.0005)  # Or each of triage's round trips waits on generation.
    run, notifier = Run(settings, plan), Notifier()
    for number in platforms.stop_signals():
        signal.signal(number, lambda *_: setattr(run, "interrupted", True))
    notifier.send(ready=1, status="starting")
    with kept_awake(), _progress() as show, _refreshing_the_report(run):

        def on_tick() -> None:
            notifier.send(watchdog=1, status=run.line())
            show(run)

        ending = run.run(on_tick, on_stopping=lambda: notifier.send(stopping=1))
    if run.keeper:
        try:
            report.write(run.corpus)
        except UsageError as error:
            complain(error)
    print(printable("\n".join(summary.lines(run, ending, settings))))
    failing = _failing(run.findings, settings)
    if options.junit:
        write_output(
            options.junit, junit.render(run.status, failing, ending.text * bool(ending.exit_status))
        )
    return ending.exit_status or int(
        bool(failing and (settings.baseline or settings.fail_on_finding))
    )


def _plan(settings: Settings) -> Plan:
    model = TracedModel.load(Path(settings.trace)) if settings.trace else None
    known = catalogue.chosen(settings.strategies)
    offered = model.strategies(known) if model else known
    chosen = catalogue.select(offered, settings.only, settings.skip)
    if not Schedule(chosen, 0, settings.dtypes).strategies:
        raise UsageError(f"none of the chosen ops takes {' or '.join(settings.dtypes)}")
    unskipped = catalogue.select(offered, (), settings.skip)
    skipped = {one.op for one in offered} - {one.op for one in unskipped}
    left_out = {*OPS, *(one.op for one in known)} - {one.op for one in chosen}
    return Plan(
        lambda seed: Schedule(chosen, seed, settings.dtypes, model.programs if model else []),
        frozenset(skipped),
        frozenset(left_out if settings.only else skipped),
        model,
    )


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[Run], object]]:
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        with Live(console=Console(stderr=True), transient=True, auto_refresh=False) as live:
            yield lambda run: live.update(Text(run.line()), refresh=True)
        return
    logged = 0.0

    def show(run: Run) -> None:
        nonlocal logged
        status = run.status
        if status.elapsed - logged >= min(_LOG_SECONDS, max(status.duration / 10, 10)):
            logged = status.elapsed
            log.info(
                "progress",
                status=run.line(),
                cases=status.tally.cases,
                checked=status.tally.checked,
            )

    yield show


@contextlib.contextmanager
def _refreshing_the_report(run: Run) -> Iterator[None]:
    """In a thread, as the loop must keep time. A large report is written less often."""
    done = threading.Event()

    def refresh() -> None:
        pause = _FIRST_REPORT_SECONDS
        while not done.wait(pause):
            started = time.monotonic()
            if run.keeper:
                with contextlib.suppress(UsageError, OSError):  # The last write will say why.
                    report.write(run.corpus, findings=list(run.findings.by_key.values()))
                pause = max(min(2 * pause, _REPORT_SECONDS), 50 * (time.monotonic() - started))

    (thread := threading.Thread(target=refresh)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _failing(findings: Findings, settings: Settings) -> list[Finding]:
    faults = (finding for finding in findings.seen() if not finding.is_apart)
    return [
        *(one for one in faults if not settings.baseline or findings.is_news(one)),
        *findings.unfinished(),
    ]
