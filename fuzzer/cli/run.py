"""`fuzzer run`"""

import argparse
import contextlib
import gc
import shlex
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import structlog

from fuzzer import platforms
from fuzzer.app.model import TracedModel
from fuzzer.cli import complain, list_findings, logs, printable, report
from fuzzer.cli.common import settings_from
from fuzzer.errors import UsageError
from fuzzer.generate import catalogue
from fuzzer.generate.schedule import Schedule
from fuzzer.settings import Settings
from fuzzer.supervisor.campaign import Campaign, Ending

log = structlog.get_logger()
_LOG_SECONDS = 300


def main(options: argparse.Namespace) -> int:
    settings = settings_from(options)
    model = TracedModel.load(Path(settings.trace)) if settings.trace else None
    strategies = catalogue.chosen(settings.strategies)
    strategies = catalogue.select(
        model.strategies(strategies) if model else strategies, settings.only, settings.skip
    )
    if not Schedule(strategies, 0, settings.dtypes).strategies:
        raise UsageError(f"none of the chosen ops takes {' or '.join(settings.dtypes)}")
    logs.configure()
    # Looking for cycles among programs, which have none, would take a fifth of the time.
    gc.set_threshold(50_000)
    sys.setswitchinterval(0.0005)  # Or each of triage's round trips waits on generation.
    first = model.programs if model else []
    campaign = Campaign(
        settings, lambda seed: Schedule(strategies, seed, settings.dtypes, first), model
    )
    for number in platforms.stop_signals():
        signal.signal(number, lambda *_: setattr(campaign, "interrupted", True))
    with _progress() as show:
        ending = campaign.run(show)
    if campaign.records:
        try:
            report.write(campaign.corpus)
        except UsageError as error:
            complain(error)
    print(printable("\n".join(_summary(campaign, ending, settings))))
    return ending.exit_status or int(_should_fail(campaign, settings))


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[Campaign], object]]:
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        with Live(console=Console(stderr=True), transient=True, auto_refresh=False) as live:
            yield lambda campaign: live.update(Text(campaign.line()), refresh=True)
        return
    logged = 0.0

    def show(campaign: Campaign) -> None:
        nonlocal logged
        status = campaign.status
        if status.elapsed - logged >= min(_LOG_SECONDS, max(status.duration / 10, 10)):
            logged = status.elapsed
            log.info(
                "progress",
                status=campaign.line(),
                cases=status.tally.cases,
                checked=status.tally.checked,
            )

    yield show


def _should_fail(campaign: Campaign, settings: Settings) -> bool:
    records = campaign.records
    if records is None:
        return False
    if settings.baseline:
        return any(map(records.is_news, records.seen.values()))
    return settings.fail_on_finding and bool(records.seen)


def _summary(campaign: Campaign, ending: Ending, settings: Settings) -> Iterator[str]:
    status, records, tally = campaign.status, campaign.records, campaign.status.tally
    where = " on " + "; ".join(map(str, status.stacks)) if status.stacks else ""
    yield f"{ending.text[0].upper()}{ending.text[1:]}: {tally.cases:,} cases in {status.elapsed:.0f} s{where}."
    if any(stack.automatic_cpu for stack in status.stacks):
        yield "This torch is built for the CPU only. No GPU was tested."
    yield f"Steps: {tally.summary()}."
    for reason, count in Counter(tally.skips).most_common(3):
        yield f"  {count:,}x {reason}"
    if campaign.model:
        yield from campaign.model.summary()
    for lanes in campaign.lanes[:1]:
        for strategy, error in lanes.schedule.broken.items():
            yield f"The strategy {strategy.name} is broken, and was left out: {error}"
    if records is None:
        return
    seen, unsure = (
        list(records.seen.values()),
        records.all("unconfirmed", "pending", "suspected freeze"),
    )
    groups = {
        "New or returned": [entry for entry in seen if records.is_news(entry)],
        "Still there": [entry for entry in seen if not records.is_news(entry)],
        "Fixed": records.fixed,
        "Not confirmed": unsure,
    }
    for heading, entries in groups.items():
        if entries:
            yield f"\n{heading} ({len(entries)}):"
            yield from (f"  {line}" for line in list_findings.lines([e.finding for e in entries]))
    if unsaved := records.flush():
        yield f"\n{unsaved} of these could not be saved: the disk is full, or the corpus read-only."
    yield f"\nThe report is {campaign.corpus.root / 'report.html'}"
    if first := next(iter(seen + unsure), None):
        yield f"Next: fuzzer show {shlex.quote(str(campaign.corpus.folder(first.finding)))}"
    elif not ending.exit_status:
        corpus = f" --corpus {shlex.quote(settings.corpus)}" * (settings.corpus != "corpus")
        yield f"No findings. Next, for a whole night: fuzzer run --duration 8h{corpus}"
