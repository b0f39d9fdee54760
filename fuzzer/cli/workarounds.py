"""`fuzzer workarounds`"""

import argparse
import contextlib
from pathlib import Path

from fuzzer.cli import complain, logs, printable
from fuzzer.cli.common import settings_from, write_output
from fuzzer.corpus.store import Corpus, CorpusBusy
from fuzzer.errors import UsageError
from fuzzer.files import check_replaceable
from fuzzer.pool import devices
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.pool import CannotOpen, DeviceGone
from fuzzer.render import workarounds
from fuzzer.supervisor.verification import Verified, finish_searches, verify


def main(options: argparse.Namespace) -> int:
    settings, output = settings_from(options), options.output
    check_replaceable(output, workarounds.MARK, "a workarounds module")
    devices.check_setup(settings)
    corpus = Corpus(Path(settings.corpus)).require()
    logs.configure()
    with contextlib.closing(Launcher(spawn=settings.spawn)) as launcher:
        try:
            try:
                finish_searches(launcher, settings, corpus)
            except CorpusBusy:
                print("A run is still going, so this uses only the workarounds that it has so far.")
            findings = (one for one in corpus.findings(complain) if one.status == "confirmed")
            confirmed = [one for one in findings if one.workaround or not one.is_apart]
            verified = verify(launcher, settings, confirmed, options.whole_kernels)
        except (CannotOpen, DeviceGone) as error:
            raise UsageError(f"cannot use the device: {error}") from None
    _refuse_to_lose_routes(output, verified)
    routes = workarounds.routes_of(verified.kept)
    unavoided = [f"{one.id}: {one.headline} ({why})" for one, why in verified.unavoided]
    write_output(output, workarounds.render(routes, unavoided, verified.versions))
    total = len(routes) + len(unavoided)
    lines = [f"Wrote {output}. It avoids {len(routes)} of {total} faults; import it before torch."]
    lines += [
        f"  {route.finding}: {route.workaround}. Cost: {route.workaround.cost}." for route in routes
    ]
    lines += ["Not avoided:", *(f"  {line}" for line in unavoided)] if unavoided else []
    print(printable("\n".join(lines)))
    return 0


def _refuse_to_lose_routes(output: Path, verified: Verified) -> None:
    """A route goes only if its fault is gone, or its workaround was seen to fail."""
    old = workarounds.avoided_in(output.read_text("utf-8", "replace")) if output.exists() else set()
    lost = [
        f"{one.id} ({why})" for one, why in verified.unavoided if one.id in old & verified.untested
    ]
    if not verified.kept:
        lost = lost or sorted(old - verified.gone)
    if lost:
        raise UsageError(
            f"{output} is left as it is, since a new one would not avoid {'; '.join(lost[:3])}. "
            "Delete it, or choose another --output"
        )
