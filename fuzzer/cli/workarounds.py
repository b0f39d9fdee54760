"""`fuzzer workarounds`"""

import argparse
import contextlib
from pathlib import Path

from fuzzer.cli import complain, logs, printable
from fuzzer.cli.common import settings_from, write_output
from fuzzer.corpus.finding import Entry
from fuzzer.corpus.store import Corpus
from fuzzer.errors import UsageError
from fuzzer.generate import catalogue
from fuzzer.generate.schedule import Schedule
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.pool import CannotOpen, DeviceGone
from fuzzer.pool.runner import Runner
from fuzzer.render import workarounds
from fuzzer.supervisor.campaign import budget_of
from fuzzer.supervisor.remedy import verify_together
from fuzzer.supervisor.replay import pool_for


def main(options: argparse.Namespace) -> int:
    settings, output = settings_from(options), options.output
    if output.is_file() and b"Written by `fuzzer workarounds`" not in output.read_bytes()[:400]:
        raise UsageError(
            f"{output} exists, and is not a workarounds module; choose another --output"
        )
    entries = Corpus(Path(settings.corpus)).require().entries(complain)
    broken = [e for e in entries if e.finding.status == "confirmed" and not e.finding.fixed_on]
    offered = [entry for entry in broken if entry.finding.workaround]
    kept: list[Entry] = []
    logs.configure()
    if offered:
        with contextlib.closing(Launcher(spawn=settings.spawn)) as launcher:
            runner = Runner(pool_for(launcher, settings, offered[0].case))
            relatives = Schedule(catalogue.chosen(settings.strategies), 0).relatives
            try:
                kept = verify_together(runner, offered, broken, relatives, budget_of(settings))
            except (CannotOpen, DeviceGone) as error:
                raise UsageError(f"cannot use the device: {error}") from None
            finally:
                runner.close()
    unavoided = [
        f"{entry.finding.id}: {entry.finding.headline} "
        + (
            "(its workaround failed beside the others)"
            if entry.finding.workaround
            else "(no workaround found)"
        )
        for entry in broken
        if entry not in kept
    ]
    routes = tuple(route for entry in kept if (route := workarounds.route_of(entry)))
    write_output(output, workarounds.render(routes, unavoided))
    lines = [
        f"Wrote {output}. It avoids {len(kept)} of {len(broken)} faults; import it before torch."
    ]
    lines += [f"  {route.finding}: {route.workaround}" for route in routes]
    lines += ["Not avoided:", *(f"  {line}" for line in unavoided)] if unavoided else []
    print(printable("\n".join(lines)))
    return 0
