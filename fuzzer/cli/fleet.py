"""`fuzzer fleet`"""

import argparse
import signal
from collections.abc import Iterator
from pathlib import Path

from fuzzer import platforms
from fuzzer.cli import logs, night, summary
from fuzzer.cli.common import settings_from
from fuzzer.cli.run import plan_from
from fuzzer.corpus.status import Status
from fuzzer.corpus.store import Corpus
from fuzzer.fleet import cluster
from fuzzer.fleet.head import Fleet, assignment_from
from fuzzer.pool import devices
from fuzzer.supervisor.keeper import Keeper
from fuzzer.supervisor.loop import DEVICE_GONE, NOTHING_CHECKED, Ending


def main(options: argparse.Namespace) -> int:
    settings = settings_from(options)
    # A typo is refused here, and not by every node.
    for check in plan_from, devices.check_setup, assignment_from:
        check(settings)
    night.check_junit(options.junit)
    baseline = Corpus(Path(settings.baseline)).require() if settings.baseline else None
    (corpus := Corpus(Path(settings.corpus))).check_writable()
    logs.configure()
    with cluster.joined(options.address) as joined, corpus.locked():
        fleet = Fleet(settings, keeper := Keeper(corpus, baseline))
        for number in platforms.stop_signals():
            signal.signal(number, lambda *_: setattr(fleet, "interrupted", True))
        with night.progress() as show, night.refreshing_the_report(corpus, lambda: keeper):
            fleet.run(joined, lambda: show(fleet.status))
    ending = _ending(fleet.status)
    lines = [
        *summary.of_steps(fleet.status, ending),
        *_nodes(fleet.status),
        *summary.of_findings(keeper, ending, settings),
    ]
    return night.conclude(keeper, fleet.status, ending, lines, settings, options.junit)


def _ending(status: Status) -> Ending:
    if not status.tally.checked and not status.findings:
        return Ending("nothing could be checked", NOTHING_CHECKED)
    if failed := sum(not node.is_sound for node in status.nodes):
        return Ending(f"{failed} of {len(status.nodes)} devices did not finish", DEVICE_GONE)
    return Ending(status.ended or "")


def _nodes(status: Status) -> Iterator[str]:
    yield f"\nDevices ({len(status.nodes)}):"
    yield from (f"  {node}" for node in status.nodes)
