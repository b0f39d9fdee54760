"""`fuzzer fix`"""

import argparse
import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from fuzzer import platforms
from fuzzer.app import launching, passes
from fuzzer.app.passes import Limits, Pass
from fuzzer.cli import logs, printable, report
from fuzzer.cli.common import settings_from, write_output
from fuzzer.corpus.store import Corpus
from fuzzer.errors import UsageError
from fuzzer.files import check_replaceable
from fuzzer.pool import devices
from fuzzer.pool.launcher import Launcher
from fuzzer.pool.pool import CannotOpen, DeviceGone
from fuzzer.program.workarounds import Route
from fuzzer.render import workarounds
from fuzzer.settings import Settings, seconds
from fuzzer.supervisor import sitting
from fuzzer.supervisor.fixing import BLANKET, Fixer

NOTHING_CHECKED = 3
_TRIAGE_BUDGET = "30s"  # Someone is waiting.


def main(options: argparse.Namespace) -> int:
    command, settings = launching.command_in(options.command, "fix"), settings_from(options)
    if min(options.passes - 1, options.calls or 1) < 1:
        raise UsageError("--passes must be at least 2, and --calls at least 1")
    time_limit = seconds(options.time_limit) if options.time_limit else math.inf
    limits = Limits(time_limit, options.calls or math.inf, seconds(settings.patience))
    if options.check:
        return _verdict(_one_pass(command, limits, None, heals=False))
    devices.check_setup(settings)
    (corpus := Corpus(Path(settings.corpus))).check_writable()
    _check_output(options.output, corpus)
    _say(f"This runs the script up to {options.passes} times, from its start each time.")
    first = _one_pass(command, limits, None)
    if not first.failures or not first.stack:
        return _verdict(first)
    logs.configure()
    settings = replace(settings, devices=[], triage_budget=options.triage_budget or _TRIAGE_BUDGET)
    try:
        with _fixer(first, settings, corpus) as fixer:
            last, routes = _heal(fixer, first, command, limits, options)
    except (CannotOpen, DeviceGone) as error:
        raise UsageError(f"cannot use the device: {error}") from None
    report.write(corpus)
    _say(f"Wrote {options.output}. Import it before torch, or run `fuzzer apply -- COMMAND`.")
    for route in routes:
        _say(f"  {route.headline}\n    so {route.workaround}")
    if not last.failures and last.totals.seconds:
        _say(_cost(first, last))
    return _verdict(last)


@contextlib.contextmanager
def _fixer(first: Pass, settings: Settings, corpus: Corpus) -> Iterator[Fixer]:
    assert first.stack
    with (
        sitting.opened(corpus) as opened,
        contextlib.closing(Launcher(spawn=settings.spawn)) as launcher,
        sitting.triage_on(first.stack, launcher, settings, *opened) as triage,
    ):
        yield Fixer(triage)


def _heal(
    fixer: Fixer, last: Pass, command: list[str], limits: Limits, options: argparse.Namespace
) -> tuple[Pass, tuple[Route, ...]]:
    assert last.stack
    versions, routes, stale = last.stack.versions, tuple[Route, ...](), 0
    for _ in range(options.passes - 1):
        fixer.learn(last.failures)
        stale = stale + 1 if fixer.routes() == routes else 0
        write_output(
            options.output, workarounds.render(routes := fixer.routes(), versions=versions)
        )
        if stale > 1:
            break
        if not stale and not (last := _one_pass(command, limits, options.output)).failures:
            break
    return last, routes


def _check_output(output: Path, corpus: Corpus) -> None:
    check_replaceable(output, workarounds.MARK, "a workarounds module")
    old = (
        workarounds.avoided_in(output.read_text("utf-8", "replace")) if output.is_file() else set()
    )
    if lost := old - {BLANKET} - {folder.name for folder in corpus.folders()}:
        raise UsageError(
            f"{output} avoids {min(lost)}, which is not in {corpus.root}; choose another --output"
        )


def _one_pass(command: list[str], limits: Limits, module: Path | None, heals: bool = True) -> Pass:
    _say(f"Running it with {module}." if module else "Running it, and checking its kernels.")
    done = passes.run(command, limits, module, heals)
    lines = {
        f"{seen.line}: {seen.kernel}: {failed.symptom}": failed.message
        for seen, failed in done.failures
    }
    for where, message in lines.items():
        _say(f"{where} ({message.partition(chr(10))[0][:120]})")
    return done


def _cost(first: Pass, last: Pass) -> str:
    """Kernels are timed apart from the checks, which slow the script far more."""
    text = f"With the workarounds its kernels took {sum(last.totals.seconds.values()):.2f} s"
    if first.totals.seconds and first.totals.calls >= 0.9 * last.totals.calls:
        return f"{text}, against {sum(first.totals.seconds.values()):.2f} s without."
    return (
        f"{text}. Without them it did not get to its end, so there is nothing to compare that with."
    )


def _verdict(done: Pass) -> int:
    for kernel, why in done.totals.unchecked.items():
        _say(f"Not checked: {kernel} ({why}).")
    if done.failures:
        _say("Some calls are wrong.")
        return 1
    if not done.checks:
        _say("Nothing was checked: the script launched no kernel that we saw.")
        return NOTHING_CHECKED
    _say(f"All {done.checks:,} checked calls on {done.stack} are right.")
    if done.code:
        _say(f"But the script ended with {platforms.exit_name(done.code)}.")
    return int(bool(done.code))


def _say(text: str) -> None:
    print(printable(f"fuzzer: {text}"), file=sys.stderr, flush=True)
